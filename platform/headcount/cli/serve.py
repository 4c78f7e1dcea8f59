"""headcount serve"""

import time
from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter, validators

from headcount import api
from headcount.cli import options
from headcount.cli.console import print_result


def serve_models(
    *,
    models: options.Models = ("default",),
    zones: options.Zones = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    token: str | None = None,
    replicas: Annotated[int | None, options.AT_LEAST_ONE] = None,
    threads: Annotated[int, options.AT_LEAST_ONE] = 1,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    address: options.Address = None,
) -> None:
    """Count over HTTP, with a web page for trying it.

    Example: `headcount serve`, then `curl --data-binary @crowd.jpg http://127.0.0.1:8000/count`.

    Parameters
    ----------
    models
        A bundled model's name, or a model directory. Repeat it to load several; the first is the default.
    host
        The address to listen on. An address other than loopback requires a token.
    port
        The port to listen on. 0 selects a free port.
    token
        The bearer token that clients must send. Prefer HEADCOUNT_TOKEN: other users can see a process's flags.
    replicas
        The number of counting processes. By default enough to use every CPU, or two for each GPU.
    threads
        Threads for each CPU replica. More threads reduce latency, and fewer increase throughput.
    """
    with api.serve_models(
        models,
        zones=zones,
        host=host,
        port=port,
        token=token,
        replicas=replicas,
        threads=threads,
        device=device,
        precision=precision,
        address=address,
    ) as url:
        print_result(f"Serving on {url}")
        with suppress(KeyboardInterrupt):  # SIGINT or SIGTERM is the normal way to stop a server.
            while True:  # A signal that another thread receives does not interrupt an indefinite wait.
                time.sleep(0.2)

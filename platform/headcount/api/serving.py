"""Serving counts over HTTP."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import get_args

from headcount.api.validation import validate_choice, validate_range
from headcount.devices import Device, Precision
from headcount.errors import SettingsError
from headcount.storage import Location


@contextmanager
def serve_models(
    models: Location | Sequence[Location] = "default",
    *,
    zones: Location | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    replicas: int | None = None,
    threads: int = 1,
    device: Device = "auto",
    precision: Precision = "auto",
    address: str | None = None,
) -> Iterator[str]:
    """Serve `models` on Ray Serve for the duration of a `with` block, whose target is the server's base URL.

    The first model is the default. `port=0` selects a free port. A `host` other than loopback requires a `token`.
    """
    from headcount.serving.server import start_server  # Imports FastAPI, which is slow.

    model_list = [models] if isinstance(models, str | os.PathLike) else list(models)
    if not model_list:
        raise SettingsError("models is empty; expected at least one bundled name or model directory")
    validate_range("port", port, 0, 65535)
    validate_range("replicas", replicas, 1)
    validate_range("threads", threads, 1)
    validate_choice("device", device, get_args(Device))
    validate_choice("precision", precision, get_args(Precision))
    with start_server(
        model_list,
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
        yield url

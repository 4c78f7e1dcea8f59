"""headcount watch"""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from headcount import api
from headcount.cli import options
from headcount.cli.console import print_json, print_message, print_result
from headcount.progress import format_count

if TYPE_CHECKING:
    from headcount.schemas.alerts import AlertEvent


def watch_cameras(
    cameras: str,
    *,
    output_uri: options.OutputDirectory,
    every: float = 5,
    model: options.Model = "default",
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8001,
    token: str | None = None,
    workers: Annotated[int | None, options.AT_LEAST_ONE] = None,
    duration_seconds: Annotated[float | None, Parameter(name="--duration")] = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """Count live cameras into a count table, raise alerts, and serve a live page and metrics.

    Example: `headcount watch cameras.toml --out counts/`.

    Parameters
    ----------
    cameras
        The cameras file, with a `stream_url` for each camera. It is reloaded when it changes.
    output_uri
        The count table to append to.
    every
        Seconds between the counts of each camera.
    host
        The address of the live page. An address other than loopback requires a token.
    port
        The port of the live page. 0 selects a free port.
    token
        The bearer token that clients must send. Prefer HEADCOUNT_TOKEN: other users can see a process's flags.
    workers
        The number of counting processes, which are Ray actors if there are several. By default it follows the number
        of cameras.
    duration_seconds
        Stop after this many seconds. By default, run until interrupted.
    """

    def print_event(event: AlertEvent) -> None:
        if as_json:
            print_json(event.model_dump(mode="json", exclude={"heatmap_jpeg_base64"}))
        else:
            print_result(f"{event.time.astimezone():%Y-%m-%d %H:%M:%S}  {event.event}  {event.text}")

    summary = api.watch_cameras(
        cameras,
        output_uri,
        every=every,
        model=model,
        host=host,
        port=port,
        token=token,
        workers=workers,
        device=device,
        precision=precision,
        address=address,
        duration_seconds=duration_seconds,
        on_start=lambda url: print_message(f"Live page: {url}"),
        on_event=print_event,
    )
    print_message(f"Wrote {format_count(summary.row_count, 'row')} to {output_uri}.")
    for destination, event_count in summary.pending_event_counts.items():
        if event_count:
            print_message(f"warning: the next run will deliver {format_count(event_count, 'event')} by {destination}")

"""Counting live cameras, and checking the health of the cameras in a count table."""

import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import get_args

from headcount import storage
from headcount.api.validation import parse_time, validate_choice, validate_range
from headcount.devices import Device, Precision
from headcount.errors import SettingsError
from headcount.schemas.alerts import AlertEvent
from headcount.schemas.health import CameraHealth
from headcount.storage import Location

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WatchSummary:
    row_count: int  # Rows committed to the count table.
    event_count: int
    pending_event_counts: dict[str, int]  # By destination. The next run on the same table delivers them.


def watch_cameras(
    cameras: Location,
    output_uri: Location,
    *,
    every: float = 5,
    model: Location = "default",
    host: str = "127.0.0.1",
    port: int = 8001,
    token: str | None = None,
    workers: int | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    address: str | None = None,
    duration_seconds: float | None = None,
    stop_event: threading.Event | None = None,
    on_start: Callable[[str], None] | None = None,
    on_event: Callable[[AlertEvent], None] | None = None,
) -> WatchSummary:
    """Count each stream of the cameras file `cameras` once per `every` seconds into a count table, and raise alerts.

    Returns after `duration_seconds`, once `stop_event` is set, or on KeyboardInterrupt. `on_start` receives the live
    page's URL; `port=0` selects a free port. `on_event` receives each alert event on another thread, and must not
    block.
    """
    from headcount.devices import get_available_cpu_count
    from headcount.live.session import WatchSettings, run_session  # Slow to import.
    from headcount.live.worker import WorkerOptions

    if re.match(r"\s*(rtsps?|https?):/", os.fspath(cameras), re.IGNORECASE):  # Other errors would quote its password.
        raise SettingsError("expected a cameras file, not a stream's URL; put the URL in [cameras.NAME] as stream_url")
    validate_range("every", every, 0.05, 86_400)
    validate_range("port", port, 0, 65535)
    validate_range("workers", workers, 1)
    validate_range("duration_seconds", duration_seconds, 0.001)
    validate_choice("device", device, get_args(Device))
    validate_choice("precision", precision, get_args(Precision))
    settings = WatchSettings(
        cameras_uri=storage.resolve_uri(cameras),
        output_uri=storage.resolve_uri(output_uri),
        default_model=model,
        worker_options=WorkerOptions(every, get_available_cpu_count(), device, precision),
        worker_count=workers,
        address=address,
        host=host,
        port=port,
        token=token,
        duration_seconds=duration_seconds,
    )
    event_count = 0

    def handle_event(event: AlertEvent) -> None:
        nonlocal event_count
        event_count += 1
        if on_event:
            on_event(event)
        else:
            logger.info("%s: %s", event.event, event.text)

    row_count, pending_event_counts = run_session(
        settings,
        stop_event or threading.Event(),
        on_start or (lambda url: logger.info("The live page is at %s", url)),
        handle_event,
    )
    return WatchSummary(row_count, event_count, pending_event_counts)


def check_cameras(
    table: Location,
    *,
    cameras: str | Sequence[str] | None = None,
    since: datetime | str | None = None,
    max_silence_seconds: float | None = None,
) -> list[CameraHealth]:
    """Return the health of each camera in the count table `table`, sorted by name.

    `cameras` selects names or globs. Frames before `since` are ignored, which accepts a camera's new view. With
    `max_silence_seconds`, a camera is silent if its last frame is older; by default the limit follows its own interval.
    """
    from headcount.reports.health import read_camera_health  # Slow to import.

    validate_range("max_silence_seconds", max_silence_seconds, 0)
    results = read_camera_health(
        storage.resolve_uri(table),
        camera_patterns=[cameras] if isinstance(cameras, str) else cameras,
        since=parse_time("since", since),
        include_directories=True,
        max_silence_seconds=max_silence_seconds,
    )
    if not results:
        raise SettingsError(f"{table} has no camera to check; count with --camera or --zones, so that rows have one")
    return results

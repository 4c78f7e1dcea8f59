"""Starts the parts of `watch` in order, runs its loop, and stops them so that no row or event is lost."""

import fcntl
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from headcount import storage
from headcount.errors import OutputExistsError
from headcount.live.app import build_app
from headcount.live.outbox import Outbox, StoredState, read_stored_state
from headcount.live.reloader import ConfigReloader
from headcount.live.table_writer import TableWriter
from headcount.live.watcher import Watcher, Worker
from headcount.live.worker import CameraWorker, WorkerOptions
from headcount.progress import format_count
from headcount.runtime import ray_session
from headcount.schemas.alerts import AlertEvent
from headcount.storage import Location
from headcount.tables.count_table import validate_table_directory
from headcount.web.server import bind_listener, run_http_server

logger = logging.getLogger(__name__)

# Beyond this number, the reader threads of one process contend for its interpreter lock.
_MAX_CAMERAS_PER_PROCESS = 64
_MIN_CPUS_FOR_RAY = 8


@dataclass(frozen=True)
class WatchSettings:
    cameras_uri: str
    output_uri: str
    default_model: Location
    worker_options: WorkerOptions
    worker_count: int | None
    address: str | None
    host: str
    port: int
    token: str | None
    duration_seconds: float | None


def run_session(
    settings: WatchSettings,
    stop_request: threading.Event,
    on_start: Callable[[str], None],
    on_event: Callable[[AlertEvent], None],
) -> tuple[int, dict[str, int]]:
    """Run until stopped. Return the number of committed rows, and of undelivered events by destination."""
    options, directory, host = settings.worker_options, settings.output_uri, settings.host
    with ExitStack() as stack:
        reloader = stack.enter_context(closing(ConfigReloader(settings.cameras_uri, settings.default_model)))
        config = reloader.initial_config
        listener = stack.enter_context(bind_listener(host, settings.port, settings.token))
        stack.enter_context(_lock_table(directory))
        table_writer = stack.enter_context(closing(TableWriter(directory, config, options.precision)))
        state_uri = f"{directory}/_watch/state.json"
        state = read_stored_state(state_uri)
        worker = stack.enter_context(_start_worker(settings, len(config.tasks)))
        outbox = Outbox(state_uri, state or StoredState())
        engine_state = state.engine if state else None
        watcher = Watcher(reloader, worker, table_writer, outbox, engine_state, options.interval_seconds, on_event)
        stack.callback(watcher.close_feed)
        stack.callback(outbox.close)
        watcher.apply_config(config)
        stack.enter_context(run_http_server(build_app(lambda: watcher.status, settings.token, host), listener))
        logger.info("Counting %s every %g s.", format_count(len(config.tasks), "camera"), options.interval_seconds)
        on_start(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        _run_loop(watcher, stop_request, settings.duration_seconds)
    return table_writer.committed_row_count, outbox.get_pending_counts()


def _run_loop(watcher: Watcher, stop_request: threading.Event, duration_seconds: float | None) -> None:
    """Run the loop on another thread, where a KeyboardInterrupt cannot fall between raising an alert and storing it."""
    deadline, interrupt = time.monotonic() + (duration_seconds or math.inf), threading.Event()
    with ThreadPoolExecutor(1, "headcount-watch") as executor:
        future = executor.submit(
            watcher.run_until, lambda: stop_request.is_set() or interrupt.is_set() or time.monotonic() >= deadline
        )
        try:
            with suppress(KeyboardInterrupt):  # SIGINT or SIGTERM is the normal way to stop.
                while not future.done():  # A signal that another thread receives does not interrupt an indefinite wait.
                    wait([future], timeout=0.2)
        finally:
            interrupt.set()
    future.result()


@contextmanager
def _start_worker(settings: WatchSettings, camera_count: int) -> Iterator[Worker]:
    options = settings.worker_options
    needs_processes = (
        camera_count > _MAX_CAMERAS_PER_PROCESS and options.cpu_count >= _MIN_CPUS_FOR_RAY
        if settings.worker_count is None
        else settings.worker_count > 1
    )
    if not needs_processes and not ray_session.is_cluster_configured(settings.address):
        with closing(CameraWorker(options)) as worker:
            yield worker
        return
    with ray_session.connect_ray(settings.address):
        from headcount.live.ray_pool import RayWorkerPool  # Ray reads its variables on import.

        with closing(RayWorkerPool(options, settings.worker_count, camera_count)) as pool:
            yield pool


@contextmanager
def _lock_table(directory: str) -> Iterator[None]:
    """Refuse a second `watch` on a local table, since each would overwrite the other's open alerts."""
    if "://" in directory:
        yield
        return
    validate_table_directory(directory)  # Before a lock file is created in it.
    path = Path(directory, "_watch", "lock")
    if not path.exists():
        storage.write_bytes(str(path), b"")
    with storage.translate_read_errors(str(path)):
        lock_file = path.open("r+b")
    with lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputExistsError(f"another headcount watch is writing to {directory}") from None
        yield

"""Terminal output. Results go to stdout; progress, log records and errors go to stderr."""

import json
import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Self

from headcount.progress import Progress

if TYPE_CHECKING:
    import rich.progress

_LOG_INTERVAL_SECONDS = 15
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def print_result(line: str = "") -> None:
    print(_escape_control_characters(line), flush=True)


def print_message(line: str) -> None:
    print(_escape_control_characters(line), file=sys.stderr, flush=True)


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, default=datetime.isoformat), flush=True)


def print_table(header: list[str], rows: list[list[str]], text_column_count: int = 1) -> None:
    """Left-align the first `text_column_count` columns and right-align the rest. A row is never wrapped."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = (f"{cell:{'<' if index < text_column_count else '>'}{widths[index]}}" for index, cell in enumerate(row))
        print_result("  ".join(cells).rstrip())


def _escape_control_characters(line: str) -> str:
    """Prevent a file name from injecting terminal escape sequences or extra lines."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], line)


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which rich replaces while a progress bar is visible."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # An indented record continues the previous one.
        has_prefix = record.levelno >= logging.WARNING and not message.startswith(" ")
        print_message(f"{record.levelname.lower()}: {message}" if has_prefix else message)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print the package's log records of level INFO and above."""
    logger, handler = logging.getLogger("headcount"), _StderrHandler()
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # A dependency may have given the root logger a handler.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


class ProgressReporter:
    """A `ProgressCallback` that shows the rate and the remaining time: as a bar on a terminal, or as periodic lines."""

    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None
        self._first_update: tuple[float, Progress] | None = None
        self._last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._bar:
            self._bar.stop()

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        parts = [f"{progress.completed:,} of {progress.total:,} {progress.unit}", progress.detail]
        if rate := self._measure_rate(progress, now):
            remaining_time = timedelta(seconds=round((progress.total - progress.completed) / rate))
            parts += [f"{rate:.1f} per second", f"{remaining_time} left"]
        text = ", ".join(filter(None, parts))
        if sys.stderr.isatty():
            self._bar = self._bar or _start_progress_bar()
            task_id = self._bar.task_ids[0]
            self._bar.update(task_id, completed=progress.completed, total=progress.total, description=text)
        elif now - self._last_log_time >= _LOG_INTERVAL_SECONDS:
            print_message(text)
            self._last_log_time = now

    def _measure_rate(self, progress: Progress, now: float) -> float | None:
        """Return items per second since the current phase's first completed item, which excludes start-up time."""
        if self._first_update:
            start_time, first = self._first_update
            if first.unit == progress.unit and first.completed <= progress.completed:
                return (progress.completed - first.completed) / (now - start_time) if now > start_time else None
        self._first_update = (now, progress) if progress.completed else None
        return None


def _start_progress_bar() -> rich.progress.Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(16), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty())
    bar.add_task("")
    bar.start()
    return bar

"""The progress callback that every long-running function accepts."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Progress:
    """`completed` of `total` items of kind `unit` are finished. `detail` is a short status."""

    completed: int
    total: int
    unit: str
    detail: str = ""


type ProgressCallback = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    """Discard `progress`. This is the default callback."""


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

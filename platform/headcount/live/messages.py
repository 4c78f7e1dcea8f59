"""The messages that a worker sends to the process that owns the alerts and the table. Times are POSIX times."""

from dataclasses import dataclass

from headcount.errors import HeadcountError
from headcount.inference.result import CountResult
from headcount.schemas.count_record import CountRecord
from headcount.schemas.crossings import Crossing


@dataclass(frozen=True)
class Sample:
    """The count of one frame."""

    camera: str
    timestamp: float  # When the frame arrived.
    record: CountRecord
    view_signature: bytes
    is_repeat: bool = False  # True if the frame shows nothing new, as when the camera is frozen.
    is_saturated: bool = False  # True if no counting thread has been idle for a whole interval.
    result: CountResult | None = None  # Only if an alert needs a heat map.


@dataclass(frozen=True)
class CameraErrorMessage:
    """A camera was due, and gave no frame that could be counted."""

    camera: str
    timestamp: float
    message: str


@dataclass(frozen=True)
class LineUpdate:
    camera: str
    timestamp: float | None  # Of the frame that was tracked. None after an error or at shutdown.
    crossings: list[Crossing]
    error: str | None = None


type Message = Sample | CameraErrorMessage | LineUpdate


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, HeadcountError) else f"unexpected {error!r:.200}"

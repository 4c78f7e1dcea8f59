"""The results of counting line crossings."""

from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

Direction = Literal["in", "out"]


class Crossing(NamedTuple):
    """One person who crossed a line."""

    line: str
    direction: Direction
    seconds: float  # On the clock of the frames.
    method: Literal["track", "flux"]


class CrossingRecord(BaseModel):
    """The totals of one line in one video, or the error that ended the video."""

    uri: str
    camera: str | None = None
    line: str | None = Field(default=None, description="Null for an error.")
    entries: int | None = Field(default=None, serialization_alias="in")
    exits: int | None = Field(default=None, serialization_alias="out")
    captured_at: datetime | None = Field(default=None, description="The time of the video's first frame, if known.")
    duration_seconds: float = Field(default=0, description="The duration that was counted.")
    error: str | None = None
    error_code: str | None = Field(default=None, description="The error's stable identifier.")

    def to_json_dict(self) -> dict[str, Any]:
        """Return the object that `crossings --json` prints, in which the totals are named `in` and `out`."""
        return self.model_dump(mode="json", by_alias=True)

"""The health of a camera, as `headcount status` and the run summary report it."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

MIN_FROZEN_SECONDS = 30  # An encoder may repeat a still scene exactly, but only until its next keyframe.


class CameraHealth(BaseModel):
    camera: str = Field(description="The camera's name, or a directory if the table names no camera.")
    state: Literal["ok", "silent", "dark", "frozen", "view-changed"]
    since: datetime | None = Field(default=None, description="When a state other than `ok` began, if that is known.")
    last_frame_at: datetime | None = Field(default=None, description="The capture time of the last counted frame.")
    count: float | None = Field(default=None, description="The count of that frame.")
    detail: str | None = Field(default=None, description="The evidence for a state other than `ok`.")

    def describe(self) -> str:
        return f"the camera {self.camera!r} is {self.state}" + (f": {self.detail}" if self.detail else "")

"""The flags of a counted frame."""

from typing import Literal

QualityFlag = Literal["blank", "dark", "blurred", "unsure-time", "corrupt", "duplicate-frame"]
FROZEN_FLAG = "frozen"
UNLIT_FLAGS = frozenset({"dark", "blank"})
# A frame with one of these has no meaningful count. A report lists it under the first that it has.
UNUSABLE_FLAGS = ("dark", "blank", "corrupt", FROZEN_FLAG, "duplicate-frame")

"""The events that the trainer reports, and TensorBoard logging."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from headcount import storage


@dataclass(frozen=True)
class Resumed:
    step: int
    stage: str


@dataclass(frozen=True)
class StepCompleted:
    step: int
    stage: str
    loss: float


@dataclass(frozen=True)
class Validated:
    step: int
    output_name: str  # "joint", or an MCNN column during pre-training.
    mae: float


TrainingEvent = Resumed | StepCompleted | Validated
TrainingCallback = Callable[[TrainingEvent], None]


class TensorBoardLogger:
    """Writes one event file for each checkpoint, so a resumed run has no gap or duplicate, and S3 works."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._scalars: list[tuple[str, float, int, float]] = []

    def add_scalars(self, group: str, step: int, values: dict[str, float]) -> None:
        self._scalars += [(f"{group}/{name}", value, step, time.time()) for name, value in values.items()]

    def flush(self) -> None:
        from tensorboardX import SummaryWriter  # Slow to import.

        if not self._scalars:
            return
        with tempfile.TemporaryDirectory() as temp_directory:
            with SummaryWriter(temp_directory) as writer:
                for tag, value, step, wall_time in self._scalars:
                    writer.add_scalar(tag, value, step, wall_time)
            (event_file,) = Path(temp_directory).iterdir()
            first_step = self._scalars[0][2]
            storage.write_bytes(f"{self._directory}/events.out.tfevents.{first_step:010d}", event_file.read_bytes())
        self._scalars.clear()

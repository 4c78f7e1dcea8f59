"""The length, stages and learning-rate schedule of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from headcount.tables.density_table import ImageAnnotation
from headcount.training.recipe import Recipe

StageName = Literal["columns", "joint"]
_WARMUP_FRACTION = 0.03
_VALIDATION_PIXEL_RATIO = 0.1  # Pixels validated per pixel trained on: about 3% of the time.
_MAX_VALIDATIONS = 10


@dataclass(frozen=True)
class TrainingSchedule:
    total_steps: int
    column_steps: int  # The length of MCNN's pre-training stage, which comes first.
    batch_norm_steps: float  # Batch norm statistics are frozen from this step on.
    decay_fraction: float
    validation_steps: frozenset[int]  # The final step is always validated, and is not listed.
    loss_switches: int = 0

    @classmethod
    def from_recipe(cls, recipe: Recipe, train: Sequence[ImageAnnotation], validation_image_count: int) -> Self:
        pixel_count = sum(annotation.size_hw[0] * annotation.size_hw[1] for annotation in train)
        crop_pixels = pixel_count / len(train) / 4 if recipe.crops.kind == "nine-patches" else recipe.crops.size**2
        total_steps = max(2, recipe.min_steps, int(recipe.passes * pixel_count / (recipe.batch_size * crop_pixels)))
        column_steps = max(1, int(total_steps * recipe.column_stage_fraction)) if recipe.column_stage_fraction else 0
        validation_steps: set[int] = set()
        if validation_image_count:
            max_validation_count = int(_VALIDATION_PIXEL_RATIO * recipe.passes * len(train) / validation_image_count)
            count, joint_steps = min(_MAX_VALIDATIONS, max_validation_count), total_steps - column_steps
            validation_steps = {column_steps, *(column_steps + joint_steps * i // count for i in range(1, count))}
        return cls(
            total_steps,
            column_steps,
            recipe.batch_norm_fraction * total_steps,
            recipe.optimizer.decay_fraction,
            frozenset(validation_steps),
            recipe.loss_switches,
        )

    def get_stage(self, step: int) -> StageName:
        return "columns" if step < self.column_steps else "joint"

    def is_count_phase(self, step: int) -> bool:
        """Return True in every second of the equal phases that `loss_switches` divides the run into."""
        return step * (self.loss_switches + 1) // self.total_steps % 2 == 1

    def get_lr_multiplier(self, step: int) -> float:
        """Warm up linearly at the start of each stage, and decay linearly to zero at the end of the joint stage."""
        if step < self.column_steps:
            return min(1, (step + 1) / (_WARMUP_FRACTION * self.total_steps))
        joint_steps = self.total_steps - self.column_steps
        decay = (self.total_steps - step) / max(self.decay_fraction * joint_steps, 1)
        return min(1, (step - self.column_steps + 1) / (_WARMUP_FRACTION * joint_steps), decay)

"""Adapting a model to one camera: a teacher labels the camera's frames, and the model is fine-tuned on those labels."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from headcount import storage
from headcount.datasets.splits import sample_evenly
from headcount.errors import ImageError, TrainingError
from headcount.inference.counter import Counter
from headcount.inference.result import CountResult
from headcount.media.discovery import find_files, is_image
from headcount.models.model_directory import Model
from headcount.progress import Progress, ProgressCallback
from headcount.schemas.flags import UNUSABLE_FLAGS
from headcount.tables.density_table import ImageAnnotation

logger = logging.getLogger(__name__)

MIN_FRAMES = 12  # A quarter of them, three, is the fewest that an interval can be calibrated on.
_DATASET_NAME = "model-labelled frames"
_HEAD_SIGMA = 4.0


class CountedFrame(NamedTuple):
    uri: str
    sha256: str
    result: CountResult


@dataclass(frozen=True)
class TeacherLabels:
    annotations: list[ImageAnnotation]
    half_widths: list[float]  # Of the teacher's interval on each frame. Empty if the teacher has no interval.


def count_frames(
    frames: storage.Location, counter: Counter, max_frames: int, progress: ProgressCallback
) -> list[CountedFrame]:
    """Count up to `max_frames` images, evenly spaced in the order of their names. Skip those that are unusable."""
    uris = [file.uri for file in find_files([frames], sort_by_name=True) if is_image(file.uri)]
    _validate_frame_count(frames, len(uris), "image files")
    sampled_uris, counted_frames = sample_evenly(uris, max_frames), []
    for index, uri in enumerate(sampled_uris):
        progress(Progress(index, len(sampled_uris), "frames", "labelling"))
        data = storage.read_bytes(uri)
        try:
            result = counter.count(data)
        except ImageError as error:
            logger.warning("skipped %s: %s", uri, error)
            continue
        if flags := set(UNUSABLE_FLAGS).intersection(result.flags):
            logger.warning("skipped %s: the frame is %s", uri, " and ".join(sorted(flags)))
            continue
        counted_frames.append(CountedFrame(uri, hashlib.sha256(data).hexdigest(), result))
    _validate_frame_count(frames, len({frame.sha256 for frame in counted_frames}), "distinct, usable frames")
    if not any(round(frame.result.count) for frame in counted_frames):
        raise TrainingError(f"{counter.model.name} finds no people in {frames}; include frames that contain people")
    return counted_frames


def label_frames(frames: Sequence[CountedFrame]) -> TeacherLabels:
    """Label each frame with the teacher's head positions."""
    annotations = [
        ImageAnnotation(
            uri=uri,
            sha256=sha256,
            group=_DATASET_NAME,
            size_hw=result.size_hw,
            count=len(result.points_xy),
            heads_xy=result.points_xy,
            sigmas=np.full(len(result.points_xy), _HEAD_SIGMA),
            roi=None,
            dataset=_DATASET_NAME,
        )
        for uri, sha256, result in frames
    ]
    return TeacherLabels(annotations, [result.interval[1] - result.count for *_, result in frames if result.interval])


def add_teacher_error(model: Model, labels: TeacherLabels, teacher: Model) -> Model:
    """Widen the interval, which was calibrated against the teacher's labels, by the teacher's own error.

    The two errors are added in quadrature. Without the teacher's interval, the model has none.
    """
    manifest, interval = model.manifest, None
    if manifest.interval and labels.half_widths:
        scales = [(item.count + 1) ** manifest.interval.power for item in labels.annotations]
        teacher_factor = sum(labels.half_widths) / sum(scales)
        interval = manifest.interval.model_copy(update={"factor": math.hypot(manifest.interval.factor, teacher_factor)})
    provenance = manifest.provenance
    if "rejected_validation_mae" not in provenance.metrics:
        training_data = _merge_names([provenance.training_data, teacher.manifest.provenance.training_data])
        provenance = provenance.model_copy(update={"training_data": training_data})
    return replace(model, manifest=manifest.model_copy(update={"interval": interval, "provenance": provenance}))


def _merge_names(name_lists: Sequence[str]) -> str:
    return ", ".join(sorted({name for names in name_lists for name in names.split(", ")}))


def _validate_frame_count(frames: storage.Location, count: int, description: str) -> None:
    if count < MIN_FRAMES:
        raise TrainingError(f"adapt needs at least {MIN_FRAMES} {description}, and {frames} has {count}")

"""The demo: every main step, on synthetic crowds."""

import itertools
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from headcount import storage
from headcount.api.counting import count_archive
from headcount.api.datasets import preprocess_dataset
from headcount.api.tables import read_counts
from headcount.api.training import train_model
from headcount.datasets.dataset import LabelledImage, LabelledImages
from headcount.datasets.synthetic import write_dataset
from headcount.errors import OutputExistsError
from headcount.evaluation.results import ImageScore
from headcount.inference import Counter
from headcount.progress import ProgressCallback, ignore_progress
from headcount.runtime.ray_session import connect_ray
from headcount.schemas.manifest import Manifest
from headcount.storage import Location

logger = logging.getLogger(__name__)

_TRAIN_IMAGE_COUNT, _TEST_IMAGE_COUNT, _GALLERY_IMAGE_COUNT = 40, 8, 4


@dataclass(frozen=True)
class DemoResult:
    """The demo's outputs. `scores` has one entry for each test image, in order of true count."""

    model_uri: str
    manifest: Manifest
    scores: list[ImageScore]
    gallery_uri: str


def run_demo(output_directory: Location | None = None, *, progress: ProgressCallback = ignore_progress) -> DemoResult:
    """Generate synthetic crowds, then preprocess, train and count on an embedded Ray instance.

    `output_directory` must be new or empty. The default is headcount-demo, with a number appended if that exists.
    """
    directory = os.fspath(output_directory or _find_unused_directory_name())
    if storage.stat(storage.resolve_uri(directory)) or storage.list_files(storage.resolve_uri(directory)):
        raise OutputExistsError(f"{directory} is not empty; expected a new directory")
    scenes_uri, table_uri, model_uri, counts_uri = (
        f"{directory}/{name}" for name in ("scenes", "density", "model", "counts")
    )
    logger.info("Generating %d labelled scenes in %s", _TRAIN_IMAGE_COUNT + _TEST_IMAGE_COUNT, scenes_uri)
    write_dataset(storage.resolve_uri(scenes_uri), train=_TRAIN_IMAGE_COUNT, test=_TEST_IMAGE_COUNT)
    with connect_ray("local"):
        logger.info("$ headcount preprocess %s %s", scenes_uri, table_uri)
        preprocess_dataset(scenes_uri, table_uri, progress=progress)
        logger.info("$ headcount train %s %s --recipe demo", table_uri, model_uri)
        manifest = train_model(table_uri, model_uri, recipe="demo", executor="ray", progress=progress)
        logger.info("$ headcount count %s/test_data/images --model %s --out %s", scenes_uri, model_uri, counts_uri)
        count_archive(f"{scenes_uri}/test_data/images", counts_uri, model=model_uri, progress=progress)

    counts_by_uri = {row["uri"]: row["count"] for row in read_counts(counts_uri).to_pylist()}
    examples = sorted(LabelledImages.open(table_uri).select_test_split(), key=lambda example: example[0].count)
    scores = [
        ImageScore(annotation.uri, annotation.group, annotation.count, counts_by_uri[annotation.uri])
        for annotation, _ in examples
    ]
    gallery_uri = storage.resolve_uri(f"{directory}/result.png")
    gallery_examples = examples[1 :: len(examples) // _GALLERY_IMAGE_COUNT]
    storage.write_bytes(gallery_uri, _render_gallery(Counter(model_uri), gallery_examples))
    return DemoResult(model_uri, manifest, scores, gallery_uri)


def _find_unused_directory_name() -> str:
    names = (f"headcount-demo-{number}" if number > 1 else "headcount-demo" for number in itertools.count(1))
    return next(name for name in names if not Path(name).exists())


def _render_gallery(counter: Counter, examples: list[LabelledImage]) -> bytes:
    from headcount.reports.figures import Panel, render_gallery  # Imports matplotlib, which is slow.

    image_panels = [Panel(f"ground truth {annotation.count}", image.rgb) for annotation, image in examples]
    results = [counter.count(image) for _, image in examples]
    return render_gallery(
        [image_panels, [Panel(f"predicted {result.count:.0f}", result.density) for result in results]]
    )

"""Counting the people in images."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched, chain
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from headcount import storage
from headcount.cameras.config import Camera
from headcount.devices import Device, Precision, get_available_cpu_count
from headcount.errors import FormatError, HeadcountError, ImageError, StorageError
from headcount.inference.backend_selection import CounterOptions, build_backend, select_device
from headcount.inference.prediction import RoiInput, predict_density_maps
from headcount.inference.result import CountResult, ZoneCount
from headcount.inference.uncertainty import compute_unresolved_counts
from headcount.media.duplicates import DuplicateDetector
from headcount.media.image_decoder import DecodedImage, ImageSource, load_image
from headcount.media.quality import detect_quality_flags
from headcount.media.roi import Mask, load_mask, validate_mask_size
from headcount.media.timestamps import resolve_capture_time
from headcount.models.model_directory import Model, load_model
from headcount.schemas.validation import StrictModel
from headcount.storage import Location

METHOD_VERSION = 1  # Increment it when the same model produces a different count, interval or flag, to recount tables.
_MAX_BATCH_PIXELS = 2**24
_MAX_BATCH_IMAGES = 8
_MAX_BATCH_THREADS = 16
_THUMBNAIL_SIZE = 400
CountInput = ImageSource | DecodedImage


class _CallOptions(StrictModel):
    every: float = Field(default=1, ge=0.001)
    errors: Literal["raise", "return"] = "raise"


class Counter:
    """A loaded model. Create one and reuse it; threads may share it, and it can be pickled.

    `model` is a bundled name or a model directory. `precision="auto"` selects int8 or bfloat16 if the hardware supports
    it and the model's counts match float32's. `threads` defaults to OMP_NUM_THREADS, or else to every core.
    `architecture` is the import path of your own network, which a GPU needs and a CPU does not.
    """

    def __init__(
        self,
        model: Location | Model = "default",
        *,
        device: Device = "auto",
        precision: Precision = "auto",
        threads: int | None = None,
        architecture: str | None = None,
    ) -> None:
        values = {"device": device, "precision": precision, "threads": threads, "architecture": architecture}
        self._options = CounterOptions.validate_settings(values, "Counter")
        self.model = model if isinstance(model, Model) else load_model(model)
        self.device = select_device(self.model, self._options)
        self._backend = build_backend(self.model, self.device, self._options)
        self._default_camera = Camera()
        self.precision = self._backend.precision
        thread_count = min(self._options.get_thread_count() or get_available_cpu_count(), _MAX_BATCH_THREADS)
        # The number of images that a call needs to saturate the device.
        self.batch_size = _MAX_BATCH_IMAGES * thread_count if self.device == "cuda" else 1

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model and the options. The receiving process selects its own device and precision."""
        return partial(type(self), **self._options.model_dump()), (self.model,)

    def count(self, image: CountInput, roi: RoiInput = None, *, camera: Camera | None = None) -> CountResult:
        """Count a path, a URI, a file's bytes, a PIL image or an RGB array.

        With a mask `roi`, count only where it is bright. `camera` supplies zones, masks and timestamp settings.
        """
        return self.count_many([image], roi, camera=camera)[0]

    @overload
    def count_many(
        self,
        images: Sequence[CountInput],
        roi: RoiInput = ...,
        *,
        camera: Camera | None = ...,
        errors: Literal["raise"] = ...,
    ) -> list[CountResult]: ...

    @overload
    def count_many(
        self,
        images: Sequence[CountInput],
        roi: RoiInput = ...,
        *,
        camera: Camera | None = ...,
        errors: Literal["return"],
    ) -> list[CountResult | HeadcountError]: ...

    def count_many(
        self,
        images: Sequence[CountInput],
        roi: RoiInput = None,
        *,
        camera: Camera | None = None,
        errors: Literal["raise", "return"] = "raise",
    ) -> list[CountResult] | list[CountResult | HeadcountError]:
        """Count several images. On a GPU, threads decode them in parallel, and images of one size are batched.

        With `errors="return"`, an image that cannot be read has its error in place of a result.
        """
        if errors != "raise":
            _CallOptions.validate_settings({"errors": errors}, "count_many")
        camera, mask = camera or self._default_camera, None if roi is None else load_mask(roi)
        count_batch = partial(self._count_batch, mask=mask, camera=camera, errors=errors)
        batches = list(batched(images, min(self.batch_size, _MAX_BATCH_IMAGES)))  # noqa: B911
        thread_count = min(len(batches), self.batch_size // _MAX_BATCH_IMAGES)
        if thread_count <= 1:
            return list(chain.from_iterable(map(count_batch, batches)))
        with ThreadPoolExecutor(thread_count) as pool:
            return list(chain.from_iterable(pool.map(count_batch, batches)))

    def _count_batch(
        self, images: Sequence[CountInput], mask: Mask | None, camera: Camera, errors: str
    ) -> list[CountResult | HeadcountError]:
        results: dict[int, CountResult | HeadcountError] = {}
        decoded: dict[int, DecodedImage] = {}
        for index, source in enumerate(images):
            try:
                decoded[index] = _load_and_validate(source, mask, camera)
            except (ImageError, StorageError) as error:
                if errors == "raise":
                    raise
                results[index] = error
        config = self.model.manifest.network
        for batch in _group_by_size(decoded):
            sources, batch_images = [images[index] for index in batch], [decoded[index] for index in batch]
            densities = predict_density_maps(self._backend, config, batch_images, mask)
            results.update(zip(batch, self._build_results(sources, batch_images, densities, camera), strict=True))
        return [results[index] for index in range(len(results))]

    def predict_density(self, rgb: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the density map of an RGB array, without the zones, flags and thumbnail of `count`."""
        density: NDArray[np.float32] = predict_density_maps(
            self._backend, self.model.manifest.network, [load_image(rgb)], None
        )[0]
        return density

    def count_video(
        self, video: Location, roi: RoiInput = None, *, every: float = 1, camera: Camera | None = None
    ) -> Iterator[CountResult]:
        """Count one frame per `every` seconds. A corrupt video yields the frames before the corruption, then raises."""
        from headcount.media.video_frames import iter_frames  # Slow to import.

        frame_interval_seconds = _CallOptions.validate_settings({"every": every}, "count_video").every
        uri, mask = storage.resolve_uri(video), None if roi is None else load_mask(roi)
        detector = DuplicateDetector()
        try:
            for frame in iter_frames(uri, frame_interval_seconds, camera.settings if camera else None):
                result = self.count(image := load_image(frame.read()), mask, camera=camera)
                is_duplicate = detector.is_duplicate(uri, image, result.count)
                yield replace(result, flags=(*result.flags, "duplicate-frame")) if is_duplicate else result
        except ImageError as error:
            raise ImageError(f"{storage.escape_non_utf8(uri)}: {error}") from None

    def _build_results(
        self, sources: list[CountInput], images: list[DecodedImage], densities: NDArray[np.float32], camera: Camera
    ) -> Iterator[CountResult]:
        """Yield a result for each of `images`, which have one size."""
        stride, interval = self.model.manifest.network.stride, self.model.manifest.interval
        zones: list[dict[str, ZoneCount]] = [{} for _ in images]
        if geometry := camera.geometry:
            for index, image in enumerate(images):
                densities[index], zone_counts = geometry.split_density(densities[index], image.size_hw, stride)
                for name, area in geometry.areas_m2.items():
                    zones[index][name] = ZoneCount(zone_counts[name], area and zone_counts[name] / area)
        counts = densities.sum((1, 2), np.float64).tolist()
        if not math.isfinite(total := sum(counts)):
            raise FormatError(f"the model {self.model.name} is corrupt: it predicts a count of {total}")
        needs_unresolved = interval and interval.unresolved_weight
        unresolved_counts = compute_unresolved_counts(densities, stride) if needs_unresolved else np.zeros(len(images))
        flags = detect_quality_flags([image.rgb for image in images])
        for index, (source, image) in enumerate(zip(sources, images, strict=True)):
            capture_time = resolve_capture_time(camera.settings, image.uri, image.timestamp, image.video_seconds)
            is_decoded = isinstance(source, DecodedImage | np.ndarray | Image.Image)
            yield CountResult(
                count=counts[index],
                density=densities[index],
                stride=stride,
                size_hw=image.size_hw,
                captured_at=capture_time.utc,
                interval=interval.get_bounds(counts[index], float(unresolved_counts[index])) if interval else None,
                flags=flags[index] + (("unsure-time",) if capture_time.is_uncertain else ()),
                zones=zones[index],
                video_seconds=image.video_seconds,
                camera=camera,
                background=_make_thumbnail(image) if is_decoded else image.uri or source,  # type: ignore[arg-type]
            )


def _load_and_validate(source: CountInput, mask: Mask | None, camera: Camera) -> DecodedImage:
    image = load_image(source)
    if mask is not None:
        validate_mask_size(mask, image.size_hw)
    if camera.geometry:
        camera.geometry.validate_image_size(image.size_hw)
    return image


def _make_thumbnail(image: DecodedImage) -> NDArray[np.uint8]:
    step = math.ceil(max(image.size_hw) / _THUMBNAIL_SIZE)
    return image.rgb[::step].take(np.arange(0, image.size_hw[1], step), axis=1)


def _group_by_size(images: dict[int, DecodedImage]) -> Iterator[list[int]]:
    indices_by_size = defaultdict(list)
    for index, image in images.items():
        indices_by_size[image.size_hw].append(index)
    for (height, width), indices in indices_by_size.items():
        batch_size = max(1, _MAX_BATCH_PIXELS // (height * width))
        yield from (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))

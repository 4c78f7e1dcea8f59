"""Counting a stream of images into one `CountRecord` each, with per-image errors recorded instead of raised."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from headcount.cameras.config import Camera, Cameras
from headcount.errors import HeadcountError, ImageError, WorkerCrashError
from headcount.inference.count_options import CountOptions
from headcount.inference.counter import Counter
from headcount.inference.counter_pool import CounterPool
from headcount.inference.records import build_count_record, compute_content_hash
from headcount.inference.result import CountResult
from headcount.media.duplicates import DuplicateDetector
from headcount.media.image_decoder import DecodedImage, decode_image
from headcount.media.loader import FetchResult
from headcount.media.roi import Mask
from headcount.media.view_signature import compute_view_signature
from headcount.schemas.count_record import CountRecord
from headcount.storage.prefetch import prefetch_map

_MAX_PREFETCH_BYTES = 2**24  # Of encoded images.
_MAX_BATCH_BYTES = 2**28  # Of decoded images.
# OpenVINO and torch report a failed allocation as a RuntimeError.
_ALLOCATION_ERROR_PATTERN = re.compile("bad_alloc|failed to allocate|can.?n?.t allocate|out of memory", re.IGNORECASE)


class DecodedSource(NamedTuple):
    source: FetchResult
    camera: Camera
    image: DecodedImage | HeadcountError | None  # None skips the image, and yields a record with no count or error.
    content_hash: str | None = None


def count_images(
    counters: Counter | CounterPool,
    images: Iterable[FetchResult],
    options: CountOptions,
    *,
    batch_size: int | None = None,
    review: Callable[[DecodedSource], DecodedSource] = lambda item: item,
) -> Iterator[CountRecord]:
    """Yield one record for each image, in order. `review` may change an image's camera, or skip it.

    `batch_size` defaults to the counter's. Above 1, threads decode the next batch during inference.
    """
    get_counter = counters.get_counter if isinstance(counters, CounterPool) else lambda _: counters
    first_camera = next(iter(options.cameras.values()), options.cameras.fallback)
    batch_size = batch_size or get_counter(first_camera).batch_size
    decode, detector = partial(_decode_source, options.cameras), DuplicateDetector()
    decoded_sources = (
        map(decode, images)
        if batch_size == 1
        else prefetch_map(decode, images, batch_size, max_bytes=_MAX_PREFETCH_BYTES, get_size=attrgetter("size_bytes"))
    )
    for batch in _batch_sources(map(review, decoded_sources), batch_size):
        for camera, group in groupby(batch, attrgetter("camera")):
            yield from _count_camera_batch(get_counter(camera), list(group), options, detector)


def _decode_source(cameras: Cameras, source: FetchResult) -> DecodedSource:
    camera, content = cameras.match_camera(source.uri), source.content
    if isinstance(content, HeadcountError):
        return DecodedSource(source, camera, content)
    try:
        image = replace(decode_image(content), uri=source.uri) if isinstance(content, bytes) else content
    except ImageError as error:
        return DecodedSource(source, camera, error)
    except MemoryError:
        return DecodedSource(source, camera, _make_memory_error(source.uri))
    return DecodedSource(source, camera, image, compute_content_hash(content))


def _batch_sources(items: Iterable[DecodedSource], batch_size: int) -> Iterator[list[DecodedSource]]:
    batch, size_bytes = [], 0
    for item in items:
        batch.append(item)
        size_bytes += item.image.rgb.nbytes if isinstance(item.image, DecodedImage) else 0
        if len(batch) == batch_size or size_bytes >= _MAX_BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch


def _count_camera_batch(
    counter: Counter, batch: list[DecodedSource], options: CountOptions, detector: DuplicateDetector
) -> Iterator[CountRecord]:
    valid_images = [item.image for item in batch if isinstance(item.image, DecodedImage)]
    results = iter(_count_within_memory(counter, valid_images, options.roi, batch[0].camera))
    for source, camera, image, content_hash in batch:
        result = next(results) if isinstance(image, DecodedImage) else image
        record = build_count_record(
            source.uri,
            counter.model.name,
            result,
            camera,
            source.video_seconds,
            version=source.version,
            size_bytes=source.size_bytes,
            content_hash=content_hash,
        )
        if isinstance(result, CountResult) and isinstance(image, DecodedImage):
            if options.heatmap_writer:
                options.heatmap_writer.write_heatmap(source.uri, result, image)
            if record.camera or record.captured_at:
                record = replace(record, view_signature=compute_view_signature(image.rgb))
            if detector.is_duplicate(record.camera or source.uri.rpartition("/")[0], image, result.count):
                record = replace(record, flags=(*result.flags, "duplicate-frame"))
        yield record


def _count_within_memory(
    counter: Counter, images: list[DecodedImage], roi: Mask | None, camera: Camera
) -> list[CountResult | HeadcountError]:
    """Return an error for each image that cannot be counted on its own because an allocation fails."""
    try:
        return counter.count_many(images, roi, camera=camera, errors="return")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not _ALLOCATION_ERROR_PATTERN.search(str(error)):
            raise
    if len(images) == 1:
        return [_make_memory_error(images[0].uri)]
    return [result for image in images for result in _count_within_memory(counter, [image], roi, camera)]


def _make_memory_error(uri: str) -> WorkerCrashError:
    return WorkerCrashError(f"cannot count {uri}: there is not enough memory")

"""Counting one uploaded image in a replica."""

import base64
import ctypes
import gc
import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import psutil
from PIL import Image

from headcount.cameras.config import Camera
from headcount.devices import Device, Precision
from headcount.errors import ImageError, ImageTooLargeError, SettingsError
from headcount.inference.counter import Counter
from headcount.inference.counter_pool import CameraModels, CounterPool
from headcount.inference.heatmap import encode_jpeg
from headcount.inference.records import build_count_record
from headcount.media.image_decoder import decode_image
from headcount.models.model_directory import Model
from headcount.schemas.http import CountResponse, DensityMap, ErrorResponse

logger = logging.getLogger(__name__)

MAX_LOADED_MODELS = 16  # Each camera may have its own model. Beyond this, the least recently used is unloaded.
# OpenVINO keeps the buffers of its largest input. Above this size, compiling again costs little beside the count.
RELOAD_PIXEL_COUNT = 2**24
_TRIM_GROWTH_BYTES = 100_000_000
_PREVIEW_SIZE = (1600, 1600)
_PROBE_SHAPE = (64, 64, 3)


@dataclass(frozen=True)
class CountRequest:
    model_name: str
    file_name: str | None = None
    include_density: bool = False
    include_overlay: bool = False
    include_preview: bool = False
    camera_name: str | None = None
    camera_settings: dict[str, Any] = field(default_factory=dict)


class CountHandler:
    """Counts one image at a time, which bounds the replica's memory. `check_health` may run concurrently."""

    def __init__(self, models: Mapping[str, Model], device: Device, precision: Precision, threads: int) -> None:
        self._models, self._process = models, psutil.Process()
        self._default_model = next(iter(models.values()))
        self._pool = CounterPool(
            CameraModels(self._default_model, {}),
            device=device,
            precision=precision,
            threads=threads,
            max_size=MAX_LOADED_MODELS,
        )
        counters = [self._pool.get_model_counter(model) for model in islice(models.values(), MAX_LOADED_MODELS)]
        self._uses_cuda = counters[0].device == "cuda"
        self._has_failed = False
        self._lock = threading.Lock()

    def count_image(self, request: CountRequest, image_bytes: bytes) -> CountResponse | ErrorResponse:
        """Return errors as values, because Serve logs an exception with the first bytes of `image_bytes`."""
        with self._lock:
            initial_bytes = self._process.memory_info().rss
            response = self._count_or_describe_error(request, image_bytes)
            if isinstance(response, CountResponse) and response.width * response.height > RELOAD_PIXEL_COUNT:
                self._pool.unload_model(self._models[request.model_name])
                gc.collect()
            if self._process.memory_info().rss > initial_bytes + _TRIM_GROWTH_BYTES:
                _trim_heap()
        return response

    def check_health(self) -> None:
        """Raise if inference no longer works. A failed CUDA context fails every later call, and the process lives on.

        On a CPU, the probe runs only after a request has failed unexpectedly.
        """
        if self._uses_cuda or self._has_failed:
            self._pool.get_model_counter(self._default_model).count(np.zeros(_PROBE_SHAPE, np.uint8))
            self._has_failed = False

    def _count_or_describe_error(self, request: CountRequest, image_bytes: bytes) -> CountResponse | ErrorResponse:
        try:
            counter = self._pool.get_model_counter(self._models[request.model_name])
            try:
                return _build_response(counter, request, image_bytes)
            except SettingsError as error:
                return ErrorResponse(code="bad_request", error=str(error))
        except ImageTooLargeError as error:
            return ErrorResponse(code="too_many_pixels", error=str(error))
        except ImageError as error:
            return ErrorResponse(code="bad_image", error=str(error))
        except Exception:
            logger.exception("Counting with the model %s failed.", request.model_name)
            self._has_failed = True
            return ErrorResponse(code="internal", error="internal server error; see the server's log")


def _build_response(counter: Counter, request: CountRequest, image_bytes: bytes) -> CountResponse:
    camera = Camera(request.camera_name, **request.camera_settings)
    image = replace(decode_image(image_bytes), uri=request.file_name or "")
    result = counter.count(image, camera=camera)
    record = build_count_record("", request.model_name, result, camera)
    response = CountResponse.model_validate(record.to_json_dict() | {"uri": request.file_name})
    if request.include_density:
        height, width = result.density.shape
        data = base64.b64encode(result.density.astype("<f4").tobytes()).decode()
        response.density = DensityMap(height=height, width=width, stride=result.stride, data=data)
    if request.include_overlay:
        response.overlay = _encode_data_url(result.picture(image))
    if request.include_preview:
        preview = Image.fromarray(image.rgb)
        preview.thumbnail(_PREVIEW_SIZE)
        response.preview = _encode_data_url(preview)
    return response


def _encode_data_url(image: Image.Image) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(encode_jpeg(image)).decode()}"


def _trim_heap() -> None:
    """Return freed memory to the operating system. Only glibc retains it, and only glibc has malloc_trim."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)

"""A model for each camera."""

import math
import threading
from dataclasses import dataclass
from typing import Self

from headcount.cameras.config import Camera, Cameras
from headcount.devices import Device, Precision
from headcount.errors import HeadcountError
from headcount.inference.counter import Counter
from headcount.models.model_directory import Model, load_model
from headcount.storage import Location


@dataclass(frozen=True)
class CameraModels:
    """The run's model, and the models that cameras name instead, by their `model` key."""

    default: Model
    by_location: dict[str, Model]

    @classmethod
    def load(cls, default_model: Location | Model, cameras: Cameras) -> Self:
        default = default_model if isinstance(default_model, Model) else load_model(default_model)
        by_location = {}
        for camera in (*cameras.values(), cameras.fallback):
            if (location := camera.connection.model) and location not in by_location:
                try:
                    by_location[location] = load_model(location)
                except HeadcountError as error:
                    raise type(error)(f"the camera {camera.name!r}: {error}") from None
        return cls(default, by_location)

    def get_model(self, camera: Camera) -> Model:
        return self.by_location[camera.connection.model] if camera.connection.model else self.default


class CounterPool:
    """Creates each model's `Counter` on first use, and keeps the `max_size` most recently used. It is thread-safe."""

    def __init__(
        self,
        models: CameraModels,
        *,
        device: Device = "auto",
        precision: Precision = "auto",
        threads: int | None = None,
        max_size: float = math.inf,
    ) -> None:
        self.models = models
        self._device, self._precision, self._threads, self._max_size = device, precision, threads, max_size
        self._counters: dict[str, Counter] = {}
        self._lock = threading.Lock()

    @classmethod
    def load(
        cls,
        default_model: Location | Model,
        cameras: Cameras,
        *,
        device: Device = "auto",
        precision: Precision = "auto",
        threads: int | None = None,
    ) -> Self:
        return cls(CameraModels.load(default_model, cameras), device=device, precision=precision, threads=threads)

    def get_counter(self, camera: Camera) -> Counter:
        return self.get_model_counter(self.models.get_model(camera))

    def unload_model(self, model: Model) -> None:
        with self._lock:
            self._counters.pop(model.name, None)

    def get_model_counter(self, model: Model) -> Counter:
        with self._lock:
            self._counters[model.name] = counter = self._counters.pop(model.name, None) or Counter(
                model, device=self._device, precision=self._precision, threads=self._threads
            )
            if len(self._counters) > self._max_size:
                del self._counters[next(iter(self._counters))]
        return counter

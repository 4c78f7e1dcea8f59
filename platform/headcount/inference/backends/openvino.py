"""Runs a model on the CPU with OpenVINO."""

import os
import threading
from collections import Counter
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headcount.models.model_directory import Model
from headcount.schemas.manifest import ComputePrecision

# The ONNX metadata key of an int8 graph whose products cannot saturate on a CPU without VNNI.
NON_SATURATING_MARKER = "headcount.int8.non_saturating"
# A graph compiled for a static shape is up to 25% faster. Compiling it costs as much as that saves on 100 images.
_CALLS_BEFORE_STATIC_COMPILATION = 32
_MAX_STATIC_SHAPES = 3
_MAX_TRACKED_SHAPES = 1000
_TELEMETRY_OPT_OUT = "OPENVINO_TELEMETRY_OPTOUT"
_CORE_LOCK = threading.Lock()


def list_cpu_precisions(model: Model | None = None) -> list[ComputePrecision]:
    """List the precisions that this CPU has instructions for, fastest first.

    With a `model`, int8 is listed without VNNI only if its graph has `NON_SATURATING_MARKER`, and bfloat16 only if
    its drift was measured.
    """
    from numpy._core._multiarray_umath import __cpu_features__ as features

    has_bfloat16 = get_core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name() == "bf16"
    # A substring search avoids importing onnx and parsing the graph.
    needs_vnni = model is not None and NON_SATURATING_MARKER.encode() not in (model.int8_graph or b"")
    is_supported: dict[ComputePrecision, bool] = {
        "int8": features.get("AVX512VNNI" if needs_vnni else "AVX2", False),
        "bfloat16": has_bfloat16 and (model is None or "bfloat16" in model.manifest.drift),
        "float32": True,
    }
    return [precision for precision, supported in is_supported.items() if supported]


class OpenVinoBackend:
    """Maps a batch of uint8 images to density maps. Calls from several threads are serialized."""

    def __init__(self, model: Model, precision: ComputePrecision, threads: int | None) -> None:
        graph = model.int8_graph if precision == "int8" else model.graph
        if graph is None:
            raise ValueError("precision is 'int8', but the model has no int8 graph")
        self.precision, self._graph, self._thread_count = precision, graph, threads
        # A network with a fixed tile size gets few shapes, and each call is slow enough to repay compilation.
        has_fixed_tiles = model.manifest.network.input_spec.tile_size is not None
        self._max_dynamic_calls = 0 if has_fixed_tiles else _CALLS_BEFORE_STATIC_COMPILATION
        self._dynamic_request = None if has_fixed_tiles else self._compile_request(None)
        self._static_requests: dict[tuple[int, ...], Any] = {}
        self._call_counts = Counter[tuple[int, ...]]()
        self._lock = threading.Lock()

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        pixels = np.ascontiguousarray(pixels[:, None] if pixels.ndim == 3 else pixels)
        with self._lock:
            density = self._get_request(pixels.shape).infer([pixels], share_inputs=True, share_outputs=True)[0][:, 0]
            return np.asarray(np.maximum(density, 0))  # OpenVINO's softplus is slightly negative for very low logits.

    def _get_request(self, shape: tuple[int, ...]) -> Any:
        if shape not in self._static_requests and len(self._static_requests) < _MAX_STATIC_SHAPES:
            if len(self._call_counts) > _MAX_TRACKED_SHAPES:
                self._call_counts.clear()
            self._call_counts[shape] += 1
            if self._call_counts[shape] > self._max_dynamic_calls:
                self._static_requests[shape] = self._compile_request(shape)
        if shape not in self._static_requests and self._dynamic_request is None:
            self._dynamic_request = self._compile_request(None)
        return self._static_requests.get(shape, self._dynamic_request)

    def _compile_request(self, shape: tuple[int, ...] | None) -> Any:
        return compile_graph(self._graph, shape, bfloat16=self.precision == "bfloat16", thread_count=self._thread_count)


def compile_graph(
    graph: bytes, input_shape: tuple[int, ...] | None = None, *, bfloat16: bool = False, thread_count: int | None = None
) -> Any:
    """Compile a serialized ONNX graph for the CPU, and return an `openvino.InferRequest`."""
    core = get_core()
    network = core.read_model(graph)
    if input_shape:
        network.reshape(list(input_shape))
    properties = {
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": thread_count or 0,
        "ENABLE_CPU_PINNING": False,  # Otherwise every process on a machine pins itself to the same cores.
    }
    return core.compile_model(network, "CPU", properties).create_infer_request()


def get_core() -> Any:
    """Return the process's only `openvino.Core`.

    Each Core installs an alternate signal stack, and unmaps it when destroyed. If several are destroyed out of order,
    or on another thread, an unmapped stack stays installed, and the next handled signal becomes a segmentation fault.
    """
    with _CORE_LOCK:
        return _create_core()


@cache
def _create_core() -> Any:
    """Import OpenVINO without the analytics event that it sends at import time, and restore `os.environ`."""
    previous_value = os.environ.get(_TELEMETRY_OPT_OUT)
    os.environ[_TELEMETRY_OPT_OUT] = "1"
    try:
        import openvino
    finally:
        if previous_value is None:
            del os.environ[_TELEMETRY_OPT_OUT]
        else:
            os.environ[_TELEMETRY_OPT_OUT] = previous_value
    return openvino.Core()

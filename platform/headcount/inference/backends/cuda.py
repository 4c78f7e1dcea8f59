"""Runs a bundled architecture on a GPU, with pinned memory and CUDA graphs."""

import threading
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from headcount.inference.backends.torch import TorchBackend, fold_batch_norms

_MAX_CACHED_SHAPES = 16


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    pixels: Tensor
    density: Tensor


class CudaBackend(TorchBackend):
    """Threads may share it: they hold its lock only to enqueue work, so one's copies overlap another's kernels.

    A batch shape is captured as a CUDA graph when it occurs a second time. `network` is modified.
    """

    def __init__(self, network: nn.Module, *, bfloat16: bool) -> None:
        network = fold_batch_norms(network).to(device="cuda", memory_format=torch.channels_last)  # type: ignore[call-overload]
        super().__init__(network, bfloat16=bfloat16, channels_last=True)
        self._lock, self._stream = threading.Lock(), torch.cuda.Stream(self._device)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self._memory_pool = torch.cuda.MemPool()  # Graphs run one at a time, so they share their activations' memory.
        self._graphs: OrderedDict[torch.Size, _CapturedGraph | None] = OrderedDict()

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        pinned_pixels = torch.empty(pixels.shape, dtype=torch.uint8, pin_memory=True)
        np.copyto(pinned_pixels.numpy(), pixels)
        completed = torch.cuda.Event(blocking=True)
        with self._lock, torch.cuda.stream(self._stream):
            pinned_density = self._enqueue(pinned_pixels).to("cpu", non_blocking=True)
            completed.record(self._stream)
        completed.synchronize()
        return np.array(pinned_density.numpy())  # Results outlive the call, and must not retain pinned memory.

    def _enqueue(self, pixels: Tensor) -> Tensor:
        shape = pixels.shape
        if shape not in self._graphs:
            self._graphs[shape] = None
            if len(self._graphs) > _MAX_CACHED_SHAPES:
                self._stream.synchronize()  # The evicted graph may still be running.
                self._graphs.popitem(last=False)
            return self._predict(pixels.to(self._device, non_blocking=True))
        self._graphs.move_to_end(shape)
        captured = self._graphs[shape] = self._graphs[shape] or self._capture_graph(shape)
        captured.pixels.copy_(pixels, non_blocking=True)
        captured.graph.replay()
        return captured.density

    def _capture_graph(self, shape: torch.Size) -> _CapturedGraph:
        graph, pixels = torch.cuda.CUDAGraph(), torch.zeros(shape, dtype=torch.uint8, device=self._device)
        self._predict(pixels)  # cuDNN's handles and plans belong to a thread, and cannot be created during a capture.
        pool_id: Any = self._memory_pool.id
        with torch.cuda.graph(graph, pool_id, self._stream, capture_error_mode="thread_local"):
            density = self._predict(pixels)
        return _CapturedGraph(graph, pixels, density)

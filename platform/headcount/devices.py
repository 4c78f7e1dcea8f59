"""Detection of CPUs, GPUs and bfloat16 hardware. Importing this module does not import torch."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32"]
_CGROUP_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def get_available_cpu_count() -> int:
    """Return the number of CPUs that this process's affinity mask and cgroup v2 quota allow."""
    cpu_count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):  # There is no cgroup, or its quota is "max".
        quota, period = map(int, _CGROUP_CPU_LIMIT.read_text().split())
        cpu_count = max(1, min(cpu_count, quota // period))
    return cpu_count


def has_cuda() -> bool:
    """Return True if torch can use a GPU. The driver is queried first, so a machine without one never imports torch."""
    try:
        if ctypes.CDLL("libcuda.so.1").cuInit(0) != 0:
            return False
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()


def has_bfloat16(device: torch.device) -> bool:
    """Return True if `device` has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    import torch

    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))

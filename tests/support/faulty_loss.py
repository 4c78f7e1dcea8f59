"""A user-defined loss that fails on request, in chosen ranks and steps of a run with checkpoint_seconds=0."""

import json
import os
import signal
from pathlib import Path

import torch

from headcount import storage
from headcount.training.losses import compute_poisson_loss
from headcount.training.validation import get_rank_and_world_size

# Tests copy this module beside the model directory. Ray workers then find both files without any shared state.
_FAULT_PATH = Path(__file__).with_name("fault.json")
_CHECKPOINT_PATH = Path(__file__).parent / "model/_training/checkpoint.pt"


def compute_loss(predicted, target):
    loss = compute_poisson_loss(predicted, target)
    try:
        fault, *later_faults = json.loads(_FAULT_PATH.read_text())
        is_due = fault["rank"] == get_rank_and_world_size()[0] and torch.load(_CHECKPOINT_PATH)["step"] >= fault["step"]
    except FileNotFoundError:
        return loss
    if not is_due:
        return loss
    if later_faults:
        storage.write_bytes(str(_FAULT_PATH), json.dumps(later_faults).encode())  # Atomic, since other ranks read it.
    else:
        _FAULT_PATH.unlink()
    if fault["kind"] == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault["kind"] == "exception":
        raise ZeroDivisionError("injected fault")
    return loss * torch.nan

"""The training loop. It uses DDP if torch.distributed is initialized, and does not depend on where it runs."""

import gc
import io
import math
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR

from headcount import storage
from headcount.devices import has_bfloat16
from headcount.errors import FormatError, TrainingError
from headcount.evaluation.calibration import calibrate_interval
from headcount.evaluation.metrics import compute_count_errors
from headcount.export.onnx_export import export_network
from headcount.models.model_directory import Model
from headcount.models.registry import load_network
from headcount.training.callbacks import Resumed, StepCompleted, TensorBoardLogger, TrainingCallback, Validated
from headcount.training.dataloader import Batch, CropBatches, iter_batches
from headcount.training.initialization import build_initial_network, initialize_output
from headcount.training.objective import TrainingObjective
from headcount.training.optimization import build_optimizers, is_hidden_weight
from headcount.training.run import TrainingRun
from headcount.training.validation import OutputChannel, get_rank_and_world_size, predict_counts, validate_not_collapsed

_CUDA_SYNC_INTERVAL = 20  # Steps between reads of the loss, each of which waits for the GPU.
_COLLAPSE_CHECK_IMAGES = 4


def run_training(
    run: TrainingRun,
    device: torch.device,
    *,
    callback: TrainingCallback,
    checkpoint_seconds: float = 30,
    loader_workers: int = 0,
) -> Model | None:
    """Train from the last checkpoint to the end. Return the exported model on rank zero, and None on other ranks."""
    if device.type == "cuda":
        gc.collect()  # Reference cycles keep an earlier run's tensors on the GPU.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        trainer = Trainer(run, device, callback)
        trainer.fit(checkpoint_seconds, loader_workers)
        return trainer.finalize()


@contextmanager
def _enable_cudnn_benchmark(is_enabled: bool) -> Iterator[None]:
    """Autotune cuDNN inside the block. It repeats for each new shape, so validation must stay outside."""
    previous_value = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = previous_value or is_enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous_value


class Trainer:
    def __init__(self, run: TrainingRun, device: torch.device, callback: TrainingCallback) -> None:
        self._run, self._recipe, self._schedule = run, run.recipe, run.schedule
        self._device, self._callback = device, callback
        self._rank, self._world_size = get_rank_and_world_size()
        self._bfloat16 = run.recipe.mixed_precision and has_bfloat16(device)
        self._logger = TensorBoardLogger(run.tensorboard_uri)
        self._pending_losses: list[Tensor] = []
        self._seed_generators(0)
        self.network, self.config = build_initial_network(run)
        self.network.to(device)
        self._teacher = None
        if run.teacher:
            self._teacher = load_network(run.teacher, run.recipe.architecture).to(device).requires_grad_(False)
        checkpoint = self._load_checkpoint()
        self.step: int = checkpoint.get("step", 0)
        self._start_time = time.monotonic() - checkpoint.get("seconds", 0.0)
        self._start_stage(checkpoint)
        if checkpoint:
            callback(Resumed(self.step, self._schedule.get_stage(self.step)))
        elif self._rank == 0:
            storage.remove(run.tensorboard_uri)

    def fit(self, checkpoint_seconds: float, loader_workers: int) -> None:
        run, schedule = self._run, self._schedule
        annotations = [*run.train, *run.unlabelled]
        batches = CropBatches(self._recipe, self.config, annotations, run.total_steps, self._rank, self._world_size)
        checkpoint_time = time.monotonic()
        for batch in iter_batches(batches, range(self.step, run.total_steps), self._device, loader_workers):
            self.train_step(batch)
            is_stage_end = self.step in (schedule.column_steps, run.total_steps)
            is_milestone = is_stage_end or self.step in schedule.validation_steps
            if self._device.type == "cuda" and self.step % _CUDA_SYNC_INTERVAL and not is_milestone:
                continue
            events = self._collect_losses()
            if self.step in schedule.validation_steps:
                self._run_validation()
            if self.step == schedule.column_steps:
                self._objective.network.merge_heads()  # type: ignore[operator]
                self._start_stage({})
            is_due = is_stage_end or time.monotonic() - checkpoint_time >= checkpoint_seconds
            if self._rank == 0 and is_due:
                self._save_checkpoint()
                checkpoint_time = time.monotonic()
            for event in events:
                self._callback(event)

    def train_step(self, batch: Batch) -> None:
        """Update the weights from this rank's part of one batch."""
        self._seed_generators(self.step + 1)
        is_frozen = self.step >= self._schedule.batch_norm_steps
        if not self._objective.training or is_frozen != self._is_batch_norm_frozen:
            self._set_training_mode(is_frozen)
        self._objective.zero_grad()
        with _enable_cudnn_benchmark(self._device.type == "cuda" and self._recipe.crops.kind != "nine-patches"):
            losses = (
                self._distributed_objective(batch, self.step, self._schedule.is_count_phase(self.step))
                / self._recipe.batch_size
            )
            (losses.sum() * self._world_size).backward()  # DDP divides the summed gradients by world_size.
        if max_norm := self._recipe.optimizer.max_gradient_norm:
            nn.utils.clip_grad_norm_(self._objective.parameters(), max_norm)
        for scheduler in self._schedulers:
            scheduler.optimizer.step()
            scheduler.step()
        self._pending_losses.append(losses.detach())
        self.step += 1

    def finalize(self) -> Model | None:
        """Validate the last step, keep the initial model if that is better, calibrate the interval, and export."""
        run = self._run
        metrics = {"seconds": time.monotonic() - self._start_time}
        annotations = run.validation or sorted(run.train, key=lambda item: item.count)[-_COLLAPSE_CHECK_IMAGES:]
        counts = predict_counts(self.network, self.config, annotations, bfloat16=self._bfloat16)
        validate_not_collapsed(counts)
        interval = fallback = None
        if run.validation:
            errors = compute_count_errors(counts.true, counts.predicted)
            self._logger.add_scalars("validation_joint", self.step, errors)
            if initial := run.initial_model:
                network = load_network(initial, self._recipe.architecture).to(self._device)
                initial_counts = predict_counts(network, self.config, annotations, bfloat16=self._bfloat16)
                initial_errors = compute_count_errors(initial_counts.true, initial_counts.predicted)
                metrics["starting_validation_mae"] = initial_errors["mae"]
                if errors["mae"] > initial_errors["mae"] and self._recipe.keep_initial_if_better and not run.is_fold:
                    metrics["rejected_validation_mae"] = errors["mae"]
                    fallback, counts, errors = initial, initial_counts, initial_errors
            metrics |= {f"validation_{name}": value for name, value in errors.items()}
            metrics["validation_images"] = len(run.validation)
            interval = calibrate_interval(counts.true, counts.predicted)
        if self._rank != 0:
            return None
        self._logger.flush()
        if fallback:
            provenance = fallback.manifest.provenance.model_copy(update={"run_hash": run.run_hash, "metrics": metrics})
            changes = {"provenance": provenance, "interval": interval or fallback.manifest.interval}
            return replace(fallback, manifest=fallback.manifest.model_copy(update=changes))
        if self._bfloat16:
            self._round_weights()
        return export_network(self.network.cpu().eval(), self.config, run.build_provenance(metrics), interval)

    def _start_stage(self, checkpoint: dict[str, Any]) -> None:
        module: Any = self.network
        if self._schedule.get_stage(self.step) == "columns":
            module = module.create_pretraining_module().to(self._device)
            initialize_output(module, self._run, self.config)
        self._output_names: list[str] = list(getattr(module, "output_names", ["joint"]))
        self._objective = TrainingObjective(
            module, self._teacher, self._recipe, self.config.stride, bfloat16=self._bfloat16
        )
        optimizers = build_optimizers(self._objective, self._recipe.optimizer)
        if checkpoint:
            self._objective.load_state_dict(checkpoint["objective"])
            for optimizer, state in zip(optimizers, checkpoint["optimizers"], strict=True):
                optimizer.load_state_dict(state)
        first_step = self.step
        self._schedulers = [
            LambdaLR(optimizer, lambda offset: self._schedule.get_lr_multiplier(first_step + offset))
            for optimizer in optimizers
        ]
        self._distributed_objective: nn.Module = self._objective
        if self._world_size > 1:
            # A step may not use a count head, the distillation's projection, or part of a user's network.
            has_unused_parameters = ":" in self._recipe.architecture or hasattr(module, "predict_count")
            has_unused_parameters |= self._objective.projection is not None
            self._distributed_objective = DistributedDataParallel(
                self._objective, find_unused_parameters=has_unused_parameters
            )
        self._set_training_mode(self.step >= self._schedule.batch_norm_steps)

    def _set_training_mode(self, is_batch_norm_frozen: bool) -> None:
        self._is_batch_norm_frozen = is_batch_norm_frozen
        for module in self._objective.train().modules():
            if is_batch_norm_frozen and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()

    def _seed_generators(self, index: int) -> None:
        """Make initialization and dropout a function of the step, so that a resumed run repeats them."""
        seed = int(np.random.SeedSequence([self._recipe.seed, index, self._rank if index else 0]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _collect_losses(self) -> list[StepCompleted]:
        losses = torch.stack(self._pending_losses)
        self._pending_losses.clear()
        if self._world_size > 1:
            dist.all_reduce(losses)
        events = []
        for step, values in enumerate(losses.tolist(), self.step - len(losses) + 1):
            if not all(map(math.isfinite, values)):
                raise TrainingError(f"the loss is non-finite at step {step}; lower the learning rate")
            self._logger.add_scalars("loss", step, dict(zip(self._output_names, values, strict=True)))
            events.append(StepCompleted(step, self._schedule.get_stage(step - 1), sum(values) / len(values)))
        return events

    def _run_validation(self) -> None:
        for index, name in enumerate(self._output_names):
            network = OutputChannel(self._objective.eval().network, index)
            counts = predict_counts(network, self.config, self._run.validation, bfloat16=self._bfloat16)
            errors = compute_count_errors(counts.true, counts.predicted)
            self._logger.add_scalars(f"validation_{name}", self.step, errors)
            self._callback(Validated(self.step, name, errors["mae"]))

    @torch.no_grad()
    def _round_weights(self) -> None:
        """Keep the bfloat16 values that autocast trained with. Their float32 copies were never evaluated."""
        if hasattr(self.network, "fold_batch_norm"):  # MCNN folds frozen batch norm before autocast rounds.
            self.network.fold_batch_norm()  # type: ignore[operator]
        for parameter in self.network.parameters():
            if parameter.requires_grad and is_hidden_weight(parameter):
                parameter.copy_(parameter.bfloat16())

    def _save_checkpoint(self) -> None:
        weights = self._objective.state_dict()
        if not torch.stack([tensor.isfinite().all() for tensor in weights.values()]).all():
            return  # The next step reports the non-finite loss, and the last finite checkpoint stays.
        checkpoint = {
            "step": self.step,
            "seconds": time.monotonic() - self._start_time,
            "objective": weights,
            "optimizers": [scheduler.optimizer.state_dict() for scheduler in self._schedulers],
        }
        stream = io.BytesIO()
        torch.save(checkpoint, stream)
        self._logger.flush()
        storage.write_bytes(self._run.checkpoint_uri, stream.getvalue())

    def _load_checkpoint(self) -> dict[str, Any]:
        uri = self._run.checkpoint_uri
        if not storage.stat(uri):
            return {}
        try:
            return dict(torch.load(io.BytesIO(storage.read_bytes(uri)), "cpu", weights_only=True))
        except RuntimeError, ValueError, EOFError, pickle.UnpicklingError:
            raise FormatError(f"the checkpoint {uri} is corrupt; delete it to restart the run") from None

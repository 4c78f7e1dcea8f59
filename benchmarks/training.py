"""Times density maps and training against baselines: python benchmarks/training.py [density] [training]."""

import time

import numpy as np
import torch
from PIL import Image

from baselines import PlainMCNN, compute_windowed_density_map
from headcount import density_map
from headcount.datasets.dataset import LabelledImages
from headcount.datasets.synthetic import write_dataset
from headcount.training.callbacks import StepCompleted
from headcount.training.dataloader import CropBatches, iter_batches
from headcount.training.recipe import load_recipe
from headcount.training.run import TrainingRun
from headcount.training.trainer import Trainer
from timing import SIZE_HW, print_timings, run_benchmarks, time_interleaved


def benchmark_density(directory):
    rng = np.random.default_rng(0)
    for heads, size_hw in ((50, SIZE_HW), (500, SIZE_HW), (3000, SIZE_HW), (10_000, (3000, 4000))):
        functions = {
            "density_map": lambda points, size_hw=size_hw: density_map(points, size_hw).sum(),
            "windowed NumPy": lambda points, size_hw=size_hw: compute_windowed_density_map(points, size_hw).sum(),
        }
        inputs = rng.uniform(0, size_hw[::-1], (21, heads, 2))
        print_timings(
            f"Density map, {heads:,} heads on {size_hw[1]}×{size_hw[0]}", "a map", time_interleaved(functions, inputs)
        )


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def benchmark_training(directory):
    """Time every stage of the default recipe on one thread, against a loop with every image and map in memory."""
    torch.set_num_threads(1)
    device = torch.device("cpu")
    write_dataset(str(directory / "scenes"), train=32, test=0, size_hw=SIZE_HW)
    annotations = LabelledImages.open(directory / "scenes").load_annotations()
    recipe = load_recipe("default", passes=2)
    run = TrainingRun.create(str(directory / "model"), recipe, annotations)
    size = recipe.crops.size

    network, rng = PlainMCNN(), np.random.default_rng(0)
    optimizer = torch.optim.Adam(network.parameters(), 1e-5)
    images = [torch.tensor(np.asarray(Image.open(item.uri).convert("L")))[None] for item in run.train]
    target = torch.rand(1, SIZE_HW[0] // 4, SIZE_HW[1] // 4) / 100

    def run_baseline_step():
        corners = rng.integers(0, [len(images), *((side - size) // 4 for side in SIZE_HW)], (recipe.batch_size, 3))
        crops = torch.stack([images[n][:, 4 * y : 4 * y + size, 4 * x : 4 * x + size] for n, y, x in corners])
        maps = torch.stack([target[:, y : y + size // 4, x : x + size // 4] for _, y, x in corners])
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(network(crops), maps).backward()
        optimizer.step()

    warmup_trainer = Trainer(run, device, lambda event: None)
    batches = CropBatches(recipe, warmup_trainer.config, run.train, run.total_steps, 0, 1)
    warmup_trainer.train_step(next(iter_batches(batches, range(1), device, 0)))  # Loads compiled kernels.
    run_baseline_step()
    baseline_durations = []

    def interleave_baseline(event):
        if isinstance(event, StepCompleted) and event.step % 8 == 0:
            baseline_durations.append(measure_seconds(run_baseline_step))

    trainer = Trainer(run, device, interleave_baseline)
    total_seconds = measure_seconds(lambda: trainer.fit(checkpoint_seconds=30, loader_workers=0))
    seconds = {
        "headcount, with validation and checkpoints": (total_seconds - sum(baseline_durations)) / run.total_steps,
        "plain PyTorch, float32": np.mean(baseline_durations),
    }
    print_timings(f"Training on {recipe.batch_size} crops of {size}×{size}, one thread", "a step", seconds)


if __name__ == "__main__":
    run_benchmarks(benchmark_density, benchmark_training)

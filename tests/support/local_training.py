"""In-process training, as a reference for runs on Ray."""

import torch

from headcount.tables.density_table import read_annotations, read_index
from headcount.training.run import TrainingRun
from headcount.training.trainer import Trainer, run_training

CPU = torch.device("cpu")


def load_annotations(table):
    return list(read_annotations(read_index(str(table))))


def train_in_process(table, output_directory, recipe):
    """Return the exported Model."""
    run = TrainingRun.create(str(output_directory), recipe, load_annotations(table))
    return run_training(run, CPU, callback=lambda event: None, checkpoint_seconds=1000)


def get_initial_weights(table, output_directory, recipe):
    run = TrainingRun.create(str(output_directory), recipe, load_annotations(table))
    network = Trainer(run, CPU, lambda event: None).network
    return {name: parameter.detach().numpy() for name, parameter in network.named_parameters()}

"""Network architectures and the model directory. Opening a directory does not import torch."""

"""Inference backends: OpenVINO on a CPU, and torch on a GPU or during training."""

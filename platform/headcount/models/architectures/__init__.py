"""One `torch.nn.Module` for each bundled architecture. `models.registry` lists them."""

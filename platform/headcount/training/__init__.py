"""Recipes, data loading, losses and the trainer. No module here imports Ray."""

"""Capture hooks a model and its optimizers, counts steps, and hands tensors to observers."""

"""Kernels reduce a tensor to a row of statistics, where the tensor lives."""

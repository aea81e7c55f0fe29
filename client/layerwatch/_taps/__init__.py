"""Hands tensors to code that acts on them at once: checks, statistics and the adapters."""

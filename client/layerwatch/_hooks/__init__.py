"""Finds a model's layers and tensors, and hands each to the subscriptions that are due."""

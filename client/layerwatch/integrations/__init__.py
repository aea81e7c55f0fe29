"""Callbacks that add layerwatch to a training framework in one line."""

"""`layerwatch demo`."""

"""One file for each thing that layerwatch derives, besides a tensor's statistics."""

"""Every private name of torch's that layerwatch uses, each with a way to do without it."""

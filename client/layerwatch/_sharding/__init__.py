"""Where a model's parameters and layers are, when its modules do not simply hold them."""

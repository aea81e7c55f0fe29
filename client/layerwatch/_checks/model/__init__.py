"""`check_model`: one batch through a model, to see what is wrong before training."""

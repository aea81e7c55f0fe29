"""What acts on a tensor at once: checks, users' statistics, adapters and `check_model`."""

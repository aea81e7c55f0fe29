"""Sends a run's link, its alerts and a summary of its layers to W&B or MLflow, on request."""

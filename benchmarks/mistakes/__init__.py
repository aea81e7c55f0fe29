"""Everyday mistakes and healthy set-ups, in other projects' models, trainers and defaults."""

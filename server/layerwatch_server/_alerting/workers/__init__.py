"""The processes in which the detectors run."""

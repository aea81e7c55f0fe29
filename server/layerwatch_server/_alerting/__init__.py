"""Detectors read each stream as it arrives, and their findings are grouped into alerts."""

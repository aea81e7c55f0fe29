"""Checks that run in the watched process."""

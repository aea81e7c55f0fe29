"""Ingest takes messages from ZeroMQ, checks them, and commits them in groups."""

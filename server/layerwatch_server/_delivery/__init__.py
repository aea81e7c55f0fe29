"""Delivery takes alerts from their log of events to the destinations, each on its own thread."""

"""Rules read each stream as it arrives, and their findings become alerts."""

"""The transport numbers batches and delivers them, on a thread of its own."""

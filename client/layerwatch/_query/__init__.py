"""The query client. It needs no torch."""

"""What the watched process itself keeps and hands out, with or without a server."""

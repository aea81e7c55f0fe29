"""What the query commands print."""

"""The store that needs no set-up. Rows arrive in DuckDB, and are later sealed in sorted files."""

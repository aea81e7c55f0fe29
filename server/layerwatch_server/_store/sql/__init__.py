"""Users' SQL. It runs in a process of its own, which is handed only the caller's data."""

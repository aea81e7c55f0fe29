"""Stand-ins for five older tools. A program for one of them changes only its import."""

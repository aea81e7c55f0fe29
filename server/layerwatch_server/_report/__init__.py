"""A run or an incident as one HTML file, with no script and nothing to fetch."""

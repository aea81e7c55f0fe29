"""How well the alerts catch planted faults, and keep quiet on healthy runs."""

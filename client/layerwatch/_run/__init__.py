"""`watch` and `Run`: they put the other packages together, and end runs with the process."""

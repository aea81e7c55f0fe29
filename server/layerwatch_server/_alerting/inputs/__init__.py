"""The baselines of a model's inputs and outputs, and how the stream compares with them."""

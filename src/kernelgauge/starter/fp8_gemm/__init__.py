"""A linear layer in FP8, with a scale for each token and for each output channel."""

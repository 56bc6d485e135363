"""A linear layer without a bias."""

"""A residual add, then RMSNorm."""

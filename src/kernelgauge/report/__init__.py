"""Results, for people to read. No torch."""

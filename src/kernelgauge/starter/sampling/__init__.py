"""Draws a token from the k likeliest, of which the likeliest that make up p are kept."""

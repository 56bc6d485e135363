"""Copies what a call can change, so that it can be compared and put back."""

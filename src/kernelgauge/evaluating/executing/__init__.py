"""Spreads a run's jobs and builds over the devices."""

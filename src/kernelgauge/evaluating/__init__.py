"""Evaluation: the coordinator, the judge, candidate processes and the fork server."""

"""Checks a dataset's files, and whether its workloads can tell a right answer from a wrong one."""

"""A folder of definitions, solutions, workloads and results. No torch."""

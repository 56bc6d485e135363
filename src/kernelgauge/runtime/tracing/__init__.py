"""Records a model's calls as a dataset's workloads."""

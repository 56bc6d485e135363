"""Which kernel each tested call gets, from a dataset's results. It needs no GPU."""

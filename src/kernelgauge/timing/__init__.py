"""Callable in, measurement out: clocks, the gate, cache eviction and statistics."""

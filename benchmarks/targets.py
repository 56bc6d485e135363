"""How a benchmark ends."""


def report(targets):
    """Print whether each target was met, and return the exit status."""
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return 0 if all(targets.values()) else 1

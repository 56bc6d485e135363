"""How a benchmark prints its figures and ends."""


def table(header, rows):
    """As Markdown, for docs/figures.md."""
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def report(targets):
    """Print whether each target was met, and return the exit status."""
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return 0 if all(targets.values()) else 1

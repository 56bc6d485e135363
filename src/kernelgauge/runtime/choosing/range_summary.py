"""A few lines for each range, in place of one for each of its sizes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.text import Text

from kernelgauge.formats import Definition
from kernelgauge.formats.workload import SizeRange
from kernelgauge.report.output import plain
from kernelgauge.runtime.choosing.decisions import Decision
from kernelgauge.runtime.choosing.rows import Mode, Row, modes_on
from kernelgauge.runtime.sizes_and_scalars import call_key


def title_of(row: Row) -> str:
    caller = f" for calls through {row.caller}" if row.caller else ""
    return f"{row.definition} on {row.hardware}{caller}, against {row.replaces}"


def range_lines(definition: Definition, decisions: Sequence[Decision]) -> Iterator[Text]:
    """`decisions` have one title, and are in order of size."""
    ranges = {
        (str(checked), scalars := call_key(definition, workload)[1]): (checked, scalars)
        for workload in (each.row.workload for each in decisions)
        if (checked := workload.range)
    }
    for checked, scalars in ranges.values():
        rows = [
            each.row
            for each in decisions
            if checked.holds(each.row.workload.axes)
            and call_key(definition, each.row.workload)[1] == scalars
        ]
        fixed = "".join(f" {name}={value}" for name, value in scalars)
        yield plain(f"  {checked}{fixed} (a range; timed at {len(rows)} sizes)")
        for mode in modes_on(any(each.has_gpu_times for each in decisions)):
            style = "green" if any(row.pick(mode) for row in rows) else ""
            yield plain(f"    {mode}: {_choices(checked, rows, mode)}", style)


def _choices(checked: SizeRange, rows: Sequence[Row], mode: Mode) -> str:
    def choice(row: Row) -> str:
        if (pick := row.pick(mode)) is None:
            return "falls back"
        return pick.solution if pick.ranges else f"{pick.solution} (only the sizes that it passed)"

    varied = [axis for axis, (low, high) in checked.axes.items() if low < high]
    if len(varied) != 1:
        counts = Counter(map(choice, rows)).most_common()
        return "; ".join(f"{words} at {count} of them" for words, count in counts)
    spans = []
    for words, group in groupby(rows, key=choice):
        first, *rest = (row.workload.axes[varied[0]] for row in group)
        spans.append(f"{words} from {first} to {rest[-1]}" if rest else f"{words} at {first}")
    return "; ".join(spans)

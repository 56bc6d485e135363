"""Adds the calls that a process has captured to a dataset: definitions, bindings and workloads."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kernelgauge.dataset.layout import definition_file
from kernelgauge.dataset.loading import load
from kernelgauge.dataset.writing import write_definition
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition
from kernelgauge.formats.definition import definition_hash
from kernelgauge.runtime.capturing.bindings import Binding, add_bindings
from kernelgauge.runtime.capturing.capture import TAG
from kernelgauge.runtime.capturing.merging import axes_in, includes
from kernelgauge.runtime.capturing.session import Calls, Kind, Target
from kernelgauge.runtime.tracing.folder import tracers_lock

Record = Callable[[Definition, dict[str, int], Calls], None]
"""Takes calls at these sizes, as calls of this definition."""


def store(root: Path, target: Target, record: Record) -> None:
    """Each kind of call goes to the most general definition that includes it, new or stored."""
    kinds = [kind for kind in target.kinds if any(calls.unstored for calls in _calls_of(kind))]
    if not kinds:
        return
    homes: dict[str, tuple[Definition, list[Kind]]] = {}
    with tracers_lock(root):
        known = load(root, results=False).definitions
        candidates = [d for d in known.values() if TAG in d.tags]
        candidates += {definition_hash(d := k.capture.definition): d for k in target.kinds}.values()
        candidates.sort(key=lambda definition: -len(definition.var_axes))
        for kind in kinds:
            home = _home(kind, candidates, target.is_named)
            if home.name not in known and not (root / definition_file(home)).exists():
                write_definition(root, home)
                known[home.name] = home
            if definition_hash(known.get(home.name, home)) == definition_hash(home):
                homes.setdefault(home.name, (home, []))[1].append(kind)
            elif target.is_named:
                for calls in _calls_of(kind):
                    target.failures["has calls that no one definition covers"] += calls.take()
            else:
                raise InputError(f'"{home.name}" has been edited; rename or remove that definition')
    for home, members in homes.values():
        if bindings := [*_bindings(home, members)] if not target.is_named else []:
            add_bindings(root, home, bindings)
        for kind in members:
            for calls in (calls for calls in _calls_of(kind) if calls.unstored):
                record(home, axes_in(home, kind.capture.definition, calls.axes), calls)
            kind.stored_as = home.name


def _calls_of(kind: Kind) -> list[Calls]:
    return [calls for calls in kind.sizes.values() if calls]


def _home(kind: Kind, candidates: Sequence[Definition], is_named: bool) -> Definition:
    special, sizes = kind.capture.definition, [calls.axes for calls in _calls_of(kind)]
    fitting = (d for d in candidates if not is_named or d.name == special.name)
    return next((d for d in fitting if d is special or includes(d, special, sizes)), special)


def _bindings(home: Definition, kinds: Sequence[Kind]) -> Iterator[Binding]:
    """Those of the traced calls come first, since they are tried in order."""
    made = [(kind.capture, _calls_of(kind)[0].axes) for kind in kinds]
    shortened = (pair for kind in kinds for pair in kind.at_size_one)
    made += [(one, axes) for one, axes in shortened if includes(home, one.definition, [axes])]
    for one, axes in made:
        if not one.obstacle:
            sizes = axes_in(home, one.definition, axes)
            ones = tuple(axis for axis in home.var_axes if sizes[axis] == 1)
            yield one.binding.model_copy(update={"ones": ones})


def summary(target: Target) -> Iterator[str]:
    """A line for each definition, and for each reason that calls have none or get no kernel."""
    counts: dict[str, dict[str | None, int]] = {}
    for kind in (kind for kind in target.kinds if kind.stored_as):
        by_obstacle, obstacle = counts.setdefault(kind.stored_as, {}), kind.capture.obstacle
        by_obstacle[obstacle] = by_obstacle.get(obstacle, 0) + sum(c.count for c in _calls_of(kind))
    why_fixed = {kind.capture.definition.name: kind.capture.why_fixed for kind in target.kinds}
    for name, by_obstacle in counts.items():
        yield f"{target.name}: {sum(by_obstacle.values())} calls captured as {name}"
        if why := why_fixed.get(name):
            yield f"{target.name}: {name} has fixed sizes, since with variable ones it {why}"
        for obstacle, count in by_obstacle.items():
            if obstacle and not target.is_named:
                yield f"{target.name}: {count} of them can't get a kernel: it {obstacle}"
    for reason, count in target.failures.items():
        yield f"{target.name}: {count} calls can't be captured: it {reason}"

"""What a call did, from snapshots around it, and whether it did the same another time."""

import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import import_module
from types import FunctionType
from typing import Any

from kernelgauge.formats.record import Precision
from kernelgauge.pytest_plugin.cells import Contents, contents_of, global_generators
from kernelgauge.pytest_plugin.objects import exact_value, without_addresses
from kernelgauge.pytest_plugin.patching import Args, Kwargs, Target
from kernelgauge.pytest_plugin.records import Behavior, Sameness, Value
from kernelgauge.pytest_plugin.snapshots import Leaf, Snapshot
from kernelgauge.timing.once import Once

GONE = exact_value("nothing")
"""In the place of a leaf that one side lacks."""
Load = Callable[[str], bytearray]
"""Gives an array's bytes by their digest."""
_OLDER = "its gradients were not compared, since the baseline has none; save it again"
_NOISE_ROOM = 16


@dataclass
class Observed:
    """A call's behaviour, with the arrays that a record only names."""

    behavior: Behavior
    leaves: dict[str, Leaf]
    """All of the arguments after the call, changed or not."""
    unread: str | None
    arrays: dict[str, Contents] = field(default_factory=dict)

    def value(self, leaf: Leaf) -> Value:
        if isinstance(leaf, Value):
            return leaf
        self.arrays[leaf.digest] = leaf
        return Value(
            kind="array", text=str(leaf), digest=leaf.digest, dtype=leaf.dtype, shape=leaf.shape
        )

    def load(self, digest: str) -> bytearray:
        return bytearray(self.arrays[digest].data)


class FirstCall:
    """The call that a test makes, and the state around it."""

    def __init__(self, target: Target, function: Any, args: Args, kwargs: Kwargs) -> None:
        self.target, self.function = target, function
        self.again = functools.partial(function, *args, **kwargs)
        named, self._defaulted = _named(function, args, kwargs)
        self.arguments = named if target.path else _bound_to(function) | named
        self.before = self._generators = Snapshot()

    def look_before(self) -> None:
        self.before = Snapshot(self.arguments)
        self._generators = Snapshot(dict(global_generators()))

    def look_after(self, once: Once) -> None:
        self.result = once.result
        self.after = Snapshot(self.arguments, like=self.before)
        self.returned = Snapshot(_outcome(once))
        self.observed = observe(self.before, self.after, self.returned, once.error)
        self.drawn_from = [cell for cell in self._generators.cells if cell.has_changed()]
        """The global generators that it used, as they were."""

    def note_inputs(self) -> None:
        """Defaults are not inputs: if they change, the function's behaviour has changed."""
        leaves = {
            path: leaf
            for path, leaf in self.before.leaves.items()
            if re.split(r"[.\[]", path)[0] not in self._defaulted
        }
        leaves |= {cell.name: self._generators.leaves[cell.name] for cell in self.drawn_from}
        behavior = self.observed.behavior
        behavior.inputs = {path: fingerprint(leaf) for path, leaf in leaves.items()}
        behavior.arrays = tuple(p for p in leaves if isinstance(leaves[p], Contents))


def _named(function: Any, args: Args, kwargs: Kwargs) -> tuple[dict[str, Any], set[str]]:
    """The arguments by name, and which of them have their default."""
    try:
        signature = inspect.signature(function)
        bound = signature.bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # it has no signature, or refuses these arguments
        return {f"args[{index}]": value for index, value in enumerate(args)} | kwargs, set()
    defaulted = {name for name in bound if bound[name] is signature.parameters[name].default}
    return dict(bound), defaulted


def _bound_to(function: Any) -> dict[str, Any]:
    """What a closure, a partial, a method or a callable object brings along to its call."""
    if isinstance(function, functools.partial):
        return _bound_to(function.func) | {"bound": (function.args, function.keywords)}
    if isinstance(function, FunctionType):
        return dict(inspect.getclosurevars(function).nonlocals)
    return {"self": getattr(function, "__self__", function)}


def _outcome(once: Once) -> dict[str, Any]:
    if once.error is None:
        return {"result": once.result}
    return {f"the exception's {name}": value for name, value in vars(once.error).items()}


def observe(
    before: Snapshot, after: Snapshot, result: Snapshot, error: BaseException | None
) -> Observed:
    observed = Observed(Behavior(), after.leaves, after.unread)
    behavior = observed.behavior
    behavior.result = {path: observed.value(leaf) for path, leaf in result.leaves.items()}
    if error is not None:
        message = without_addresses(f"{type(error).__qualname__}: {error}")
        behavior.exception = exact_value(message).text
    for path in before.leaves | after.leaves:
        was, now = before.leaves.get(path, GONE), after.leaves.get(path, GONE)
        if isinstance(was, Contents) and isinstance(now, Contents) and str(was) == str(now):
            if not was.equals(now):
                behavior.changes[path] = value = observed.value(now)
                if not (written := was.differences(now)).all():
                    value.written = observed.value(contents_of(written)).digest
        elif isinstance(now, Contents) or (now != was and not _was_donated(was, now)):
            behavior.changes[path] = observed.value(now)
    return observed


def _was_donated(was: Leaf, now: Value) -> bool:
    return isinstance(was, Contents) and now.kind == "opaque" and "jax" in sys.modules


def fingerprint(leaf: Leaf) -> str:
    digest = leaf.digest or ""
    text = str(leaf) if isinstance(leaf, Contents) else leaf.text
    return hashlib.sha256(f"{text}{digest}".encode()).hexdigest()[:16]


def sameness(
    old: Behavior, load: Load, new: Observed, precision: Precision | None
) -> tuple[Sameness, str | None]:
    """The verdict on a call, and unless it is the same, why."""
    differ = _Differ(old, load, new, precision, new.unread)
    difference = next(filter(None, differ.differences()), None)
    if difference is None:
        is_unchecked = old.gradients is None and new.behavior.gradients is not None
        return (
            ("can't tell", differ.doubt)
            if differ.doubt
            else ("same", _OLDER if is_unchecked else None)
        )
    if old.erratic:
        return "can't tell", f"in the baseline a repeat gave another result too; {difference}"
    if inputs := _other_inputs(old, new.behavior):
        return "can't tell", f"it was given another {inputs[0]} than in the baseline"
    return "changed", difference


def _other_inputs(old: Behavior, new: Behavior) -> list[str]:
    """The inputs that differ, without those that look like destinations.

    A destination holds garbage before the call. An overwritten array is taken for one if the call
    also has arrays that it leaves alone.
    """
    shared = [path for path in new.inputs if path in old.inputs]
    written = set(old.arrays) & {*old.changes, *new.changes}
    has_sources = bool(set(shared) & set(old.arrays) - written)
    differing = [path for path in shared if old.inputs[path] != new.inputs[path]]
    return [path for path in differing if not (has_sources and path in written)]


@dataclass
class _Differ:
    old: Behavior
    load: Load
    new: Observed
    precision: Precision | None
    doubt: str | None
    """The first thing that could not be compared."""

    def differences(self) -> Iterable[str | None]:
        old, new = self.old, self.new.behavior
        if old.exception != new.exception:
            ends = [
                f"raised {each.exception}" if each.exception else "returned" for each in (new, old)
            ]
            yield "it {}; in the baseline it {}".format(*ends)
        for path in old.result | new.result:
            yield self._of_values(path, old.result.get(path, GONE), new.result.get(path, GONE))
        for path, was in old.changes.items():
            now = new.changes.get(path) or self.new.value(self.new.leaves.get(path, GONE))
            yield self._of_values(f"after the call, {path}", was, now, path in new.changes)
        for path, now in new.changes.items():
            if path not in old.changes:
                yield self._of_new_change(path, now)
        if old.gradients is not None:
            yield from self._of_gradients(old.gradients, new.gradients)

    def _of_gradients(
        self, old: dict[str, Value], new: dict[str, Value] | None
    ) -> Iterable[str | None]:
        if new is None:
            self.doubt = self.doubt or "its gradients could not be taken, as they were before"
            return
        if old.get("") != new.get(""):
            ends = [each[""].text if "" in each else "returns" for each in (new, old)]
            yield "its backward pass {}; in the baseline it {}".format(*ends)
        for path in (path for path in old if path in new):
            was, now = old[path], new[path]
            noise = max(b.gradient_noise.get(path, 0) for b in (self.old, self.new.behavior))
            if noise and was.kind == now.kind == "array":
                numerics = import_module("kernelgauge.pytest_plugin.numerics")
                sizes = numerics.rms(was, self.load), numerics.rms(now, self.new.load)
                if all(size <= _NOISE_ROOM * noise for size in sizes):  # both stand for zero
                    continue
            yield self._of_values(f"the gradient of {path}", was, now)

    def _of_new_change(self, path: str, now: Value) -> str | None:
        was = self.old.inputs.get(path)
        if was == fingerprint(now):  # a destination that held the result already, by chance
            return None
        if now.kind == "array" and was not in (None, self.new.behavior.inputs.get(path)):
            self.doubt = self.doubt or f"it changed {path}, which held other values in the baseline"
            return None
        return f"it changed {path}, which it left alone in the baseline"

    def _of_values(self, name: str, was: Value, now: Value, is_output: bool = True) -> str | None:
        if (was.kind, was.text, was.digest) == (now.kind, now.text, now.digest):
            if now.kind == "opaque":
                self.doubt = self.doubt or f"{name} is {now.text}, which can't be compared"
            return None
        alike = was.kind == now.kind == "float" or (was.kind, was.text) == ("array", now.text)
        if not alike:
            if was.text == now.text:
                return f"{name} differs: {now.text}"
            return f"{name}: expected {was.text}, found {now.text}"
        numerics = import_module("kernelgauge.pytest_plugin.numerics")  # imports torch
        leaves = [*self.new.behavior.result.values(), *self.new.leaves.values()]
        found: str | None = numerics.difference(
            numerics.Side(was, self.load, bool(was.written)),
            numerics.Side(now, self.new.load, bool(now.written) or not is_output),
            leaves,
            self.precision,
        )
        return found and name + found

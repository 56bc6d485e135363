"""Decides which kernel a call gets, or why it gets none, and counts the calls of each outcome."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelgauge.building.tracebacks import describe
from kernelgauge.evaluating.ranges import resized
from kernelgauge.runtime.adapters.left_alone import LeftAlone, engine_wants_batch_invariance
from kernelgauge.runtime.adapters.operators import Operator, caller_of, name_among
from kernelgauge.runtime.applying.call_wrappers import Run, bind, checking_shapes
from kernelgauge.runtime.applying.warm_up import Kernel
from kernelgauge.runtime.applying.winners import Winners
from kernelgauge.runtime.arguments import ArgSpec, Call, read_call
from kernelgauge.runtime.choosing.rows import Mode
from kernelgauge.runtime.config import ApplyConfig
from kernelgauge.runtime.switch import MISS
from kernelgauge.warn_once import WarnOnce

_MAX_ENTRIES = 8192


@dataclass(slots=True)
class DispatchEntry:
    """A hit, which runs a solution, or a miss, which falls back for a reason."""

    definition: str
    outcome: str
    """The solution's name, or the reason."""
    is_hit: bool = False
    run: Run = lambda *args: MISS
    is_certain: bool = True
    """Whatever the addresses and values, `run` won't return MISS, overlaps aside."""
    calls: int = 0


class DispatchTable:
    """A bounded cache of entries: cleared when full, keeping their counts.

    Under a miss policy each new size adds an entry, so a server's table would grow without end.
    """

    def __init__(self, winners: Winners, on_clear: Callable[[], None]) -> None:
        self.winners, self.definitions = winners, winners.definitions
        self._on_clear, self._warn_once = on_clear, WarnOnce()
        self._entries: dict[Hashable, DispatchEntry] = {}
        self._cleared_counts = Counter[tuple[str, bool, str]]()

    def miss(self, name: str, reason: str) -> DispatchEntry:
        key = (name, reason)
        return self._entries.get(key) or self._entries.setdefault(key, DispatchEntry(name, reason))

    def count_miss(self, name: str, reason: str) -> Any:
        """Returns MISS."""
        self.miss(name, reason).calls += 1
        return MISS

    def resolve(self, key: str | Operator) -> tuple[str, str | None, str | None]:
        """The definition's name, the adapter if any, and why no such call gets a kernel."""
        name = name_among(self.definitions, key)
        caller = caller_of(key)
        if isinstance(key, LeftAlone):
            return name, caller, key.reason
        if caller and engine_wants_batch_invariance():
            return name, caller, "the engine is batch invariant"
        if name not in self.definitions:
            return name, caller, "no such definition"
        if self.winners.configs.get(name) is None:
            return name, caller, "not configured"
        return name, caller, None if name in self.winners.won else "no winner"

    def entry_for(
        self,
        name: str,
        caller: str | None,
        arg_specs: Sequence[ArgSpec],
        device: torch.device,
        mode: Mode,
        capturing: bool = False,
        is_called_next: bool = False,
    ) -> DispatchEntry:
        """The entry for plain, dense arguments like these. Nothing is built during a capture.

        `is_called_next` says that the entry runs outside any capture first, which warms it up.
        """
        call = read_call(self.definitions[name], arg_specs)
        if isinstance(call, str):
            return self.miss(name, call)
        if not capturing:
            self.winners.prepare(device)
        index = self.winners.index_for(name, caller, device)
        if index is None:
            return self.miss(name, "no results on this hardware")
        tested, config = index.tested(call), self.winners.configs.get(name) or ApplyConfig()
        checked = tested or index.in_range(call, mode)
        row = checked or index.substitute(call, mode, config.on_miss_policy)
        if row is None:
            return self.miss(name, "untested size")
        if (pick := row.pick(mode)) is None:
            return self.miss(name, "no winner")
        is_tested = tested is not None
        if pick.constants and not is_tested:
            return self.miss(name, "untested size")
        if checked and not is_tested and torch.compiler.is_compiling():
            # Compiled code can't fall back, so the kernel is first tried at this very size.
            workload = resized(self.definitions[name], row.workload, call.axes)
            row, is_tested = row.model_copy(update={"workload": workload}), True
        key = (pick.solution, pick.constants, tuple(arg_specs), device, is_tested)
        with self.winners.building:
            # Only an eager call of an untested size shows that it has nothing left to compile.
            is_warm = is_tested or is_called_next or key in self._entries
            is_cold = mode == "graph" and not is_warm
            if is_cold or (capturing and not self.winners.is_ready(row, pick, device)):
                return self.miss(name, "not warmed up for capture")
            kernel = self.winners.kernel(row, pick, device)
            if kernel is None and pick.solution in self.winners.with_other_imports:
                return self.miss(name, "imports unchecked code")
            if kernel is None:
                return self.miss(name, "does not build")
            if mode == "graph" and not kernel.is_capturable:
                return self.miss(name, "can't be captured")
            if entry := self._entries.get(key):
                return entry
            entry = DispatchEntry(name, pick.solution, is_hit=True)
            self._bind(entry, kernel, call, device, is_tested)
            return self._add(key, entry)

    def _bind(
        self,
        entry: DispatchEntry,
        kernel: Kernel,
        call: Call,
        device: torch.device,
        is_tested: bool,
    ) -> None:
        definition = self.definitions[entry.definition]
        entry.is_certain = is_tested and not kernel.copies
        kernel = kernel if is_tested else checking_shapes(definition, kernel, call.axes)
        on_miss = functools.partial(self._turn_into_miss, entry)
        entry.run = bind(definition, kernel, call, device, on_miss, is_tested)
        if not (is_tested or any(spec.in_place for spec in definition.inputs.values())):
            entry.run = functools.partial(self._run_untested, entry, entry.run)

    def _turn_into_miss(self, entry: DispatchEntry, reason: str) -> Any:
        entry.calls -= 1
        return self.count_miss(entry.definition, reason)

    def _run_untested(self, entry: DispatchEntry, run: Run, *args: Any) -> Any:
        """At a size that it was not checked on, a solution may rightly refuse."""
        try:
            return run(*args)
        except Exception as error:  # noqa: BLE001 - raised by the solution
            message = (
                f'solution "{entry.outcome}" falls back at an untested size: {describe(error)}'
            )
            self._warn_once(("solution", entry.outcome), message)
            entry.run = lambda *args: self._turn_into_miss(entry, "raised an error")
            return entry.run()

    def stats(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for (name, is_hit, outcome), calls in sorted((+self._counts()).items()):
            stats = found.setdefault(name, {"hits": 0, "misses": 0, "solutions": {}, "reasons": {}})
            stats["hits" if is_hit else "misses"] += calls
            stats["solutions" if is_hit else "reasons"][outcome] = calls
        return found

    def _add(self, key: Hashable, entry: DispatchEntry) -> DispatchEntry:
        if len(self._entries) >= _MAX_ENTRIES:
            self._on_clear()
            self._cleared_counts, self._entries = self._counts(), {}
        return self._entries.setdefault(key, entry)

    def _counts(self) -> Counter[tuple[str, bool, str]]:
        counts = self._cleared_counts.copy()
        for entry in list(self._entries.values()):
            counts[entry.definition, entry.is_hit, entry.outcome] += entry.calls
        return counts

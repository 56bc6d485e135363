"""The runtime that `enable_apply` returns: it decides what becomes of each new form of call."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch

from kernelgauge.building.python import describe
from kernelgauge.runtime import compiled, guarding
from kernelgauge.runtime.adapters.operators import Operator, name_among
from kernelgauge.runtime.binding import Run, bind
from kernelgauge.runtime.calls import MISS, Args, Route
from kernelgauge.runtime.config import ApplyConfigRegistry
from kernelgauge.runtime.guarding import Memory, Way
from kernelgauge.runtime.matching import Call, Shown, read_call
from kernelgauge.runtime.session import Session
from kernelgauge.runtime.stock import CPU, Stock, hardware_of
from kernelgauge.runtime.table import MODES, Mode, Row, scalars_of
from kernelgauge.runtime.warming import Kernel, checking_results

_MOST_WAYS = 8192


class ApplyRuntime(Session):
    rank = 1

    def __init__(self, root: Path, lock: Path | None, configs: ApplyConfigRegistry) -> None:
        super().__init__({})
        self._configs = configs
        self._stock = Stock(root, lock, configs, self.warn_once)
        self.definitions = self._stock.definitions
        self._won = {row.definition for row in self._stock.rows if row.picks()}
        self._ways: dict[Hashable, Way] = {}
        self._retired = Counter[tuple[str, bool, str]]()
        self._memories: list[Memory] = []
        self.plans: dict[str, compiled.Plan] = {}

    def prepare(self, device: str | torch.device | None = None) -> None:
        """Build and warm up the winners for a device; by default, the CPU and the current GPU."""
        if device is not None:
            self._stock.prepare(torch.empty(0, device=device).device)
            return
        self._stock.prepare(CPU)
        winning = {row.hardware for row in self._stock.rows if row.picks()}
        if winning - {hardware_of(CPU)} and torch.cuda.is_available():
            self.prepare("cuda")

    def stats(self) -> dict[str, dict[str, Any]]:
        """For each definition: `hits` and `misses`, and the same by `solutions` and `reasons`."""
        counts = self._retired.copy()
        for way in list(self._ways.values()):
            counts[way.definition, way.is_hit, way.outcome] += way.calls
        found: dict[str, dict[str, Any]] = {}
        for (name, is_hit, outcome), calls in sorted((+counts).items()):
            own = found.setdefault(name, {"hits": 0, "misses": 0, "solutions": {}, "reasons": {}})
            own["hits" if is_hit else "misses"] += calls
            own["solutions" if is_hit else "reasons"][outcome] = calls
        return found

    def patches(self, family: str) -> bool:
        return any(name.startswith(family) for name in self._won)

    def in_compiled_code(self) -> Callable[[Hashable, Args], Any]:
        compiled.plans.update(self.plans)
        return compiled.call

    def subject_of(self, key: str | Operator) -> tuple[str, str | None, str | None]:
        """The definition's name, the adapter if any, and why no such call gets a kernel."""
        name = name_among(self.definitions, key) if isinstance(key, tuple) else str(key)
        caller = key[1] if isinstance(key, tuple) else None
        if name not in self.definitions:
            return name, caller, "no such definition"
        if self._configs.get(name) is None:
            return name, caller, "not configured"
        return name, caller, None if name in self._won else "no winner"

    def route_for(self, key: str | Operator) -> Route:
        name, caller, reason = self.subject_of(key)
        if reason:
            return lambda args: self.refuse(name, reason)
        definition, memories = self.definitions[name], list[Memory]()
        tested = [row.workload for row in self._stock.rows if row.definition == name]
        scalars = {value for own in tested for value in scalars_of(definition, own).values()}
        route: Route = functools.partial(self._decide, name, caller, memories)
        for with_destinations in (True, False)[not definition.outputs :]:
            memories.append(Memory(definition, with_destinations, scalars, route))
            route = memories[-1].route
        self._memories += memories
        return route

    def refuse(self, name: str, reason: str) -> Any:
        self._miss(name, reason).calls += 1
        return MISS

    def refuses_unknown_keyword(self, name: str) -> bool:
        self.refuse(name, "a keyword that the definition lacks")
        return True

    def _miss(self, name: str, reason: str) -> Way:
        key = (name, reason)
        return self._ways.get(key) or self._ways.setdefault(key, Way(name, reason))

    def _decide(self, name: str, caller: str | None, memories: list[Memory], args: Args) -> Any:
        if (usual := guarding.usual(args)) is not args:
            return memories[-1].route(usual)
        if not all(map(guarding.is_plain, args)):
            return self.refuse(name, "not a plain tensor or scalar")
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        if reason := guarding.passing_refusal(tensors):
            return self.refuse(name, reason)
        capturing = bool(tensors) and tensors[0].is_cuda and guarding.is_capturing()
        if reason := guarding.lasting_refusal(tensors):
            ways = [self._miss(name, reason)]
        else:
            shown, device = guarding.shown_by(args), tensors[0].device
            modes = MODES if device.type == "cuda" else MODES[:1]
            ways = [self.way(name, caller, shown, device, mode, capturing) for mode in modes]
        if not capturing:  # what is not built yet may be by the next call
            for memory in memories:
                memory.remember(args, ways[0], ways[-1])
        way = ways[-1] if capturing else ways[0]
        way.calls += 1
        return way.run(*args)

    def way(
        self,
        name: str,
        caller: str | None,
        shown: Sequence[Shown],
        device: torch.device,
        mode: Mode,
        capturing: bool = False,
    ) -> Way:
        """What becomes of plain, dense arguments like these. A capture builds nothing."""
        call = read_call(self.definitions[name], shown)
        if isinstance(call, str):
            return self._miss(name, call)
        if not capturing:
            self._stock.prepare(device)
        row, is_tested = self._row(name, caller, call, device, mode)
        if isinstance(row, str) or not (pick := row.pick(mode)):
            return self._miss(name, row if isinstance(row, str) else "no winner")
        if pick.constants and not is_tested:
            return self._miss(name, "untested size")
        key = (pick.solution, pick.constants, tuple(shown), device)
        with self._stock.guard:
            # Only an eager call of an untested size shows that it has nothing left to compile.
            is_cold = mode == "graph" and not is_tested and key not in self._ways
            if is_cold or (capturing and not self._stock.is_ready(row, pick, device)):
                return self._miss(name, "not warmed up for capture")
            kernel = self._stock.kernel(row, pick, device)
            if kernel is None or (mode == "graph" and not kernel.is_capturable):
                return self._miss(name, "can't be captured" if kernel else "does not build")
            if key not in self._ways:
                self._make_room()
                self._ways[key] = self._hit(name, pick.solution, kernel, call, device, is_tested)
            return self._ways[key]

    def _hit(
        self,
        name: str,
        solution: str,
        kernel: Kernel,
        call: Call,
        device: torch.device,
        is_tested: bool,
    ) -> Way:
        definition = self.definitions[name]
        way = Way(name, solution, is_hit=True, is_certain=is_tested and not kernel.copies)
        kernel = kernel if is_tested else checking_results(definition, kernel, call.axes)
        way.run = bind(definition, kernel, call, device, functools.partial(self._undo, way))
        if not (is_tested or any(spec.in_place for spec in definition.inputs.values())):
            way.run = functools.partial(self._trying, way, way.run)
        return way

    def _row(
        self, name: str, caller: str | None, call: Call, device: torch.device, mode: Mode
    ) -> tuple[Row | str, bool]:
        """The row to go by, or why there is none; and whether it is for this very call."""
        rows = self._stock.rows_for(name, caller, hardware_of(device))
        if rows is None:
            return "no results on this hardware", False
        if row := rows.tested(call):
            return row, True
        config = self._configs.get(name)
        policy = config and config.on_miss_policy
        row = rows.nearest(call) if policy == "use_nearest" else None
        row = rows.best(mode) if policy == "use_def_best" else row
        return row or "untested size", False

    def _undo(self, way: Way, reason: str) -> Any:
        way.calls -= 1
        return self.refuse(way.definition, reason)

    def _trying(self, way: Way, run: Run, *args: Any) -> Any:
        """At a size that it was not checked on, a solution may rightly refuse."""
        try:
            return run(*args)
        except Exception as error:  # noqa: BLE001 - the solution's own
            message = f'solution "{way.outcome}" falls back at an untested size: {describe(error)}'
            self.warn_once((way.outcome,), message)
            way.run = lambda *args: self._undo(way, "raised an error")
            return way.run()

    def _make_room(self) -> None:
        """Untested sizes have no end, so all is forgotten now and then, except the counts."""
        if len(self._ways) >= _MOST_WAYS:
            for memory in self._memories:
                memory.forget()
            ways, self._ways = self._ways, {}
            for way in ways.values():
                self._retired[way.definition, way.is_hit, way.outcome] += way.calls

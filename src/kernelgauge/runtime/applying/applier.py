"""Routes eager calls: through the fast paths, and from there to the dispatch table."""

import functools
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import torch

from kernelgauge.formats import Definition
from kernelgauge.runtime.adapters.operators import Operator
from kernelgauge.runtime.applying import captured_calls, torch_compile
from kernelgauge.runtime.applying.dispatch_table import DispatchEntry, DispatchTable
from kernelgauge.runtime.applying.fast_path import (
    FastPath,
    cacheable_miss_reason,
    fast_path_for,
    transient_miss_reason,
    with_flattening,
)
from kernelgauge.runtime.applying.mapped_weights import align_if_mapped
from kernelgauge.runtime.applying.rivals import Rivals, why_not_compiled, why_not_training
from kernelgauge.runtime.applying.symbolic_sizes import SymbolicPlanner
from kernelgauge.runtime.applying.winners import Winners
from kernelgauge.runtime.arguments import arg_specs_of, is_plain, normalized
from kernelgauge.runtime.choosing.rows import modes_on
from kernelgauge.runtime.routers import Router
from kernelgauge.runtime.sizes_and_scalars import scalars_of
from kernelgauge.runtime.switch import MISS, UNCACHED, Args, Route
from kernelgauge.torch_internals import has_tangents, is_capturing


class Applier(Router):
    rank = 1  # applying suppresses tracing

    def __init__(self, root: Path, winners: Winners) -> None:
        super().__init__(winners.definitions)
        self.winners = winners
        self.table = DispatchTable(winners, on_clear=self._clear_fast_paths)
        self._rivals = Rivals(root)
        self._planner = torch_compile.Planner(self.table, self._rivals, self.warn_once)
        self._symbolic = SymbolicPlanner(self.table, self._why_not_compiled, self.warn_once)
        self._for_training: dict[Hashable, str | None] = {}
        routes = captured_calls.routes_of(root, self.table, self.warn_once)
        self.targets, self.offer = [*routes], captured_calls.offering(routes)
        self._fast_paths: list[FastPath] = []
        self._adapter_paths: dict[Hashable, FastPath] = {}
        self._resolved: dict[Hashable, tuple[str, str | None, str | None]] = {}

    def prepare(self, device: str | torch.device) -> None:
        """Build and warm up the winners for another GPU than the current one."""
        self.winners.prepare(torch.empty(0, device=device).device)

    def stats(self) -> dict[str, dict[str, Any]]:
        """For each definition: `hits` and `misses`, and the same by `solutions` and `reasons`."""
        return self.table.stats()

    def wants_adapters(self, family: str) -> bool:
        return any(name.startswith(family) for name in self.winners.won)

    def in_compiled_code(self) -> Callable[[Hashable, Args], Any]:
        self._planner.activate()
        self._symbolic.activate()
        return torch_compile.call

    def _why_not_compiled(
        self, definition: Definition, solution: str, axes: Mapping[str, int], device: torch.device
    ) -> str | None:
        passes = self._rivals.passes(definition, solution, axes, device)
        return why_not_compiled(definition, passes, device, ())

    def misses_on_unknown_keyword(self, name: str) -> bool:
        self.table.count_miss(name, "a keyword that the definition lacks")
        return True

    def route_for(self, key: str | Operator) -> Route:
        """A fast path for each calling style. A call that one rejects goes on to the next."""
        if isinstance(key, tuple) and not self.wants_adapters(key[0]):
            return lambda args: MISS  # its adapter is being removed, so it would count one call
        name, caller, reason = self._resolved[key] = self.table.resolve(key)
        if reason:
            return lambda args: self.table.count_miss(name, reason)
        definition, fast_paths = self.definitions[name], list[FastPath]()
        tested = [row.workload for row in self.winners.rows if row.definition == name]
        scalars = {value for each in tested for value in scalars_of(definition, each).values()}
        route: Route = functools.partial(self._slow_path, name, caller, fast_paths)
        for with_destinations in (True, False) if definition.outputs else (False,):
            fast_paths.append(fast_path_for(definition, with_destinations, scalars, route))
            route = fast_paths[-1].route
        self._fast_paths += fast_paths
        return route

    def cache_call(self, cache_key: Hashable, operator: Operator, args: Args, flat: Args) -> None:
        is_transient = transient_miss_reason(args) or (args[0].is_cuda and is_capturing())
        if is_transient or operator not in self._resolved:
            return
        if cache_key not in self._adapter_paths:
            path = FastPath([True, True], sized=[0, 1], scalars=set(), otherwise=lambda _: UNCACHED)
            self._adapter_paths[cache_key] = path
            self._fast_paths.append(path)
            self.adapter_cache[cache_key] = path.route
        name, caller, reason = self._resolved[operator]
        entries = [self.table.miss(name, reason)] if reason else self._entries(name, caller, flat)
        eager = graph = with_flattening(entries[0], self.definitions, args, flat)
        if entries[-1] is not entries[0]:
            graph = with_flattening(entries[-1], self.definitions, args, flat)
        self._adapter_paths[cache_key].add(args, eager, graph)

    def _slow_path(
        self, name: str, caller: str | None, fast_paths: list[FastPath], args: Args
    ) -> Any:
        if (plain := normalized(args)) is not args:
            return fast_paths[-1].route(plain)
        if not all(map(is_plain, args)):
            return self.table.count_miss(name, "not a plain tensor or scalar")
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        with torch.set_grad_enabled(trains and (caller is not None or has_tangents())):
            if (reason := transient_miss_reason(tensors)) == "not aligned":
                for tensor in tensors:
                    align_if_mapped(tensor)
                reason = transient_miss_reason(tensors)
        if reason:
            return self.table.count_miss(name, reason)
        capturing = bool(tensors) and tensors[0].is_cuda and is_capturing()
        entries = self._entries(name, caller, args, capturing)
        eager, graph = entries[0], entries[-1]
        if not capturing:  # else a miss for a kernel that is not built yet would be kept for good
            for fast_path in fast_paths:
                fast_path.add(args, eager, graph)
        entry = graph if capturing else eager
        if trains and (reason := self._why_not_training(entry, args)):
            return self.table.count_miss(name, reason)
        entry.calls += 1
        return entry.run(*args)

    def _entries(
        self, name: str, caller: str | None, args: Args, capturing: bool = False
    ) -> list[DispatchEntry]:
        """The first is for eager code, and the last for a CUDA graph."""
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        if reason := cacheable_miss_reason(tensors):
            return [self.table.miss(name, reason)]
        arg_specs, device = arg_specs_of(args), tensors[0].device
        return [
            self.table.entry_for(name, caller, arg_specs, device, mode, capturing)
            for mode in modes_on(device.type == "cuda")
        ]

    def _why_not_training(self, entry: DispatchEntry, args: Args) -> str | None:
        """A kernel that passed with its backward is differentiable, so it is simply called."""
        definition = self.definitions[entry.definition]
        if not entry.is_hit or len(args) > len(definition.inputs):
            return "needs gradients"
        pairs = zip(definition.inputs, args, strict=True)
        gradients = tuple(name for name, value in pairs if getattr(value, "requires_grad", False))
        device = next(value.device for value in args if isinstance(value, torch.Tensor))
        sizes = tuple(getattr(value, "shape", None) for value in args)
        if (key := (entry.outcome, gradients, device, sizes)) not in self._for_training:
            axes = definition.get_axes_values(sizes)
            passes = self._rivals.passes(definition, entry.outcome, axes, device)
            self._for_training[key] = why_not_training(passes, gradients)
        return self._for_training[key]

    def _clear_fast_paths(self) -> None:
        self._for_training.clear()
        for fast_path in self._fast_paths:
            fast_path.clear()

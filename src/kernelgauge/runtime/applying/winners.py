"""The winners of one dataset: their rows, and each one built and warmed up for a device."""

import functools
import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch

from kernelgauge.building.builder import build
from kernelgauge.building.tracebacks import describe
from kernelgauge.dataset.loading import open_dataset
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.evaluating.constraints import broken_constraint
from kernelgauge.formats import Definition
from kernelgauge.formats.workload import SizeRange
from kernelgauge.runtime.adapters.operators import library_solution
from kernelgauge.runtime.applying.warm_up import Kernel, UncheckedImport, warm_up
from kernelgauge.runtime.arguments import Call
from kernelgauge.runtime.choosing.decisions import decide, hardware_in
from kernelgauge.runtime.choosing.rows import LOCK_NAME, Mode, Pick, Row, current_rows
from kernelgauge.runtime.config import ApplyConfig, ApplyConfigRegistry, MissPolicy
from kernelgauge.runtime.sizes_and_scalars import Scalar, call_key, scalars_of, var_axes_of
from kernelgauge.timing.driver import hardware_name
from kernelgauge.warn_once import WarnOnce

_log = logging.getLogger(__name__)
_CPU = torch.device("cpu")
_AUTOTUNING_WARNING = (
    'solution "{}" autotunes, and its results are too old to say which configuration was checked, '
    'so it may run one that was not; "kernelgauge run" records that'
)


class RowIndex:
    """One definition's rows for one hardware and caller."""

    def __init__(self, definition: Definition) -> None:
        self._definition, self._rows = definition, list[Row]()
        self._by_size: dict[frozenset[tuple[str, int]], list[Row]] = {}
        self.ranges: dict[str, SizeRange] = {}
        """Those that any pick has passed, by name."""

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self.ranges |= {checked.name: checked for pick in row.picks() for checked in pick.ranges}
        sizes = frozenset(var_axes_of(self._definition, row.workload).items())
        self._by_size.setdefault(sizes, []).append(row)

    def tested(self, call: Call) -> Row | None:
        same_size = self._by_size.get(frozenset(call.axes.items()), ())
        return next((row for row in same_size if self._has_scalars(row, call)), None)

    def in_range(self, call: Call, mode: Mode) -> Row | None:
        """The nearest row of a checked range that has this size. Its pick passed all of that."""
        ranges = [checked for checked in self.ranges.values() if checked.holds(call.axes)]
        if not ranges or broken_constraint(self._definition, call.axes, call.scalars):
            return None
        rows = [
            row
            for row in self._rows
            if any(checked.holds(row.workload.axes) for checked in ranges)
            and ((pick := row.pick(mode)) is None or pick.covers(call.axes))
            and self._has_scalars(row, call)
        ]
        return _nearest(rows, call) if any(row.pick(mode) for row in rows) else None

    def ranged(self, scalars: dict[str, Scalar], mode: Mode) -> Iterator[tuple[Row, Pick]]:
        """The rows with these scalars whose pick has passed a range."""
        for row in self._rows:
            pick = row.pick(mode)
            if pick and pick.ranges and self._has_scalars(row, Call({}, scalars, False)):
                yield row, pick

    def substitute(self, call: Call, mode: Mode, policy: MissPolicy) -> Row | None:
        """The miss policy's row for an untested size. The scalars must still be tested ones."""
        if policy == "fallback_only":
            return None
        rows = [row for row in self._rows if self._has_scalars(row, call)]
        return _nearest(rows, call) if policy == "use_nearest" else _most_winning(rows, mode)

    def _has_scalars(self, row: Row, call: Call) -> bool:
        return scalars_of(self._definition, row.workload).items() <= call.scalars.items()


def _nearest(rows: list[Row], call: Call) -> Row | None:
    """By the ratios of the sizes. Where the nearest has no winner, the call has none."""

    def distance(row: Row) -> float:
        sizes = row.workload.axes
        return sum(abs(math.log((n + 1) / (sizes[axis] + 1))) for axis, n in call.axes.items())

    return min(rows, key=distance, default=None)


def _most_winning(rows: list[Row], mode: Mode) -> Row | None:
    """A row of the solution that wins the most."""
    won = [(pick.solution, row) for row in rows if (pick := row.pick(mode))]
    wins = Counter(solution for solution, _ in won)
    return dict(won)[wins.most_common(1)[0][0]] if won else None


@functools.cache
def hardware_of(device: torch.device) -> str:
    """As results name it."""
    return hardware_name(device.index) if device.type in ("cpu", "cuda") else device.type


class Winners:
    def __init__(self, root: Path, configs: ApplyConfigRegistry, lock: Path | None) -> None:
        """Without `lock` it goes by the dataset's lock, and without that by the results."""
        if lock is None and (root / LOCK_NAME).exists():
            lock = root / LOCK_NAME
        dataset, self.rows = _pinned(root, configs, lock) if lock else _chosen(root, configs)
        self.configs, self.definitions = configs, dataset.definitions
        self.won = {row.definition for row in self.rows if row.picks()}
        self.building = threading.RLock()
        self.with_other_imports: set[str] = set()
        """The solutions that import other code here than they were checked with."""
        self._root, self._warn_once = dataset.root, WarnOnce()
        self._solutions = {s.name: s for group in dataset.solutions.values() for s in group}
        self._indexes: dict[tuple[str, str, str | None], RowIndex] = {}
        for row in self.rows:
            group = (row.definition, row.hardware, row.caller)
            self._indexes.setdefault(group, RowIndex(self.definitions[row.definition])).add(row)
        self._prepared: set[torch.device] = set()
        self._kernels: dict[Hashable, Kernel | None] = {}
        self._broken: set[tuple[str, torch.device]] = set()

    def index_for(self, name: str, caller: str | None, device: torch.device) -> RowIndex | None:
        hardware = hardware_of(device)
        common = self._indexes.get((name, hardware, None))
        return self._indexes.get((name, hardware, caller), common)

    def library_call(self, name: str, caller: str | None) -> Callable[..., Any] | None:
        """The call that an adapter patches, as tracing has stored it."""
        solution = self._solutions.get(library_solution(name, caller)) if caller else None
        return build(self.definitions[name], solution).call_value_returning if solution else None

    def prepare_current(self) -> None:
        """For the CPU and the current GPU. CUDA is started only if something wins on a GPU."""
        self.prepare(_CPU)
        winning = {row.hardware for row in self.rows if row.picks()}
        if winning - {hardware_of(_CPU)} and torch.cuda.is_available():
            self.prepare(torch.empty(0, device="cuda").device)

    def prepare(self, device: torch.device) -> None:
        """Build and warm up the winners for this device, the first time that it is named."""
        with self.building:
            if device not in self._prepared:
                self._prepared.add(device)
                for row, pick in self._to_precompile(hardware_of(device)):
                    self.kernel(row, pick, device)

    def _to_precompile(self, hardware: str) -> Iterator[tuple[Row, Pick]]:
        """The picks of each definition's most winning solutions, as far as `aot_ratio` goes."""
        by_definition: dict[str, list[tuple[Row, Pick]]] = {}
        for row in self.rows:
            for pick in row.picks() if row.hardware == hardware else ():
                by_definition.setdefault(row.definition, []).append((row, pick))
        for name, picks in by_definition.items():
            wins = Counter(pick.solution for _, pick in picks)
            share = (self.configs.get(name) or ApplyConfig()).aot_ratio
            chosen = dict(wins.most_common(math.ceil(share * len(wins))))
            yield from ((row, pick) for row, pick in picks if pick.solution in chosen)

    def is_ready(self, row: Row, pick: Pick, device: torch.device) -> bool:
        return self._key(row, pick, device) in self._kernels

    def kernel(self, row: Row, pick: Pick, device: torch.device) -> Kernel | None:
        """None, with one warning for the solution, if it does not build or run."""
        key = self._key(row, pick, device)
        with self.building:
            if key not in self._kernels and (pick.solution, device) not in self._broken:
                self._kernels[key] = None  # or one that calls `apply` would recurse for ever
                self._kernels[key] = self._warm_up(row, pick, device)
            return self._kernels.get(key)

    def _warm_up(self, row: Row, pick: Pick, device: torch.device) -> Kernel | None:
        name, definition = pick.solution, self.definitions[row.definition]
        solution = self._solutions[name]
        try:
            kernel = warm_up(definition, solution, pick, row.workload, self._root, device)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - raised by the solution
            if not isinstance(error, InputError | torch.OutOfMemoryError):
                self._broken.add((name, device))
            why = f"does not build or run on {device}, so its calls fall back: {describe(error)}"
            if isinstance(error, UncheckedImport):
                self.with_other_imports.add(name)
                why = f"falls back: it {error}"
            self._warn_once(name, f'solution "{name}" {why}')
            return None
        if kernel.checked and kernel.checked.has_tuned:
            self._warn_once(("tuned", name), _AUTOTUNING_WARNING.format(name))
        return kernel

    def _key(self, row: Row, pick: Pick, device: torch.device) -> Hashable:
        call = call_key(self.definitions[row.definition], row.workload)
        return pick.solution, pick.constants, call, device


def _pinned(root: Path, configs: ApplyConfigRegistry, lock: Path) -> tuple[TraceSet, list[Row]]:
    """The rows of a lock file. No results are read."""
    top, contents = open_dataset(root, results=False)
    dataset = TraceSet(top, contents.definitions, contents.solutions)
    if _sets_any(configs, "max_atol", "max_rtol", "other_hardware"):
        _log.warning("%s pins the choices; give tolerances and other_hardware to lock", lock)
    return dataset, [row for row in current_rows(lock, dataset) if configs.get(row.definition)]


def _chosen(root: Path, configs: ApplyConfigRegistry) -> tuple[TraceSet, list[Row]]:
    """For each hardware that has results. To ask for a GPU's name would start CUDA."""
    dataset = TraceSet.from_path(root)
    hardware = set(hardware_in(dataset))
    if _sets_any(configs, "other_hardware"):
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        hardware |= set(map(hardware_of, [_CPU, *gpus]))
    return dataset, [decision.row for decision in decide(dataset, sorted(hardware), configs)]


def _sets_any(configs: ApplyConfigRegistry, *fields: str) -> bool:
    given = filter(None, [configs.default, *configs.per_definition.values()])
    return any(getattr(config, field) for config in given for field in fields)

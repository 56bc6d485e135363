"""The winners of one dataset: their rows, and each built and warmed up for a device."""

import functools
import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import torch

from kernelgauge.building.python import describe
from kernelgauge.dataset.loading import open_dataset
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.evaluating.devices import environment_of
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.solution import solution_hash
from kernelgauge.formats.workload import check_fit
from kernelgauge.runtime.choosing import decide, hardware_in
from kernelgauge.runtime.config import ApplyConfig, ApplyConfigRegistry
from kernelgauge.runtime.evidence import case_of
from kernelgauge.runtime.matching import Rows
from kernelgauge.runtime.table import MODES, Pick, Row, read_lock
from kernelgauge.runtime.warming import Kernel, warm_up

_log = logging.getLogger(__name__)
CPU = torch.device("cpu")


@functools.cache
def hardware_of(device: torch.device) -> str:
    return environment_of(device).hardware if device.type in ("cpu", "cuda") else device.type


class Stock:
    def __init__(
        self,
        root: Path,
        lock: Path | None,
        configs: ApplyConfigRegistry,
        warn_once: Callable[[Hashable, str], None],
    ) -> None:
        if lock:
            top, contents = open_dataset(root, results=False)
            dataset = TraceSet(top, **vars(contents))
        else:
            dataset = TraceSet.from_path(root)
        self._root, self._configs, self._warn_once = dataset.root, configs, warn_once
        self.definitions = dataset.definitions
        self._solutions = {s.name: s for own in dataset.solutions.values() for s in own}
        self.rows = list(self._pinned(lock)) if lock else _chosen(dataset, configs)
        self._groups: dict[tuple[str, str, str | None], Rows] = {}
        for row in self.rows:
            group = (row.definition, row.hardware, row.caller)
            self._groups.setdefault(group, Rows(self.definitions[row.definition])).add(row)
        self.guard = threading.RLock()
        self._prepared: set[torch.device] = set()
        self._kernels: dict[Hashable, Kernel | None] = {}
        self._broken: set[tuple[str, torch.device]] = set()

    def _pinned(self, lock: Path) -> Iterator[Row]:
        """The lock's rows, less what has been edited or removed since."""
        if _sets_any(self._configs, "max_atol", "max_rtol", "other_hardware"):
            _log.warning("%s pins the choices; give tolerances and other_hardware to lock", lock)
        hashes = {name: definition_hash(own) for name, own in self.definitions.items()}
        source_hash = functools.cache(lambda name: solution_hash(self._solutions[name]))
        remedy = f'has changed since {lock} was written, and falls back; run "kernelgauge lock"'
        for row in read_lock(lock):
            if hashes.get(row.definition) != row.definition_hash:
                self._warn_once(row.definition, f'definition "{row.definition}" {remedy}')
                continue
            try:
                check_fit(self.definitions[row.definition], row.workload)
            except InputError as error:
                raise InputError(f"{lock}: workload.{error}") from None
            for mode in MODES:
                if (pick := row.pick(mode)) and not (
                    pick.solution in self._solutions
                    and source_hash(pick.solution) == pick.solution_hash
                ):
                    self._warn_once((pick.solution,), f'solution "{pick.solution}" {remedy}')
                    setattr(row, mode, None)
            if self._configs.get(row.definition):
                yield row

    def rows_for(self, name: str, caller: str | None, hardware: str) -> Rows | None:
        common = self._groups.get((name, hardware, None))
        return self._groups.get((name, hardware, caller), common)

    def prepare(self, device: torch.device) -> None:
        """Build and warm up the winners for this device, the first time that it is named."""
        with self.guard:
            if device in self._prepared:
                return
            self._prepared.add(device)
            by_definition: dict[str, list[tuple[Row, Pick]]] = {}
            for row in self.rows:
                if row.hardware == hardware_of(device):
                    by_definition.setdefault(row.definition, []).extend(
                        (row, pick) for pick in row.picks()
                    )
            for name, picks in by_definition.items():
                wins = Counter(pick.solution for _, pick in picks)
                share = (self._configs.get(name) or ApplyConfig()).aot_ratio
                ahead = dict(wins.most_common(math.ceil(share * len(wins))))
                for row, pick in picks:
                    if pick.solution in ahead:
                        self.kernel(row, pick, device)

    def is_ready(self, row: Row, pick: Pick, device: torch.device) -> bool:
        return self._key(row, pick, device) in self._kernels

    def kernel(self, row: Row, pick: Pick, device: torch.device) -> Kernel | None:
        """None, with one warning for the solution, if it does not build or run."""
        key, definition = self._key(row, pick, device), self.definitions[row.definition]
        with self.guard:
            if key not in self._kernels and (pick.solution, device) not in self._broken:
                self._kernels[key] = None  # also for a solution that calls `apply` itself
                solution = self._solutions[pick.solution]
                try:
                    self._kernels[key] = warm_up(
                        definition, solution, pick.constants, row.workload, self._root, device
                    )
                except (Exception, SystemExit) as error:  # noqa: BLE001 - the solution's own
                    if not isinstance(error, InputError | torch.OutOfMemoryError):
                        self._broken.add((pick.solution, device))
                    self._warn_once(
                        (pick.solution,),
                        f'solution "{pick.solution}" does not build or run on {device}, so its '
                        f"calls fall back: {describe(error)}",
                    )
            return self._kernels.get(key)

    def _key(self, row: Row, pick: Pick, device: torch.device) -> Hashable:
        case = case_of(self.definitions[row.definition], row.workload)
        return pick.solution, pick.constants, case, device


def _sets_any(configs: ApplyConfigRegistry, *fields: str) -> bool:
    given = filter(None, [configs.default, *configs.per_definition.values()])
    return any(getattr(config, field) for config in given for field in fields)


def _chosen(dataset: TraceSet, configs: ApplyConfigRegistry) -> list[Row]:
    """For each hardware that has results. To ask for a GPU's name would start CUDA."""
    hardware = set(hardware_in(dataset))
    if _sets_any(configs, "other_hardware"):
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        hardware |= set(map(hardware_of, [CPU, *gpus]))
    return [decision.row for decision in decide(dataset, sorted(hardware), configs)]

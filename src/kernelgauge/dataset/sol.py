"""SOL-ExecBench's problem folders: `definition.json`, `workload.jsonl` and `solution*.json`."""

import os
from collections.abc import Collection
from pathlib import Path

from kernelgauge.dataset.layout import files_in
from kernelgauge.dataset.reading import Collector, definition_data, read_solution, traces_in
from kernelgauge.formats import AxisExpr, Definition, DType, SafetensorsInput, Workload
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.reading import record_of
from kernelgauge.formats.text import read_text

DEFINITION = "definition.json"


def collect(root: Path, collector: Collector, taken: Collection[Path]) -> list[Path]:
    """Add the problems at any depth, and return their folders. Other readers have `taken` some."""
    found = (path.parent for path in files_in(root, DEFINITION) if path.name == DEFINITION)
    folders = [folder for folder in found if folder not in taken]
    homes = set(folders)
    for folder in folders:
        with collector.noting("definition"):
            name = _add_definition(folder / DEFINITION, collector)
            _add_workloads(root, folder, name, collector)
            _add_solutions(folder, name, homes, collector)
    return folders


def _add_definition(path: Path, collector: Collector) -> str:
    data, source = definition_data(path, collector), path.with_name("reference.py")
    if isinstance(data, dict):
        data["dialect"] = "sol"
        if not data.get("reference") and source.is_file():
            data["reference"] = read_text(source)
    definition, known = record_of(Definition, data, str(path)), collector.contents.definitions
    _pack_fp4(definition)
    content = definition_hash(definition)
    if definition.name in known and definition_hash(known[definition.name]) != content:
        taken, definition.name = definition.name, f"{definition.name}_{content[:8]}"
        remedy = f'it loads as "{definition.name}" until you rename one'
        collector.note("definition", f'{path}: name: "{taken}" is taken; {remedy}')
    if definition.name not in known:  # a problem is often repeated, once for each language
        collector.add_definition(definition, path)
    return definition.name


def _pack_fp4(definition: Definition) -> None:
    """There a random FP4 input's last axis counts values. Here it counts bytes."""
    for spec in () if definition.custom_inputs_entrypoint else definition.inputs.values():
        if spec.dtype is DType.FLOAT4_E2M1 and spec.shape:
            last = spec.shape[-1]
            spec.shape[-1] = f"packed_{last}"
            definition.axes.setdefault(spec.shape[-1], AxisExpr(expression=f"{last} / 2"))


def _add_solutions(folder: Path, name: str, folders: set[Path], collector: Collector) -> None:
    """Any JSON file with sources, in the problem's folder or below it."""
    for path in files_in(folder, ".json"):
        is_here = next(parent for parent in path.parents if parent in folders) == folder
        with collector.noting("solution"):
            if is_here and ("solution" in path.name or '"sources"' in read_text(path)):
                solution = read_solution(path, collector).model_copy(update={"definition": name})
                collector.add_solution(solution, path)


def _add_workloads(root: Path, folder: Path, name: str, collector: Collector) -> None:
    known = {_key(trace.workload) for trace in collector.contents.workloads.get(name, ())}
    for path in sorted(folder.glob("workload*.json*")):
        for place, trace in traces_in(path, collector, "workload", lambda: name):
            trace.definition = name
            for source in trace.workload.inputs.values():
                if not isinstance(source, SafetensorsInput):
                    continue
                if os.path.exists(folder / source.path):  # noqa: PTH110 - Path.exists can raise
                    source.path = str(folder.relative_to(root) / source.path)
            if _key(trace.workload) not in known:
                with collector.noting("workload"):
                    collector.add_workload(trace, place)


def _key(workload: Workload) -> str:
    return digest(workload.model_dump(mode="json"))

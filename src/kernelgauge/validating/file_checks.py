"""Checks a definition's files, and the references between them. No code of theirs runs.

Workloads are checked against the definition's constraints and against their blobs.
"""

import ast
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from safetensors import SafetensorError, safe_open

from kernelgauge.building.signature import binds, keyword_places, written_signature
from kernelgauge.dataset.blobs import blob_path, missing_blobs
from kernelgauge.dataset.layout import definition_file, solution_file
from kernelgauge.dataset.scores import BASELINE, solutions_by
from kernelgauge.errors import InputError
from kernelgauge.formats import (
    Definition,
    DType,
    SafetensorsInput,
    ScalarInput,
    Solution,
    Trace,
    Workload,
)
from kernelgauge.formats.definition import (
    conventions,
    functions_in,
    is_sized_by_running,
    parameters_of,
    shape_of,
    sizes_of,
)
from kernelgauge.formats.dtypes import is_integer
from kernelgauge.formats.expressions import NoValue, Operand, value_of
from kernelgauge.formats.record import Cast
from kernelgauge.formats.roles import role_of
from kernelgauge.formats.workload import is_of_a_range
from kernelgauge.validating.report import Message, error, info, warning

_STORED_AS = {
    DType.BFLOAT16: "BF16",
    DType.FLOAT8_E4M3FN: "F8_E4M3",
    DType.FLOAT8_E5M2: "F8_E5M2",
    DType.FLOAT4_E2M1: "F4",
    DType.BOOL: "BOOL",
}


def check_layout(
    root: Path, definition: Definition, solutions: Sequence[Solution]
) -> Iterator[Message]:
    """Identity comes from contents here, so a file elsewhere matters only to other tools."""
    if (root / "definitions").is_dir():
        places = [definition_file(definition), *(solution_file(definition, s) for s in solutions)]
        for place in places:
            if not (root / place).is_file():
                yield warning(f'a file is not at {place}; move it, or use "kernelgauge convert"')


def check_definition(definition: Definition) -> Iterator[Message]:
    if not definition.reference:
        yield error("reference: is missing, so nothing can be checked; add one")
        return
    functions = functions_in(definition.reference)
    for key in ("custom_inputs_entrypoint", "custom_check_entrypoint"):
        if (name := getattr(definition, key)) and name not in functions:
            yield error(f'{key}: the reference has no function "{name}"; define it')
    if is_sized_by_running(definition):
        return
    if not _takes(functions["run"], names := parameters_of(definition)):
        yield error(f"reference: run does not take the inputs; write run({', '.join(names)})")
    if not definition.outputs and not any(spec.in_place for spec in definition.inputs.values()):
        yield error("outputs: there is nothing to compare; add an output or an in_place input")


def _takes(function: ast.FunctionDef, inputs: list[str]) -> bool:
    signature = written_signature(function)
    return binds(signature, len(inputs)) or bool(keyword_places(signature, inputs, inputs))


def check_solutions(solutions: Sequence[Solution]) -> Iterator[Message]:
    """A broken solution is no fault of the dataset: `run` gives it a verdict."""
    yield info(f"{len(solutions)} solutions")
    for solution in solutions:
        for source in (source for source in solution.sources if source.path.endswith(".py")):
            try:
                functions_in(source.content)
            except InputError as fault:
                yield warning(f"{solution.name}: {source.path} {fault}")
        symbol = solution.get_entry_symbol()
        if not any(symbol in source.content for source in solution.sources):
            yield warning(f'{solution.name}: spec.entry_point: no source has "{symbol}"; fix it')


def check_results(
    results: Sequence[Trace], solutions: Sequence[Solution], workloads: Sequence[Trace]
) -> Iterator[Message]:
    yield info(f"{len(results)} results")
    names, uuids = {s.name for s in solutions}, {trace.workload.uuid for trace in workloads}
    for name, count in Counter(t.solution for t in results if t.solution not in names).items():
        yield error(f'{count} results are of "{name}", which is no solution here; add or drop it')
    if count := sum(trace.evaluation is None for trace in results):
        yield error(f"{count} results name a solution and have no evaluation; drop them")
    uuids |= {f"{uuid},{cast}" for uuid in uuids for cast in get_args(Cast)}
    unlisted = (trace.workload for trace in results if trace.workload.uuid not in uuids)
    if count := sum(not is_of_a_range(workload) for workload in unlisted):
        yield warning(f"{count} results are of workloads that are not here; add or drop those")


def check_baseline(definition: Definition, solutions: Sequence[Solution]) -> Iterator[Message]:
    """The other dialects have no baselines: their scores are over the reference."""
    names = [solution.name for solution in solutions_by(solutions, BASELINE)]
    if len(names) > 1:
        yield warning(f"{', '.join(names)} are all baselines; keep that author for one")
    elif names:
        yield info(names[0])
    elif solutions and conventions(definition).has_baselines:
        yield warning(f'none, so there are no scores; give a solution the author "{BASELINE}"')


def check_workloads(
    root: Path, definition: Definition, workloads: Sequence[Workload], may_generate: bool
) -> Iterator[Message]:
    yield info(f"{len(workloads)} workloads") if workloads else warning("none; add some")
    for uuid, count in Counter(workload.uuid for workload in workloads).items():
        if count > 1:
            yield warning(f"{uuid}: is the uuid of {count} workloads; give each its own")
    for workload in workloads:
        for found in _check_workload(root, definition, workload, may_generate):
            yield Message(level=found.level, message=f"{workload.uuid}: {found.message}")


def _check_workload(
    root: Path, definition: Definition, workload: Workload, may_generate: bool
) -> Iterator[Message]:
    sizes, missing = sizes_of(definition, workload.axes), missing_blobs(root, workload)
    for axis in sorted(workload.axes.keys() - definition.axes.keys()):
        yield warning(f"axes.{axis}: is not an axis of the definition; drop or rename it")
    if missing:
        yield (warning if may_generate else error)(str(next(iter(missing.values()))))
    names: dict[str, Any] = dict(sizes)
    for name, spec in definition.inputs.items():
        source, shape = workload.inputs.get(name), tuple(shape_of(definition, spec, sizes) or ())
        names[name] = source.value if isinstance(source, ScalarInput) else Operand(shape)
        if source is None and spec.shape is None and not definition.custom_inputs_entrypoint:
            yield warning(
                f"inputs.{name}: is a scalar without a value, so one is generated; give it"
            )
        if isinstance(source, SafetensorsInput) and name not in missing:
            try:
                names[name] = _operand(blob_path(root, name, source), source, spec.dtype, shape)
                _check_indices(definition, name, names[name], sizes)
            except InputError as fault:
                yield error(f"inputs.{name}: {fault}")
    yield from _check_constraints(definition, names)


def _check_constraints(definition: Definition, names: dict[str, Any]) -> Iterator[Message]:
    for constraint in definition.constraints:
        try:
            answer = value_of(constraint, names)
            if not (answer.all() if hasattr(answer, "all") else answer):
                yield error(f'breaks the constraint "{constraint}"; fix its axes or its blob')
        except NoValue:
            continue
        except InputError as fault:
            yield warning(f"a constraint can't be checked: {fault}")


def _operand(path: Path, source: SafetensorsInput, dtype: DType, shape: tuple[int, ...]) -> Operand:
    key = source.tensor_key
    try:
        with safe_open(path, framework="numpy") as file:
            if key not in (keys := list(file.keys())):
                raise InputError(f'{path} has no "{key}"; name one of {", ".join(keys)}')
            stored = file.get_slice(key)
            found = (stored.get_dtype(), stored.get_shape())
    except (SafetensorError, OSError) as fault:
        raise InputError(f"{path} is not a safetensors file ({fault}); write it again") from None
    bits = "".join(filter(str.isdigit, dtype.value))
    code, sizes = _STORED_AS.get(dtype, dtype.value[0].upper() + bits), list(shape)
    if dtype is DType.FLOAT4_E2M1 and sizes:
        sizes[-1] *= 2  # the file counts values
    if found not in ((code, sizes), (code, sizes or [1])):
        raise InputError(
            f'"{key}" in {path} is {found[0]} {found[1]}, and the workload needs {code} {sizes}; '
            "fix the axes or record it again"
        )

    @functools.cache
    def read() -> Any:
        with safe_open(path, framework="numpy") as file:
            return file.get_tensor(key).reshape(shape)

    return Operand(shape, read if dtype is DType.BOOL or dtype not in _STORED_AS else None)


def _check_indices(
    definition: Definition, name: str, operand: Operand, sizes: dict[str, int]
) -> None:
    """Raise InputError for offsets or pages that would send a kernel out of bounds."""
    role, dtype = role_of(name), definition.inputs[name].dtype
    if role not in ("offsets", "pages") or not (is_integer(dtype) and operand.read):
        return
    values = operand.read().flatten()
    if role == "offsets" and (values[1:] < values[:-1]).any():
        raise InputError("its offsets go down; record it again")
    if len(operand.shape) == 1 and (values < 0).any():  # a table's rows may be padded with them
        raise InputError(f"holds the negative index {values.min()}; record it again")
    if role == "offsets" and (values > _count_of_indices(definition, name, sizes)).any():
        raise InputError(f"ends at {values[-1]}, after the last index; record it again")
    if role == "pages" and (values >= sizes.get("num_pages", math.inf)).any():
        raise InputError(
            f"names page {values.max()}, and num_pages is {sizes['num_pages']}; raise that"
        )


def _count_of_indices(definition: Definition, offsets: str, sizes: dict[str, int]) -> float:
    """The length of the list that these offsets point into, as kv_indptr does into kv_indices."""
    name = offsets.replace("indptr", "indices")
    listed = definition.inputs.get(name) if name != offsets else None
    return sizes[listed.shape[0]] if listed and listed.shape else math.inf

"""Checks workloads against their definition's constraints and their blobs, running no code."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from kernelgauge.dataset.blobs import blob_path, missing_blobs
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, DType, SafetensorsInput, ScalarInput, Workload
from kernelgauge.formats.definition import shape_of, sizes_of
from kernelgauge.formats.dtypes import is_integer
from kernelgauge.formats.expressions import NoValue, Operand, value_of
from kernelgauge.formats.roles import role_of
from kernelgauge.validating.report import Message, error, info, warning

_STORED_AS = {
    DType.BFLOAT16: "BF16",
    DType.FLOAT8_E4M3FN: "F8_E4M3",
    DType.FLOAT8_E5M2: "F8_E5M2",
    DType.FLOAT4_E2M1: "F4",
    DType.BOOL: "BOOL",
}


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

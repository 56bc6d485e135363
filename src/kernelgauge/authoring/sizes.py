"""`--size`: other values for a file's constants or for a definition's axes. Nothing is run.

A value is text, as typed on the command line. The keywords of `get_inputs` are set where that
runs, in `evaluating.deriving`.
"""

import ast
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kernelgauge.dataset.blobs import without_blobs
from kernelgauge.errors import InputError
from kernelgauge.evaluating.cases import case_uuid
from kernelgauge.evaluating.constraints import consistent_axes
from kernelgauge.formats import AxisConst, AxisExpr, Definition, SafetensorsInput, Workload
from kernelgauge.formats.definition import functions_in

Sizes = Mapping[str, Sequence[str]]
"""The values to try, by name."""


def parse_sizes(flags: Iterable[str]) -> dict[str, list[str]]:
    """From words such as `rows=64` and `rows=64,128`."""
    sizes: dict[str, list[str]] = {}
    for flag in flags:
        name, _, listed = (part.strip() for part in flag.partition("="))
        values = [value.strip() for value in re.split(r",(?![^(\[]*[)\]])", listed)]
        if not (name and all(values)):
            raise InputError(f'--size: "{flag}" is not NAME=VALUE; write, say, rows=64')
        sizes.setdefault(name, []).extend(values)
    return sizes


def sizes_of(given: Mapping[str, Any] | None) -> Sizes:
    """A list or a range has several values to try. A tuple is one value."""
    if not isinstance(given, Mapping | None):
        raise InputError('sizes: should be a dict; write, say, sizes={"rows": 64}')
    sizes = {}
    for name, value in (given or {}).items():
        values = value if isinstance(value, list | range) else [value]
        if not values:
            raise InputError(f"sizes: {name} has no value; give it one or more")
        sizes[name] = [str(each) for each in values]
    return sizes


def combinations(sizes: Sizes) -> list[dict[str, str]]:
    """With no sizes there is one, which changes nothing."""
    choices = itertools.product(*(dict.fromkeys(values) for values in sizes.values()))
    return [dict(zip(sizes, values, strict=True)) for values in choices]


def constants_in(source: str) -> list[str]:
    """The names that it assigns at its top level and then uses, less those of `get_inputs`."""
    function = functions_in(source).get("get_inputs")
    keywords = (
        {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        if function
        else set()
    )
    tree = ast.parse(source)
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    used = {node.id for node in names if isinstance(node.ctx, ast.Load)} - keywords
    assigned = dict.fromkeys(name for statement in tree.body for name in _assigned(statement))
    return [name for name in assigned if name in used]


def with_constants(source: str, values: Mapping[str, str]) -> str:
    """Each is assigned again on the line that assigns it, so that what is computed from it
    follows, and line numbers stay.
    """
    lines = source.encode().splitlines(keepends=True)
    for statement in reversed(ast.parse(source).body if values else ()):
        names = [name for name in _assigned(statement) if name in values]
        added = "".join(f"; {name} = {_expression(name, values[name])}" for name in names)
        at, end = (statement.end_lineno or 1) - 1, statement.end_col_offset
        lines[at] = lines[at][:end] + added.encode() + lines[at][end:]
    return b"".join(lines).decode()


def _assigned(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return [node.id for node in names if isinstance(node.ctx, ast.Store)]


def _expression(name: str, text: str) -> str:
    if dtype := re.fullmatch(r"(?:torch\.)?((?:b?float|u?int)\d\w*|bool|half|double)", text):
        return f'__import__("torch").{dtype[1]}'
    try:
        return repr(ast.literal_eval(text))
    except (ValueError, SyntaxError):
        if text.isidentifier():
            return repr(text)
        raise InputError(f'size {name}: "{text}" is no value; write a number or a tuple') from None


def with_axes(
    definition: Definition, workloads: Sequence[Workload], values: Mapping[str, str]
) -> tuple[Definition, list[Workload]]:
    """Workloads that become alike count once. Recorded inputs are generated anew."""
    sizes = {name: _axis_size(definition, name, text) for name, text in values.items()}
    fixed = {name: AxisConst(value=sizes[name]) for name in sizes if name in definition.const_axes}
    changed = definition.model_copy(update={"axes": definition.axes | fixed})
    found: dict[str, Workload] = {}
    for workload in workloads:
        try:
            axes = consistent_axes(changed, workload.axes | sizes, sizes)
        except InputError as error:
            raise InputError(f"size {case_uuid(sizes)}: {error}; give sizes that agree") from None
        uuid = case_uuid(axes)
        if fixed or axes != workload.axes:
            recorded = [n for n, s in workload.inputs.items() if isinstance(s, SafetensorsInput)]
            generated = without_blobs(changed, workload, recorded)
            found.setdefault(uuid, generated.model_copy(update={"axes": axes, "uuid": uuid}))
        else:
            found[uuid] = workload
    return changed, [*found.values()]


def _axis_size(definition: Definition, name: str, text: str) -> int:
    free = [axis for axis, kind in definition.axes.items() if not isinstance(kind, AxisExpr)]
    if name not in free:
        raise InputError(
            f'size {name}: "{definition.name}" has no such axis to set; '
            f"name one of {', '.join(free)}"
        )
    if not re.fullmatch("[0-9]{1,18}", text):
        raise InputError(f'size {name}: "{text}" is no size; write a whole number, 0 or more')
    return int(text)

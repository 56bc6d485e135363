"""Turns the cases of a reference file into definitions and workloads.

Cases that differ only in sizes are workloads of one definition, whose variable axes are named
after the keywords of `get_inputs`. Another dtype or mode makes another definition.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgauge.formats import Definition, Trace, Workload
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import ADDED_BELOW
from kernelgauge.formats.workload import case_label

GENERATOR = "kernelgauge_inputs"
ONLY_CASE = "get_inputs"
"""The uuid of a file's one workload, if `get_inputs` gets no keywords."""

# Appended, so that line numbers stay the user's. Tensors are made on the device where the code
# allows that, which is much quicker than making them on the CPU.
_ADAPTER = """
def kernelgauge_inputs(axes, device):
    import inspect, torch

    case = {case}
    try:
        with torch.device(device):
            values = get_inputs(**case)
    except (RuntimeError, TypeError):
        values = get_inputs(**case)
    if isinstance(values, dict):
        return values
    values = values if isinstance(values, (list, tuple)) else [values]
    named = [p.name for p in inspect.signature(run).parameters.values() if "*" not in str(p)[:1]]
    return dict(zip([*named, *(f"input{{i}}" for i in range(len(values)))], values))
"""
_ON_INPUTS_DEVICE = """

def kernelgauge_on_device(function):
    import functools, torch

    @functools.wraps(function)
    def call(*values):
        with torch.device(next(value.device for value in values if torch.is_tensor(value))):
            return function(*values)

    return call


run = kernelgauge_on_device(run)
"""


@dataclass(frozen=True)
class Case:
    """The keywords of one call of `get_inputs`."""

    values: Mapping[str, Any]
    expressions: Mapping[str, str]
    """Each value as code in the reference file."""
    is_placed: bool = False
    """`run` needs the device of its inputs as torch's default."""

    def sizes(self) -> dict[str, int]:
        return {name: v for name, v in self.values.items() if type(v) is int and v >= 0}


def adapted(source: str, expressions: Mapping[str, str], is_placed: bool = False) -> str:
    """A definition's reference, whose generator calls `get_inputs` with these keywords."""
    case = ", ".join(f"{name!r}: {code}" for name, code in expressions.items())
    placing = _ON_INPUTS_DEVICE if is_placed else ""
    return source + ADDED_BELOW + _ADAPTER.format(case=f"{{{case}}}") + placing


def case_uuid(values: Mapping[str, Any]) -> str:
    return ",".join(f"{name}={_shown(value)}" for name, value in values.items()) or ONLY_CASE


def is_case(workload: Workload) -> bool:
    return workload.uuid == ONLY_CASE or bool(case_label(workload))


def takes_axes(definition: Definition, names: Iterable[str]) -> bool:
    """Whether these, and all its variable axes, are keywords that its generator passes on."""
    added = definition.reference.partition(ADDED_BELOW)[2]
    return all(f"axes[{name!r}]" in added for name in (*names, *definition.var_axes))


def definitions_of(
    source: str, found: Sequence[tuple[Case, Definition]]
) -> tuple[list[Definition], list[Trace]]:
    """`found` has each case with a definition of it alone, whose axes are all constant."""
    groups: dict[str, list[tuple[Case, Definition]]] = {}
    for case, definition in found:
        groups.setdefault(_kind_of(case, definition), []).append((case, definition))
    names = distinct_names(found[0][1].name, [_modes(group[0][0]) for group in groups.values()])
    definitions, workloads, uses = [], [], Counter[str]()
    for name, group in zip(names, groups.values(), strict=True):
        definition, variable = _merged(name, source, group)
        definitions.append(definition)
        for place, (case, _) in enumerate(group):
            uses[uuid := case_uuid(case.values)] += 1
            workload = Workload(
                uuid=uuid if uses[uuid] == 1 else f"{uuid},#{uses[uuid]}",
                axes={axis: sizes[place] for axis, sizes in variable.items()},
            )
            workloads.append(Trace(definition=name, workload=workload))
    return definitions, workloads


def distinct_names(stem: str, variants: Sequence[Mapping[str, Any]]) -> list[str]:
    """A name for each variant: the stem, and the values that set it apart from the others."""
    names, uses = [], Counter[str]()
    for values in variants:
        words = [
            _shown(value) if _speaks_for_itself(value) else f"{key}_{_shown(value)}"
            for key, value in values.items()
            if any(key not in other or _shown(other[key]) != _shown(value) for other in variants)
        ]
        name = "_".join([stem, *re.findall(r"[\w.-]+", " ".join(words))])
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}_{uses[name]}")
    return names


def _modes(case: Case) -> dict[str, Any]:
    return {name: value for name, value in case.values.items() if name not in case.sizes()}


def _kind_of(case: Case, definition: Definition) -> str:
    """Equal for cases that one definition can hold."""
    modes = {n: repr(v) if is_literal(v) else id(v) for n, v in sorted(_modes(case).items())}
    keys = {"inputs", "outputs", "arguments", "result"}
    structure = definition.model_dump(mode="json", include=keys)
    return digest([modes, sorted(case.sizes()), case.is_placed, structure])


def _merged(
    name: str, source: str, group: Sequence[tuple[Case, Definition]]
) -> tuple[Definition, dict[str, list[int]]]:
    """The group's definition, and each variable axis with its size in every case."""
    case, first = group[0]
    keywords = {key: [other.sizes()[key] for other, _ in group] for key in case.sizes()}
    variable = {key: sizes for key, sizes in keywords.items() if len(set(sizes)) > 1}
    expressions = {**case.expressions, **{key: f"axes[{key!r}]" for key in variable}}
    axes: dict[str, object] = {key: {"type": "var"} for key in variable}
    renamed, constants = {}, [definition.const_axes for _, definition in group]
    for axis in first.axes:
        sizes = [each[axis] for each in constants]
        # A size that changes as a keyword does, or as an earlier size does, is that axis.
        known = next((key for key, values in variable.items() if values == sizes), None)
        renamed[axis] = known or (f"{axis}_size" if axis in keywords else axis)
        if not known and len(set(sizes)) > 1:
            axes[renamed[axis]], variable[renamed[axis]] = {"type": "var"}, sizes
        elif not known:
            axes[renamed[axis]] = {"value": sizes[0]}
    fields = first.model_dump()
    for spec in (*fields["inputs"].values(), *fields["outputs"].values()):
        for key in (key for key in ("shape", "strides") if spec.get(key)):
            spec[key] = [renamed[axis] for axis in spec[key]]
    reference = adapted(source, expressions, case.is_placed)
    merged = fields | {"name": name, "axes": axes, "reference": reference}
    return Definition.model_validate(merged), variable


def is_literal(value: Any) -> bool:
    """Whether its `repr` is code that gives it again, where `torch` is imported."""
    if type(value) in (tuple, list):
        return all(map(is_literal, value))
    if type(value) is float:
        return value - value == 0  # the others print as inf and nan
    return value is None or type(value) in (bool, int, str) or _is_dtype(value)


def _is_dtype(value: Any) -> bool:
    return type(value).__name__ == "dtype" and str(value).startswith("torch.")


def _speaks_for_itself(value: Any) -> bool:
    return _is_dtype(value) or (isinstance(value, str) and value.isidentifier())


def _shown(value: Any) -> str:
    if is_literal(value) or isinstance(value, int | float):
        return str(value).replace("torch.", "").replace(", ", ",")
    return str(getattr(value, "__name__", type(value).__name__))

"""Definitions as FlashInfer's `fi_trace` writes them, in `definitions/` or in a bare folder.

Such a file describes one of FlashInfer's functions, with every optional argument, and its reference
has a signature of its own. It becomes a plain definition of the call that was traced.

- A file is known by its `fi_api:` tag and a reference without `run`.
- An optional tensor of `unknown` dtype is left out, since the call had none. An index table is
  `int32`, since it went to `plan`. One that the reference needs has the dtype of the output of that
  name, else `float32` with a warning.
- An optional input is left out if it is a string, a dtype or `out`, or the reference ignores it.
- A scalar with a default in the reference, or named like a constant axis, has that `default`.
- An output named like an input, or whose `param` is one, is that input, `in_place`. A solution may
  also return it among the outputs, in the file's order.
- A constant axis without a value, or an undeclared one, is variable. `K_div_16` is `K // 16`.
- The reference is its last function, called with the inputs by name or place, constant axes by
  name, and else None. If it returns only a fused addition's norm, the sum is added.
"""

import ast
import builtins
import contextlib
import re
import symtable
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kernelgauge.dataset.layout import files_in
from kernelgauge.dataset.reading import Collector, definition_data
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition
from kernelgauge.formats.definition import ADDED_BELOW, functions_in
from kernelgauge.formats.reading import record_of
from kernelgauge.formats.roles import role_of
from kernelgauge.formats.text import read_text

_TAG = "fi_api:"
_OTHER_RECORDS = ("solutions", "workloads", "traces", "reports")
_NOT_NUMBERS = ("string", "dtype")
_ADDED_TO = re.compile(r"in-place: (\w+) \+= (\w+)")
_GREEDY = (
    "fi_trace wrote one that takes the likeliest token and draws none, so it can't judge a "
    "sampler; give the definition a reference that draws"
)
_LACKING = "fi_trace left out helpers that it calls ({}); copy them from flashinfer/trace/templates"

_Data = dict[str, Any]
_Specs = dict[str, _Data]


def collect(root: Path, collector: Collector, taken: Collection[Path]) -> list[Path]:
    """Add the definitions at any depth. Takes no folder."""
    others = {*taken, *(root / name for name in _OTHER_RECORDS)}
    for path in files_in(root, ".json"):
        if others.isdisjoint(path.parents) and is_traced(path):
            add_definition(path, collector)
    return []


def is_traced(path: Path) -> bool:
    """By its text, so that one that does not parse still gets its message."""
    with contextlib.suppress(InputError):
        return f'"{_TAG}' in read_text(path)
    return False


def add_definition(path: Path, collector: Collector) -> None:
    """From any definition's file. One that `fi_trace` did not write is read as it is."""
    with collector.noting("definition"):
        data, guessed = definition_data(path, collector), list[str]()
        if (functions := _functions_if_traced(data)) is not None:
            guessed = _rewrite(data, functions)
        collector.add_definition(record_of(Definition, data, str(path)), path)
        if guessed:
            words = f"FlashInfer saw no tensor for {', '.join(guessed)}, so float32 is assumed"
            collector.note(
                "definition", f"{path}: inputs: {words}; write the dtype", is_error=False
            )


def _functions_if_traced(data: Any) -> list[ast.FunctionDef] | None:
    """Its reference's. None too where the file is malformed, which validation then explains."""
    if not isinstance(data, dict) or not isinstance(tags := data.get("tags"), list):
        return None
    groups = [data.get(key) for key in ("axes", "inputs", "outputs")]
    source = data.get("reference") or ""
    if not (
        any(str(tag).startswith(_TAG) for tag in tags)
        and all(
            isinstance(g, dict) and all(isinstance(i, dict) for i in g.values()) for g in groups
        )
        and isinstance(source, str)
    ):
        return None
    try:
        symtable.symtable(source, "reference", "exec")
        functions = functions_in(source)
    except (InputError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return None if "run" in functions else [*functions.values()]


def _rewrite(data: _Data, functions: list[ast.FunctionDef]) -> list[str]:
    """Returns the inputs whose dtype had to be assumed."""
    main = functions[-1] if functions else None  # its helpers come before it
    inputs = data["inputs"] = {
        name: spec
        for name, spec in data["inputs"].items()
        if not spec.get("optional") or _is_passed(name, spec, main)
    }
    _settle_axes(data["axes"], [*inputs.values(), *data["outputs"].values()])
    guessed = _settle_dtypes(inputs, data["outputs"])
    constants = {name: axis["value"] for name, axis in data["axes"].items() if "value" in axis}
    for name, value in ((_numeric_defaults(main) if main else {}) | constants).items():
        if name in inputs and inputs[name].get("shape") is None:
            inputs[name]["default"] = value
    sums = _omitted_sums(main, [*inputs], data["outputs"]) if main else []
    _move_updates_to_inputs(data, is_fused_addition=bool(sums))
    if main and all(map(str.isidentifier, inputs)):
        data["reference"] += _entry(data, main, constants, sums, len(functions) > 1)
    return guessed


def _is_passed(name: str, spec: _Data, main: ast.FunctionDef | None) -> bool:
    """Whether an optional input is one of the definition's."""
    if spec.get("dtype") in _NOT_NUMBERS or name == "out":  # the latter is an output's buffer
        return False
    # A tensor has no dtype if the call had none. Index tables went to `plan`, before the call.
    if spec.get("dtype") == "unknown":
        return bool(role_of(name)) or (main is not None and _is_needed(name, main))
    # A solution would act on an input that the reference ignores, and be rejected for that.
    return main is None or name in _parameters(main) or name in _texts_in(main)


def _is_needed(name: str, main: ast.FunctionDef) -> bool:
    """Whether the reference reads an attribute of it, and never asks if it is None."""
    tests = [ast.unparse(node) for node in ast.walk(main) if isinstance(node, ast.Compare)]
    read = [ast.unparse(node.value) for node in ast.walk(main) if isinstance(node, ast.Attribute)]
    return name in read and not {f"{name} is None", f"{name} is not None"} & {*tests}


def _settle_axes(axes: _Specs, specs: list[_Data]) -> None:
    """Some constants have no value, since the call did not show it, and some axes no entry."""
    for axis in axes.values():
        if axis.get("type") == "const" and "value" not in axis:
            axis["type"] = "var"
    shapes = [spec["shape"] for spec in specs if isinstance(spec.get("shape"), list)]
    for name in (str(name) for shape in shapes for name in shape):
        whole, _, part = name.partition("_div_")
        if whole in axes and (part in axes or part.isdecimal()):
            axes.setdefault(name, {"type": "expr", "expression": f"{whole} // {part}"})
        elif name.isidentifier():
            axes.setdefault(name, {"type": "var"})


def _settle_dtypes(inputs: _Specs, outputs: _Specs) -> list[str]:
    guessed = []
    for name, spec in inputs.items():
        if spec.get("dtype") == "unknown":
            known = "int32" if role_of(name) else outputs.get(name, {}).get("dtype", "unknown")
            spec["dtype"] = "float32" if known == "unknown" else known
            if known == "unknown":
                guessed.append(name)
    return guessed


def _move_updates_to_inputs(data: _Data, is_fused_addition: bool) -> None:
    """An output that is written into an input makes that `in_place`. A call may return it too."""
    inputs, outputs = data["inputs"], data["outputs"]
    tensors = [name for name, spec in inputs.items() if spec.get("shape") is not None]
    returns = []
    for name, spec in [*outputs.items()]:
        places = [name, spec.get("param")]
        # A fused addition overwrites its first tensor, which FlashInfer's function calls `input`.
        if tensors and (is_fused_addition or spec.get("param") == "input"):
            alike = all(spec.get(key) == inputs[tensors[0]].get(key) for key in ("shape", "dtype"))
            places += tensors[:1] if alike else []
        if place := next((place for place in places if place in tensors), None):
            inputs[place]["in_place"] = True
            del outputs[name]
        returns.append(place or name)
    if returns != [*outputs]:
        data["returns"] = returns


def _entry(
    data: _Data, main: ast.FunctionDef, constants: _Data, sums: list[str], has_helpers: bool
) -> str:
    """The source of a `run` that takes the inputs, unless the reference does that as it is."""
    names = [*data["inputs"]]
    arguments = _arguments(main, names, constants)
    call = f"{main.name}({', '.join(f'{key}={value}' for key, value in arguments.items())})"
    body = [f"return {call}"]
    if sums:
        body = [f"sums = [{', '.join(sums)}]", f"return {call}, *sums"]
    lacking = _undefined_names(data["reference"])
    if lacking:
        words = _LACKING.format(", ".join(lacking))
        body = ["try:", *(f"    {line}" for line in body), "except NameError:"]
        body.append(f"    raise NameError({words!r}) from None")
    is_greedy = data.get("op_type") == "sampling" and _takes_argmax_only(main)
    if is_greedy:
        body = [f"raise NotImplementedError({_GREEDY!r})"]
    fits = [*arguments.values()] == names and [*arguments] == _parameters(main)[: len(names)]
    if fits and not (has_helpers or sums or lacking or is_greedy):
        return ""
    return f"{ADDED_BELOW}def run({', '.join(names)}):\n" + "".join(
        f"    {line}\n" for line in body
    )


def _arguments(main: ast.FunctionDef, inputs: list[str], constants: _Data) -> dict[str, str]:
    """By parameter: an input of its name or in its place, an axis of its name, else None."""
    parameters, defaults = _parameters(main), _defaults(main)
    arguments = {}
    for place, name in enumerate(parameters):
        is_renamed = place < len(inputs) and inputs[place] not in parameters
        if name in inputs:
            arguments[name] = name
        elif name in constants:
            arguments[name] = repr(constants[name])
        elif name not in defaults:
            arguments[name] = inputs[place] if is_renamed else "None"
    by_text = _texts_in(main) if main.args.kwarg else ()
    return arguments | {name: name for name in inputs if name in by_text and name not in parameters}


def _omitted_sums(main: ast.FunctionDef, inputs: list[str], outputs: _Specs) -> list[str]:
    """A fused addition's reference returns the norm alone. The file says what the sum is."""
    returned = [node.value for node in ast.walk(main) if isinstance(node, ast.Return)]
    if any(isinstance(value, ast.Tuple) for value in returned):
        return []
    found = (_ADDED_TO.search(str(spec.get("description"))) for spec in [*outputs.values()][1:])
    pairs = [match.groups() for match in found if match and match[1] in inputs]
    return [f"{name} + {added if added in inputs else inputs[0]}" for name, added in pairs]


def _takes_argmax_only(main: ast.FunctionDef) -> bool:
    called = {node.attr for node in ast.walk(main) if isinstance(node, ast.Attribute)}
    is_sampler = "sampling" in main.name and "speculative" not in main.name
    return is_sampler and not any(re.search("multinomial|rand", name) for name in called)


def _undefined_names(source: str) -> list[str]:
    top = symtable.symtable(source, "reference", "exec")
    used, tables = set(), top.get_children()
    for table in tables:
        used |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
        tables += table.get_children()
    defined = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_local()}
    return sorted(used - defined - vars(builtins).keys())


def _parameters(function: ast.FunctionDef) -> list[str]:
    return [parameter.arg for parameter in (*function.args.args, *function.args.kwonlyargs)]


def _defaults(function: ast.FunctionDef) -> dict[str, ast.expr]:
    parts = function.args
    pairs = [*zip(parts.args[::-1], parts.defaults[::-1], strict=False)]
    named = zip(parts.kwonlyargs, parts.kw_defaults, strict=True)
    return {parameter.arg: value for parameter, value in (*pairs, *named) if value}


def _numeric_defaults(function: ast.FunctionDef) -> dict[str, float]:
    found = {}
    for name, default in _defaults(function).items():
        with contextlib.suppress(ValueError, TypeError):
            if isinstance(value := ast.literal_eval(default), int | float):
                found[name] = value
    return found


def _texts_in(function: ast.FunctionDef) -> set[object]:
    """Among them the keys that it looks up in its `**kwargs`."""
    return {node.value for node in ast.walk(function) if isinstance(node, ast.Constant)}

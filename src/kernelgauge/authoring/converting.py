"""Writes a dataset of any dialect or age as today's FlashInfer-Trace."""

import ast
import logging
import re
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from kernelgauge.building import needs
from kernelgauge.building.kernelbench_models import with_model_as_function
from kernelgauge.building.signature import binds, keyword_places, unused_inputs, written_signature
from kernelgauge.dataset.blobs import blob_path, file_hash, workload_hash, write_blob
from kernelgauge.dataset.layout import results_file, workloads_file
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.dataset.writing import append, new_folder, write_definition, write_solution
from kernelgauge.errors import InputError
from kernelgauge.evaluating.cases import GENERATOR
from kernelgauge.evaluating.sizing import sized
from kernelgauge.formats import (
    AxisConst,
    AxisExpr,
    AxisVar,
    Definition,
    DType,
    RandomInput,
    SafetensorsInput,
    Solution,
    SourceFile,
    Trace,
    Workload,
)
from kernelgauge.formats.definition import (
    conventions,
    definition_hash,
    functions_in,
    parameters_of,
    sizes_of,
)
from kernelgauge.formats.solution import SupportedBindings, solution_hash

_log = logging.getLogger(__name__)
_INEXPRESSIBLE_DTYPES = {DType.FLOAT64, DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64}
_SIZING_LIMIT_S = 300
_POSITIONAL = """

kernelgauge_older = {symbol}


def {symbol}(*inputs):
    result = kernelgauge_older({arguments})
    return tuple(result[name] for name in {outputs!r}) if isinstance(result, dict) else result
"""


def convert(dataset: TraceSet, output: Path) -> list[str]:
    """Write into a new or empty folder, and return the definitions written. Warns of the rest."""
    with new_folder(output) as draft:
        return _convert(dataset, draft)


def _convert(dataset: TraceSet, output: Path) -> list[str]:
    written, with_custom_rules = [], []
    for name, definition in sized(dataset.definitions.values(), _SIZING_LIMIT_S).items():
        why = definition if isinstance(definition, InputError) else _obstacle(definition)
        if why or isinstance(definition, InputError):
            _log.warning('left out "%s": %s', name, why)
            continue
        _Conversion(dataset, definition, output).write()
        written.append(name)
        tolerances = (trace.workload.tolerance for trace in dataset.workloads.get(name, ()))
        extras = definition.dialect, definition.custom_inputs_entrypoint, definition.returns
        if any([*extras, *tolerances]):
            with_custom_rules.append(name)
    if with_custom_rules:
        _log.warning(
            "%d definitions, such as %s, have inputs or tolerances of their own. Kernelgauge keeps "
            "to those; FlashInfer-Bench will use its random inputs and its tolerance",
            *(len(with_custom_rules), with_custom_rules[0]),
        )
    return written


def _obstacle(definition: Definition) -> str | None:
    if conventions(definition).has_tasks:
        return "its workloads differ in more than sizes; use the source dataset as it is"
    dtypes = {spec.dtype for spec in (definition.inputs | definition.outputs).values()}
    if lacking := sorted(dtype.value for dtype in dtypes & _INEXPRESSIBLE_DTYPES):
        return f"FlashInfer-Trace has no {lacking[0]}; use the source dataset as it is"
    if definition.result:
        return "FlashInfer-Trace has no nested results; use the source dataset as it is"
    return None if definition.reference else "it has no reference; add one"


class _Conversion:
    """Of one definition, with its solutions, workloads, blobs and results."""

    def __init__(self, dataset: TraceSet, definition: Definition, output: Path) -> None:
        self._dataset, self._old, self._output = dataset, definition, output
        self._new = _without_expressions(definition)
        self._new.reference = _positional_reference(definition)
        self._hashes = {definition_hash(definition): definition_hash(self._new)}
        """New hashes for old ones, so that results stay current."""
        self._blobs: dict[str, str] = {}

    def write(self) -> None:
        dataset, name = self._dataset, self._old.name
        write_definition(self._output, self._new)
        authors: dict[str | None, str] = {}
        for solution in dataset.solutions.get(name, ()):
            explicit = _explicit_solution(with_model_as_function(solution, self._old), self._old)
            self._hashes[solution_hash(solution)] = solution_hash(explicit)
            authors[solution.name] = solution.author
            write_solution(self._output, self._new, explicit)
        files: dict[Path, list[Trace]] = {}
        for trace in dataset.workloads.get(name, ()):
            files.setdefault(workloads_file(self._new), []).append(self._trace(trace))
        for trace in dataset.traces.get(name, ()):
            author = authors.get(trace.solution, "unknown")
            files.setdefault(results_file(self._new, author), []).append(self._trace(trace))
        for path, traces in files.items():
            append(self._output, path, traces)

    def _trace(self, trace: Trace) -> Trace:
        trace = trace.model_copy(deep=True)
        old, trace.workload = trace.workload, self._workload(trace.workload)
        if record := trace.evaluation and trace.evaluation.kernelgauge:
            for key in ("definition_hash", "solution_hash"):
                setattr(record, key, self._hashes.get(getattr(record, key), getattr(record, key)))
            try:
                if record.workload_hash == workload_hash(self._dataset.root, old):
                    record.workload_hash = workload_hash(self._output, trace.workload)
            except InputError:  # its blob is missing, so it can't be run again either
                pass
        return trace

    def _workload(self, workload: Workload) -> Workload:
        inputs = dict.fromkeys(self._old.inputs, RandomInput()) | workload.inputs
        for name, source in inputs.items():
            if isinstance(source, SafetensorsInput):
                inputs[name] = source.model_copy(update={"path": self._blob(name, source)})
        sizes = sizes_of(self._old, workload.axes)
        axes = workload.axes | {axis: sizes[axis] for axis in self._new.var_axes if axis in sizes}
        return workload.model_copy(update={"axes": axes, "inputs": inputs})

    def _blob(self, name: str, source: SafetensorsInput) -> str:
        """The copy's path. A blob that is missing, or is no safetensors file, is not copied."""
        try:
            path = blob_path(self._dataset.root, name, source)
            with safe_open(path, framework="numpy"):
                content = file_hash(path)
        except (InputError, SafetensorError):
            return source.path
        if content not in self._blobs:
            self._blobs[content] = write_blob(
                self._output, self._new, content[:32], path.read_bytes()
            )
        return self._blobs[content]


def _without_expressions(definition: Definition) -> Definition:
    """An expression of constants is a constant. Any other is an axis that each workload gives."""
    plain, known = definition.model_copy(deep=True), sizes_of(definition, {})
    for name, axis in definition.axes.items():
        if isinstance(axis, AxisExpr) and name in known:
            plain.axes[name] = AxisConst(value=known[name], description=axis.description)
        elif isinstance(axis, AxisExpr):
            plain.axes[name] = AxisVar(description=axis.description)
            plain.constraints.append(f"{name} == {axis.expression}")
    return plain


def _explicit_solution(solution: Solution, definition: Definition) -> Solution:
    """A copy that states its binding and calling style, which FlashInfer-Bench can't infer."""
    solution = solution.model_copy(deep=True)
    spec, entry = solution.spec, solution.get_entry_source()
    if needs.is_compiled(solution):
        spec.binding = needs.binding_of(solution)
    if spec.destination_passing_style is not None or entry is None:
        return solution
    if needs.is_compiled(solution):
        spec.destination_passing_style = _compiled_style(solution)
    else:
        spec.destination_passing_style = _settle_python(
            entry, solution.get_entry_symbol(), definition
        )
    if spec.destination_passing_style is None:
        _log.warning(
            '"%s": its calling style is not plain; set destination_passing_style', solution.name
        )
    return solution


def _positional_reference(definition: Definition) -> str:
    # Our generator names the inputs after the parameters of `run`, which a wrapper would hide.
    if definition.custom_inputs_entrypoint == GENERATOR:
        return definition.reference
    inputs, run = parameters_of(definition), functions_in(definition.reference)["run"]
    by_name = keyword_places(written_signature(run), inputs, inputs)
    return _positional(definition.reference, "run", definition, by_name)


def _compiled_style(solution: Solution) -> bool | None:
    if solution.spec.binding is SupportedBindings.TVM_FFI:
        return True
    text = "\n".join(source.content for source in solution.sources)
    symbol = re.escape(solution.get_entry_symbol())
    bound = re.search(rf'\.def\s*\(\s*"{symbol}"\s*,\s*&?(\w+)', text)
    return bool(re.search(rf"\bvoid\s+{bound[1]}\s*\(", text)) if bound else None


def _settle_python(entry: SourceFile, symbol: str, definition: Definition) -> bool | None:
    """Whether it takes destinations. One that returns values is made positional, in `entry`."""
    if (function := _function(entry.content, symbol)) is None:
        return None
    signature, inputs = written_signature(function), parameters_of(definition)
    by_name = keyword_places(signature, inputs, unused_inputs(definition))
    if not (by_name or binds(signature, len(inputs))):
        return binds(signature, len(inputs) + len(definition.outputs)) or None
    if not _returns_something(function):
        return None if definition.outputs else True
    entry.content = _positional(entry.content, symbol, definition, by_name)
    return False


def _positional(
    source: str, symbol: str, definition: Definition, by_name: Mapping[str, int] | None
) -> str:
    """Source whose function takes keywords or may return a dict, with one that does neither."""
    if conventions(definition).has_models or not (
        by_name or re.search(r"\{[^}]*:|dict|\{\}", source)
    ):
        return source
    keywords = ", ".join(f"{name}=inputs[{place}]" for name, place in (by_name or {}).items())
    outputs = list(definition.outputs)
    return source + _POSITIONAL.format(
        symbol=symbol, arguments=keywords or "*inputs", outputs=outputs
    )


def _function(source: str, symbol: str) -> ast.FunctionDef | None:
    try:
        return functions_in(source).get(symbol)
    except InputError:  # a solution that does not parse stays as it is
        return None


def _returns_something(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))

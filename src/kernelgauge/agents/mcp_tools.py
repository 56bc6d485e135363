"""An agent's tools for one dataset. Each docstring is what the model reads about its tool."""

import ast
import json
import re
import threading
from pathlib import Path
from typing import Annotated, Any, Literal

from kernelgauge.agents import profiling, sanitizing, verdicts
from kernelgauge.agents.function_tools import rendered, shortened
from kernelgauge.agents.observing import Subject, subject_in, workloads_named
from kernelgauge.agents.sanitizing import Tool
from kernelgauge.agents.verdicts import mean_ms, standing_solutions
from kernelgauge.authoring import stubs
from kernelgauge.authoring.lookup import Lookup
from kernelgauge.authoring.packing import entry_point
from kernelgauge.authoring.problems import Problem
from kernelgauge.dataset.imported_code import NO_PROVENANCE, ImportedCode
from kernelgauge.dataset.standings import clears
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.dataset.writing import write_solution
from kernelgauge.errors import InputError, StorageError
from kernelgauge.evaluating.config import BenchmarkConfig, for_one_request
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.plan import Skip
from kernelgauge.evaluating.sizing import size_ahead
from kernelgauge.formats import Definition, Record, Solution, Trace
from kernelgauge.formats.base import digest, one_of
from kernelgauge.formats.definition import conventions, is_sized_by_running, written_reference
from kernelgauge.formats.reading import parse, record_of
from kernelgauge.formats.solution import SupportedBindings, language_of, solution_hash, sources_of
from kernelgauge.supported import for_cpu, stub_languages

Language = Annotated[str, one_of(stub_languages())]

_AUTHOR = "mcp"
_DEFINITIONS_SHOWN, _WORKLOADS_SHOWN, _RIVALS_SHOWN, _RAW_LINES = 60, 12, 3, 400
_REMEMBERED = 256
_CUDA = re.compile(r"__global__|__device__|<<<|\.cuh|cutlass/")
_CONVENTION = (
    "`run` takes, by position: {inputs}. Either it also takes {outputs} and fills them, or (in "
    "Python, or with the torch binding) it returns them in that order. Tensors are contiguous and "
    "on the device. Write every element of the outputs, change no input that is not to be updated, "
    "and work on the current stream. Values change from call to call, and every call is checked."
)
_TASK_CONVENTION = (
    "Write Python with a function custom_kernel(data) that returns what the one below does. "
    "Its kernels may be Triton, or CUDA through load_inline.\n\n"
)
_MODEL_CONVENTION = (
    "Write Python with a class ModelNew that has the constructor, the parameters and the forward "
    "of the reference's Model. Its kernels may be Triton, or CUDA through load_inline.\n\n"
)


class McpTools:
    def __init__(self, folder: Path | None, config: BenchmarkConfig, save: bool) -> None:
        self._config = config.model_copy(update={"definitions": None, "solutions": None})
        self._coordinator = Coordinator(self._config, stay_warm=True)
        self._lookup, self._save = Lookup(folder, self._coordinator), save
        self._lock, self._recent = threading.RLock(), dict[str, Solution]()
        self._added: set[str] = set()
        """The definitions that are not in the dataset's folder."""
        self._rejected: dict[str, list[Record]] = {}
        """By name, so that a kernel that is wrong now and again can't win by a retry."""

    def close(self) -> None:
        self._coordinator.close()
        self._lookup.close()

    def list_definitions(self, containing: str = "") -> str:
        """List the operators to write kernels for. `containing` filters by name or kind."""
        dataset = self._dataset()
        lines = [
            f"{name} ({task.op_type}, {len(dataset.workloads.get(name, ()))} workloads) "
            + " ".join((task.description or "").split())[:100]
            for name, task in dataset.definitions.items()
            if containing.lower() in f"{name} {task.op_type}".lower()
        ]
        if not lines:
            return f"None of the {len(dataset.definitions)} definitions matches."
        return shortened("\n".join(line.strip() for line in lines), _DEFINITIONS_SHOWN)

    def add_problem(self, source: str, name: str = "", files: dict[str, str] | None = None) -> str:
        """Add an operator of your own, until this server stops. The answer names its definitions.

        `source` is a KernelBench problem, a Python file with `run` and `get_inputs`, or JSON with
        `definition` and `workloads`. `files` are others that it imports, by path.
        """
        name = name or f"problem_{digest([source, files])[:8]}"
        if source.lstrip().startswith("{"):
            problem = parse(Problem, source, "source")
        else:
            problem = record_of(
                Problem, {"name": name, "reference": source, "files": files or {}}, "source"
            )
        limit_s = self._config.timeout_seconds
        reference = problem.as_reference()
        found = self._lookup.dataset_of(reference, limit_s) if reference else problem.as_dataset()
        for definition in found.definitions.values():
            size_ahead(definition, self._coordinator.derive, limit_s)
        with self._lock:
            dataset = self._dataset()
            for taken in found.definitions.keys() & dataset.definitions.keys():
                parts = ((d.definitions[taken], d.workloads.get(taken)) for d in (found, dataset))
                if next(parts) != next(parts):
                    raise InputError(
                        f'"{taken}" is another definition already; choose another name'
                    )
            self._added |= found.definitions.keys() - dataset.definitions.keys()
            dataset.definitions |= found.definitions
            dataset.workloads |= found.workloads
        return "\n".join(f"{n} ({len(traces)} workloads)" for n, traces in found.workloads.items())

    def get_definition(self, definition: str) -> str:
        """Read an operator: its axes, inputs, outputs, PyTorch reference and workloads."""
        task = self._definition(definition)
        about = task.model_dump(mode="json", exclude={"reference"}, exclude_defaults=True)
        about["axes"] = {name: axis or "varies" for name, axis in about["axes"].items()}
        workloads = [trace.workload for trace in self._dataset().workloads.get(task.name, ())]
        listed = shortened("\n".join(map(verdicts.label, workloads)), _WORKLOADS_SHOWN)
        facts, reference = json.dumps(about, ensure_ascii=False), written_reference(task).strip()
        return f"{facts}\n\nReference:\n{reference}\n\nWorkloads:\n{listed or 'none'}"

    def get_stub(
        self,
        definition: str,
        language: Language = "triton",
        binding: Literal["tvm-ffi", "torch"] = "tvm-ffi",
    ) -> str:
        """Get the calling convention and a source file to start from.

        `binding` is for cuda and cpp; tvm-ffi builds several times faster.
        """
        task = self._definition(definition)
        if is_sized_by_running(task):
            model = stubs.stub(task, "python", SupportedBindings(binding), _AUTHOR)
            convention = _MODEL_CONVENTION if conventions(task).has_models else _TASK_CONVENTION
            return convention + model.sources[0].content
        stub = stubs.stub(task, language, SupportedBindings(binding), _AUTHOR)
        inputs, outputs = ", ".join(task.inputs), ", ".join(task.outputs) or "no outputs"
        return f"{_CONVENTION.format(inputs=inputs, outputs=outputs)}\n\n{stub.sources[0].content}"

    def evaluate(
        self,
        definition: str,
        source: str,
        files: dict[str, str] | None = None,
        workloads: list[str] | None = None,
        settings: dict[str, Any] | None = None,
    ) -> str:
        """Check and time a kernel. The answer names the solution, for profile and sanitize.

        `source` is a whole Python, Triton, CUDA or C++ file with a function `run`. `files` are any
        others, by path. `workloads` are uuids; only with the default, all, can it be the best.
        `settings` hold for this call, such as {"precision": "tf32"}; with any, it gets no rank.
        """
        task, dataset = self._definition(definition), self._dataset()
        solution = _solution(task.name, source, files or {})
        chosen = workloads_named(dataset, task.name, workloads)
        config = for_one_request(self._config, settings or {})
        with self._lock:
            others = [entry for entry in self._recent.items() if entry[0] != solution.name]
            self._recent = dict([*others, (solution.name, solution)][-_REMEMBERED:])
        alone = TraceSet(
            dataset.root, dataset.definitions, {task.name: [solution]}, {task.name: chosen}
        )
        results: list[Trace | Skip] = []
        self._coordinator.run(alone, results.append, compile_anyway=True, config=config)
        answer = verdicts.verdict(solution.name, results)
        if settings:
            return answer
        traces = [result for result in results if isinstance(result, Trace)]
        if not all(trace.is_successful() for trace in traces):
            rejected = _records([trace for trace in traces if not trace.is_successful()])
            self._rejected.setdefault(solution.name, []).extend(rejected)
            is_kept = dataset.get_solution(solution.name) is not None  # then store the rejection
            return answer + self._keep(task, solution, traces) if is_kept else answer
        if self._was_rejected(solution, traces):
            return f"{answer}\nIt has no rank: the same source was rejected before."
        if len(traces) < len(workloads_named(dataset, task.name, None)):
            return answer
        return f"{answer}{self._keep(task, solution, traces)}\n{self._standing(solution)}"

    def profile(
        self,
        solution: str,
        workload: str | None = None,
        kernel: str | None = None,
        raw: bool = False,
    ) -> str:
        """Find what limits each kernel of a solution that evaluate has named, with Nsight Compute.

        `workload` is a uuid (default: the first), and `kernel` a regular expression for names.
        """
        options = profiling.Options(kernel_name=kernel)
        found = profiling.profile(self._subject(solution, workload), options)
        return shortened(rendered(found, "raw" if raw else "summary"), _RAW_LINES)

    def sanitize(
        self,
        solution: str,
        workload: str | None = None,
        tools: list[Tool] | None = None,
        raw: bool = False,
    ) -> str:
        """Find bad accesses, races, uninitialised reads and bad barriers, with their lines.

        `solution` is a name that evaluate gave. `workload` is a uuid; a small one is much faster.
        """
        found = sanitizing.sanitize(self._subject(solution, workload), tools)
        return shortened(rendered(found, "raw" if raw else "summary"), _RAW_LINES)

    def best_so_far(self, definition: str, with_source: bool = False) -> str:
        """The fastest solution that passes all workloads on this hardware, and the next ones."""
        if not (ranked := self._ranking(self._definition(definition).name)):
            return "No solution has passed all workloads on this hardware yet."
        (best, passed), *rivals = ranked
        lines = [f"Best: {best.name} ({best.spec.language.value})", *verdicts.times(passed)]
        lines += [
            f"Then {rival.name}: {mean_ms(traces) / mean_ms(passed):.2f}x its time"
            for rival, traces in rivals[:_RIVALS_SHOWN]
        ]
        lines += [f"\n{source.path}:\n{source.content}" for source in best.sources if with_source]
        return "\n".join(lines)

    def _was_rejected(self, solution: Solution, passes: list[Trace]) -> bool:
        """With the code that it imports now."""
        code = ImportedCode((solution.name, record.provenance) for record in _records(passes))
        return any(
            not code.change(solution.name, rejected.provenance or NO_PROVENANCE)
            and not any(clears(passed, rejected) for passed in _records(passes))
            for rejected in self._rejected.get(solution.name, ())
        )

    def _dataset(self) -> TraceSet:
        with self._lock:
            dataset = self._lookup.dataset()
        self._coordinator.hide(dataset.root)
        return dataset

    def _definition(self, name: str) -> Definition:
        if name not in (known := self._dataset().definitions):
            raise InputError(f'there is no definition "{name}"; list_definitions names them')
        return known[name]

    def _subject(self, name: str, workload: str | None) -> Subject:
        if self._config.sandbox:
            raise InputError("NVIDIA's tools can't run in this server's sandbox; use evaluate")
        solution = self._recent.get(name) or self._dataset().get_solution(name)
        if solution is None:
            raise InputError(f'there is no solution "{name[:80]}"; use the name that evaluate gave')
        device, limit_s = (self._config.devices or ["cuda"])[0], self._config.timeout_seconds
        generate = self._config.generate_inputs
        return subject_in(self._dataset(), solution, workload, device, limit_s, generate=generate)

    def _keep(self, definition: Definition, solution: Solution, traces: list[Trace]) -> str:
        """Returns a line to add if it could not be written."""
        with self._lock:
            dataset = self._dataset()
            if dataset.get_solution(solution.name) is None:
                dataset.solutions.setdefault(definition.name, []).append(solution)
            dataset.traces.setdefault(definition.name, []).extend(traces)
            if self._save and dataset.root and definition.name not in self._added:
                parts = {definition.name: definition}, {definition.name: [solution]}
                try:
                    write_solution(dataset.root, definition, solution)
                    TraceSet(dataset.root, *parts).add_traces(traces)
                except StorageError as error:
                    return f"\nIt was not saved: {error}"
        return ""

    def _ranking(self, name: str) -> list[tuple[Solution, list[Trace]]]:
        hardware = {hello.environment.hardware for hello in self._coordinator.start()}
        settings = self._config.resolve_eval_config(self._definition(name))
        with self._lock:
            return standing_solutions(self._dataset(), name, hardware, settings)

    def _standing(self, solution: Solution) -> str:
        times = {ranked.name: mean_ms(t) for ranked, t in self._ranking(solution.definition)}
        if solution.name not in times:
            return "It has no rank: it failed before, or its time is below what the memory allows."
        if (best := next(iter(times))) == solution.name:
            return "It is the best so far."
        return f"It takes {times[solution.name] / times[best]:.2f}x the time of the best, {best}."


def _records(traces: list[Trace]) -> list[Record]:
    return [t.evaluation.kernelgauge for t in traces if t.evaluation and t.evaluation.kernelgauge]


def _solution(definition: str, source: str, files: dict[str, str]) -> Solution:
    """Named by its contents."""
    if not source.strip():
        raise InputError("source is empty; send the whole file, as get_stub shows")
    if source.lstrip().startswith("```"):
        raise InputError("source starts with a Markdown fence; send the file's text alone")
    main = f"kernel{_suffix(source)}"
    if main in files:
        raise InputError(f"files: source is stored as {main}; give that file another path")
    texts = {main: source} | files
    language = language_of({main: source} if main.endswith(".py") else texts)
    spec = {
        "language": language,
        "target_hardware": ["any" if for_cpu(language) else "cuda"],
        "entry_point": entry_point({main: source}, language, None),
    }
    about = {"name": definition, "definition": definition, "author": _AUTHOR}
    made = record_of(Solution, {**about, "spec": spec, "sources": sources_of(texts)}, "files")
    return made.model_copy(update={"name": f"{definition}_{solution_hash(made)[:10]}"})


def _suffix(source: str) -> str:
    """Python may hold CUDA in a string, so what parses as Python is Python."""
    try:
        ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        if not re.search(r"^(def|import|from) ", source, re.MULTILINE) and "#include" in source:
            return ".cu" if _CUDA.search(source) else ".cpp"
    return ".py"

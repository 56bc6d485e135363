"""KernelGYM's bodies, which its trainer's client sends and reads, as submissions and tasks."""

import keyword
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from kernelgauge.authoring.problems import Problem
from kernelgauge.dataset.kernelbench import SOLUTION_CLASS, is_problem
from kernelgauge.dataset.standings import IMPLAUSIBLE_REASON
from kernelgauge.errors import InputError
from kernelgauge.formats import EvaluationStatus, Solution, Trace
from kernelgauge.formats.ownership import Part
from kernelgauge.formats.solution import sources_of
from kernelgauge.serving.bodies import Backend, Request, Task, TrainersSubmission

MOST_IN_BATCH = 100
_STATUSES = {"running": "processing"}
_CODES = {
    EvaluationStatus.COMPILE_ERROR: "COMPILATION_ERROR",
    EvaluationStatus.RUNTIME_ERROR: "RUNTIME_ERROR",
    EvaluationStatus.TIMEOUT: "TIMEOUT_ERROR",
}
# A decoy launches no kernel of its own, or one that takes next to no time.
_LEAST_OWN_SHARE = 0.001
# Kernelgauge chooses its own calls, always checks, times and profiles, and shares references' work.
_WITHOUT_EFFECT = {
    *("num_correct_trials", "num_perf_trials", "num_warmup", "priority", "device_preference"),
    *("uuid", "use_reference_cache", "is_valid", "verbose_errors", "enable_profiling"),
    *("measure_performance", "run_correctness", "run_performance", "toolkit", "backend_adapter"),
}


class Candidate(Request):
    task_id: str = Field(min_length=1, max_length=100)
    reference_code: str
    kernel_code: str
    entry_point: str = "Model"
    backend: Backend = "triton"
    workflow: Literal["kernelbench"] | None = None
    timeout: float | None = None
    force_refresh: bool = False
    reference_backend: str | None = None
    detect_decoy_kernel: bool | None = None
    enable_triton_detection: bool | None = None
    run_triton_detection: bool | None = None
    settings: dict[str, Any] = {}

    @field_validator("workflow", mode="before")
    @classmethod
    def _in_any_case(cls, name: Any) -> Any:
        return name.strip().lower() or None if isinstance(name, str) else name

    @field_validator("kernel_code")
    @classmethod
    def _as_unicode(cls, code: str) -> str:
        """A model's text may stop in the middle of a surrogate pair, and still needs a verdict."""
        return code.encode(errors="replace").decode()

    @field_validator("entry_point")
    @classmethod
    def _names_a_class(cls, name: str) -> str:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError("is no name of a class; write one such as Model")
        return name

    def unknown_fields(self) -> list[str]:
        return [name for name in super().unknown_fields() if name not in _WITHOUT_EFFECT]

    def as_submission(self, finds_decoys: bool) -> TrainersSubmission:
        """`finds_decoys`: the server can tell whose kernels ran, and requires no share itself."""
        reference, kernel, name = self.reference_code, self.kernel_code, self.entry_point
        if name != "Model":
            reference += f"\nModel = {name}\n"
            kernel += f"\n{SOLUTION_CLASS} = {name}New\n"
        if not is_problem(reference):
            raise InputError(
                f"reference_code: is no KernelBench problem; define {name} and get_inputs"
            )
        switches = self.run_triton_detection, self.enable_triton_detection, self.detect_decoy_kernel
        settings: dict[str, Any] = {"timeout_seconds": self.timeout} if self.timeout else {}
        if finds_decoys and next((on for on in switches if on is not None), True):
            settings["require_own_kernels"] = _LEAST_OWN_SHARE
        if "compile" in (self.reference_backend or ""):
            settings["baseline"] = "compile"
        return TrainersSubmission(
            solution=model_solution(kernel),
            problem=Problem(reference=reference),
            settings=settings | self.settings,
            backend=self.backend,
        )


class Candidates(Request):
    batch_id: str
    tasks: list[Candidate] = Field(min_length=1, max_length=MOST_IN_BATCH)


class Result(BaseModel):
    task_id: str
    status: str
    compiled: bool | None = None
    correctness: bool | None = None
    decoy_kernel: bool | None = None
    reference_runtime: float | None = None
    kernel_runtime: float | None = None
    """Both are in ms."""
    speedup: float | None = None
    metadata: dict[str, Any] = {}
    error_message: str | None = None
    error_code: str | None = None


class Results(BaseModel):
    batch_id: str
    batch_status: str
    total_tasks: int
    completed_tasks: int
    failed_tasks: int
    results: list[Result]


def model_solution(source: str) -> Solution:
    """Whatever the text is. Text that is no model fails to build, which is a verdict."""
    entry = f"kernel.py::{SOLUTION_CLASS}"
    spec = {"language": "python", "target_hardware": ["any"], "entry_point": entry}
    about = {"name": "candidate", "definition": "problem", "author": "unknown", "spec": spec}
    return Solution.model_validate(about | {"sources": sources_of({"kernel.py": source})})


def result_of(task: Task) -> Result:
    status = _STATUSES.get(task.status, task.status)
    result = Result(task_id=task.task_id, status=status, error_message=task.error)
    if task.status != "completed":
        result.error_code = "SYSTEM_ERROR" if task.error else None
        return result
    traces = [*map(Trace.model_validate, task.traces or ())]
    if len(traces) != 1:
        raise InputError(f"{task.task_id} has several workloads; read it with GET /tasks/ID")
    evaluation = traces[0].evaluation
    assert evaluation and evaluation.kernelgauge, "a judge has made it"
    record, performance = evaluation.kernelgauge, evaluation.performance
    is_implausible = bool(record.limit and record.limit.implausible)
    result.compiled, result.speedup = record.phase != "build", 0.0
    result.correctness = performance is not None and not is_implausible
    result.decoy_kernel = record.cause == "library_kernels"
    result.metadata = {"hardware": evaluation.environment.hardware}
    if record.ownership:
        result.metadata |= _coverage(record.ownership.parts)
    if performance and result.correctness:
        compiled = record.baseline and record.baseline.measurement
        result.kernel_runtime = performance.latency_ms
        result.reference_runtime = (
            compiled.latency_ms if compiled else performance.reference_latency_ms
        )
        result.speedup = result.reference_runtime / result.kernel_runtime
        times = {"kernel": record.measurement, "reference": compiled or record.reference}
        result.metadata |= {
            f"{of}_warnings": [*t.warnings] for of, t in times.items() if t and t.warnings
        }
    else:
        result.error_message = evaluation.log.strip() if record.reason else IMPLAUSIBLE_REASON
        result.error_code = _CODES.get(evaluation.status, "CORRECTNESS_ERROR")
    return result


def results_of(batch_id: str, results: list[Result]) -> Results:
    statuses = [result.status for result in results]
    return Results(
        batch_id=batch_id,
        batch_status="processing" if {"pending", "processing"} & {*statuses} else "completed",
        total_tasks=len(results),
        completed_tasks=statuses.count("completed"),
        failed_tasks=statuses.count("failed"),
        results=results,
    )


def _coverage(parts: Mapping[str, Part]) -> dict[str, float]:
    own = parts.get("own", Part(launches=0, total_ms=0))
    return {
        "num_custom_kernels": own.launches,
        "num_total_kernels": sum(part.launches for part in parts.values()),
        "custom_kernel_cuda_time_in_profiling_us": 1e3 * own.total_ms,
        "total_kernel_run_time_in_profiling_us": 1e3 * sum(p.total_ms for p in parts.values()),
    }

"""The baseline of `--baseline compile`: `torch.compile` of the reference, judged as a solution."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence

from kernelgauge.dataset.kernelbench import SOLUTION_CLASS
from kernelgauge.evaluating.messages import Job
from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import DType, Evaluation, Settings, Solution, Trace
from kernelgauge.formats.definition import conventions, reference_sources, with_gradients_on
from kernelgauge.formats.measurement import Speedup, without_details
from kernelgauge.formats.record import Baseline, Precision
from kernelgauge.formats.solution import solution_hash, sources_of
from kernelgauge.timing.series import expiry_of

_ENTRY = "kernelgauge_baseline.py"
_IMPORT = "from kernelgauge.building.compiled_reference import compiled\n"
_FUNCTION = """from kernelgauge.building.signature import by_keyword
from .{main} import run
run = by_keyword(compiled(run, {options}), {inputs}, {inputs})
"""
_TASK = "from .{main} import run\nrun = compiled(run, {options})\n"
_MODEL = f"class {SOLUTION_CLASS}(Model):\n    forward = compiled(Model.forward, {{options}})\n"
_AUTOCAST: dict[Precision | None, Precision] = {"fp16": "fp16", "bf16": "bf16", "fp8": "bf16"}
_DTYPES = {"fp16": DType.FLOAT16, "bf16": DType.BFLOAT16}
_LEAST_LIMIT_S = 600  # the limit for a solution's calls says nothing of how long Inductor takes

_Key = tuple[str, str]
"""A definition's name and a workload's uuid."""
Run = Callable[[Sequence[Job]], Iterator[Trace | Skip]]


class Baselines:
    """Each workload's is timed once, and serves all later runs unless the cores were busy."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[Baseline, str | None]] = {}
        """With the hardware that it was timed on."""
        self._expiries_s: dict[object, float] = {}
        self._timing = threading.Lock()

    def measure(self, jobs: Sequence[Job], run: Run) -> Callable[[Trace | Skip], None]:
        """Time those that these jobs need. Returns a function that adds its own to a result."""
        wanted = {(j.definition.name, j.workload.uuid): j for j in jobs if j.settings.baseline}
        skipped = {}
        if any(map(self._is_due, wanted.values())):
            with self._timing:
                skipped = self._time({k: j for k, j in wanted.items() if self._is_due(j)}, run)
        found = {k: skipped.get(k) or self._known[_identity(job)] for k, job in wanted.items()}

        def add_to(result: Trace | Skip) -> None:
            known = found.get((result.definition, result.workload.uuid))
            evaluation = result.evaluation if isinstance(result, Trace) else None
            record = evaluation.kernelgauge if evaluation else None
            if not (known and evaluation and record and record.measurement):
                return
            baseline, hardware = known
            if hardware not in (None, evaluation.environment.hardware):
                baseline = Baseline(note=f"it was timed on other hardware, {hardware}")
            elif baseline.measurement:
                speedup = Speedup.over(baseline.measurement, record.measurement)
                baseline = baseline.model_copy(update={"speedup": speedup})
            record.baseline = baseline

        return add_to

    def _is_due(self, job: Job) -> bool:
        return self._expiries_s.get(_identity(job), 0) < time.monotonic()

    def _time(self, jobs: dict[_Key, Job], run: Run) -> dict[_Key, tuple[Baseline, None]]:
        """Each gets the lowest precision with which it passes the check that solutions get.

        Returns those that had no verdict, which a later run tries again.
        """
        left = {key: _precisions(job.settings) for key, job in jobs.items()}
        skipped, started_s = {}, time.monotonic()
        while left:
            for result in run([_job_of(jobs[key], tried[0]) for key, tried in left.items()]):
                key = result.definition, result.workload.uuid
                precision, *higher = left.pop(key)
                if isinstance(result, Skip):
                    skipped[key] = Baseline(note=result.reason), None
                    continue
                assert result.evaluation is not None, "a run's traces all have one"
                if higher and result.evaluation.status.value.startswith("INCORRECT"):
                    left[key] = higher
                else:
                    identity, cost_s = _identity(jobs[key]), time.monotonic() - started_s
                    baseline, _ = self._known[identity] = _outcome(result.evaluation, precision)
                    self._expiries_s[identity] = expiry_of(baseline.measurement, cost_s)
        return skipped


def _identity(job: Job) -> object:
    return job.definition_hash, job.workload.uuid, job.workload_hash, job.settings


def _precisions(settings: Settings) -> list[Precision | None]:
    narrow = _AUTOCAST.get(settings.precision)
    return [narrow, "tf32", None] if narrow else ["tf32", None]


def _outcome(evaluation: Evaluation, precision: Precision | None) -> tuple[Baseline, str | None]:
    record = evaluation.kernelgauge
    assert record is not None, "a judge has made it"
    if record.measurement is None:
        return Baseline(note=record.reason), None
    baseline = Baseline(
        measurement=without_details(record.measurement),
        training=record.backward.solution if record.backward else None,
        precision=precision,
    )
    return baseline, evaluation.environment.hardware


def _job_of(job: Job, precision: Precision | None) -> Job:
    solution = _solution_of(job, precision)
    limit_s = max(job.settings.timeout_seconds, _LEAST_LIMIT_S)
    changes = {
        "hard_inputs": False,
        "profile_baseline": False,
        "timeout_seconds": limit_s,
        "require_own_kernels": None,
    }
    return job.model_copy(
        update={
            "solution": solution,
            "solution_hash": solution_hash(solution),
            "settings": job.settings.model_copy(update=changes),
            "run": f"{job.run}-baseline",  # no solution inherits its process
            "session": None,
            "sandbox": None,  # it is the reference's code
        }
    )


def _solution_of(job: Job, precision: Precision | None) -> Solution:
    definition, texts = job.definition, dict[str, str]()
    dtypes = {spec.dtype for spec in definition.outputs.values()}
    options = f"{precision!r}, {_DTYPES.get(precision or '') not in dtypes}"
    if conventions(definition).has_models:
        symbol, source = SOLUTION_CLASS, _MODEL.format(options=options)
    else:
        reference = with_gradients_on(definition).reference
        texts, main = reference_sources(reference, definition.reference_files)
        template = _FUNCTION if definition.arguments is None else _TASK
        names = {"main": main.removesuffix(".py"), "inputs": [*definition.inputs]}
        symbol, source = "run", template.format(options=options, **names)
    spec = {
        "language": "python",
        "target_hardware": ["any"],
        "entry_point": f"{_ENTRY}::{symbol}",
        "destination_passing_style": False,
    }
    about = {"name": f"torch.compile-{precision}", "definition": definition.name, "author": "torch"}
    sources = sources_of(texts | {_ENTRY: _IMPORT + source})
    return Solution.model_validate({**about, "spec": spec, "sources": sources})

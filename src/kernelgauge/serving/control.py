"""Whether a candidate that got no verdict, or the machine or the problem, is to blame.

A candidate can raise the very errors of a missing GPU. So the problem's own model is evaluated as
a control, and the server itself looks for the tools and the disk space that a build needs.
"""

import importlib.util
import os
import shutil
import tempfile
from datetime import datetime
from pathlib import Path

from kernelgauge.backends import is_triton_interpreted
from kernelgauge.building import cache, toolchain
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import Evaluation, EvaluationStatus, Record, Solution, Trace
from kernelgauge.formats.solution import solution_hash
from kernelgauge.serving.bodies import Backend

SOURCE = "class ModelNew(Model): pass\n"
_KEPT = {"version", "definition_hash", "workload_hash", "seed", "settings"}
_BUILD_BYTES = 256 << 20


def can_build(backend: Backend, has_gpu: bool) -> bool:
    """Whether the tools and the disk space are there. The control passes without either."""
    try:
        places = [cache.cache_root(), Path(tempfile.gettempdir())]
        if backend == "triton":
            named = os.environ.get("TRITON_CACHE_DIR") or os.environ.get("TRITON_HOME")
            places.append(Path(named) if named else Path.home() / ".triton")
        return all(map(_has_room, places)) and _has_tools(backend, has_gpu)
    except OSError:
        return False


def _has_room(place: Path) -> bool:
    folder = next(filter(Path.exists, (place, *place.absolute().parents)))
    return shutil.disk_usage(folder).free >= _BUILD_BYTES


def _has_tools(backend: Backend, has_gpu: bool) -> bool:
    if backend == "triton":
        return (has_gpu or is_triton_interpreted()) and bool(importlib.util.find_spec("triton"))
    try:
        toolchain.nvcc(), toolchain.host_compiler()
    except UnavailableError:
        return False
    return has_gpu


def verdict_for(skip: Skip, solution: Solution, control: Trace | Skip) -> Trace | Skip:
    """A rejection, if the control did as well as the problem's own model can."""
    evaluation = control.evaluation if isinstance(control, Trace) else None
    record = evaluation.kernelgauge if evaluation else None
    if not (evaluation and record and record.cause in (None, "library_kernels")):
        return skip
    reason = f"build: it does not run where the problem's own model does: {skip.reason}"
    rejection = Evaluation(
        status=EvaluationStatus.COMPILE_ERROR,
        environment=evaluation.environment,
        timestamp=datetime.now().isoformat(),
        log=reason,
        kernelgauge=Record(
            **record.model_dump(include=_KEPT),
            solution_hash=solution_hash(solution),
            reason=reason,
            cause="build_error",
            phase="build",
        ),
    )
    return Trace(
        definition=skip.definition,
        workload=skip.workload,
        solution=skip.solution,
        evaluation=rejection,
    )

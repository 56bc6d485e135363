"""Which solutions are compiled ahead of their turn, and the orders for that."""

import functools
import importlib.metadata
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelgauge.building import needs
from kernelgauge.building.architecture import WITHOUT_GPU
from kernelgauge.building.extensions import builds_extension
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.messages import Compile, DryRun, Hello, Job
from kernelgauge.formats import Solution
from kernelgauge.formats.base import digest
from kernelgauge.formats.solution import solution_hash


def uses_triton(solution: Solution) -> bool:
    return _mentions(solution, "triton")


def uses_torch_headers(solution: Solution) -> bool:
    is_bound = needs.is_compiled(solution) and solution.spec.binding == "torch"
    return is_bound or builds_extension(solution)


def loads_native_code(solution: Solution) -> bool:
    """Whether its process will probably serve no other solution."""
    return needs.is_compiled(solution) or builds_extension(solution)


def slow_imports(solutions: Iterable[Solution]) -> list[str]:
    """The packages that the fork server should import once, for all of these."""
    # `cpp_extension` imports build_ext. It is not preloaded itself, since it initialises CUDA.
    hints = {"triton": uses_triton, "setuptools.command.build_ext": builds_extension}
    distinct = [*solutions]
    return [package for package, is_used in hints.items() if any(map(is_used, distinct))]


def needs_building(job: Job, on_gpu: bool, is_only_job: bool) -> bool:
    solution = job.solution
    if not (needs.is_compiled(solution) or (on_gpu and _gains_by_dry_run(solution, is_only_job))):
        return False
    try:
        needs.check_device(solution, on_gpu)
    except UnavailableError:  # the judge says so
        return job.compile_anyway and needs.is_compiled(solution)
    return True


def order_for(jobs: Sequence[Job], hello: Hello) -> Compile:
    """`jobs` are all those of one solution."""
    first, dry_run = jobs[0], None
    if not needs.is_compiled(first.solution):
        workloads = list({job.workload.uuid: job.workload for job in jobs}.values())
        dry_run = DryRun(
            definition=first.definition, workloads=workloads, root=first.root, gpu=hello.gpu
        )
    return Compile(
        solution=first.solution,
        target=hello.architecture or WITHOUT_GPU,
        limit_s=first.settings.timeout_seconds,
        build=first.settings.build,
        dry_run=dry_run,
        sandbox=first.sandbox,
    )


def mark_of(order: Compile) -> Path | None:
    """The file that says that a dry run has been made. It lies in Triton's cache, so that it goes
    when the kernels go. None where the dry run also builds into another cache.
    """
    if order.dry_run is None or order.sandbox or builds_extension(order.solution):
        return None
    home = Path(os.environ.get("TRITON_HOME") or "~").expanduser() / ".triton/cache"
    calls = order.dry_run.model_dump_json(exclude={"root"})  # a moved dataset has the same kernels
    key = digest([solution_hash(order.solution), calls, _triton()])
    return Path(os.environ.get("TRITON_CACHE_DIR") or home, "kernelgauge", key[:32])


@functools.cache
def _triton() -> list[str]:
    return [found.version for found in importlib.metadata.distributions(name="triton")]


def _gains_by_dry_run(solution: Solution, is_only_job: bool) -> bool:
    """A single kernel for a single workload compiles soonest in its turn, if no other waits."""
    if is_only_job and not _mentions(solution, "autotune"):
        return False
    return uses_triton(solution) or builds_extension(solution)


def _mentions(solution: Solution, word: str) -> bool:
    """Only a hint at what is worth doing early. No verdict depends on a solution's text."""
    return not needs.is_compiled(solution) and any(word in s.content for s in solution.sources)

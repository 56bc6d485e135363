"""`check`: the verdicts of one kernel or of several side by side, once or on every save."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NoReturn

from rich.console import RenderableType

from kernelgauge.authoring import packing, watching
from kernelgauge.authoring.lookup import Lookup
from kernelgauge.authoring.references import reference_files
from kernelgauge.authoring.sizes import parse_sizes
from kernelgauge.checker.local import LocalEvaluator
from kernelgauge.cli.console import tell
from kernelgauge.cli.kernel_argument import dataset_folder, reference_of, solution_in_files
from kernelgauge.cli.progress import RunProgress
from kernelgauge.cli.settings import benchmark_config, flag_of
from kernelgauge.errors import InputError, KernelgaugeError
from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import Solution, Trace
from kernelgauge.report.run_table import render_one, render_side_by_side

_Evaluate = Callable[[RunProgress], list[Trace | Skip]]
"""Returns the results in the order of their cases and kernels."""


def check(arguments: Namespace) -> int:
    arguments.kernels = [*dict.fromkeys(arguments.kernels)]
    evaluating = _on_this_machine if arguments.remote is None else _on_server
    with evaluating(arguments) as evaluate:
        if arguments.watch:
            _check_every_save(arguments, evaluate)
        return _check_once(arguments, evaluate, RunProgress(arguments.json))


def _check_once(arguments: Namespace, evaluate: _Evaluate, progress: RunProgress) -> int:
    results: list[Trace | Skip] = []

    def render(so_far: Sequence[Trace | Skip]) -> Iterator[RenderableType]:
        several = len(arguments.kernels) > 1
        return (render_side_by_side if several else render_one)(results or so_far)

    with progress.showing(render):
        results += evaluate(progress)
    progress.require_a_verdict(_named(arguments))
    if not all(trace.is_successful() for trace in progress.traces()):
        return 1
    judged = {trace.solution for trace in progress.traces()}
    for skip in (r for r in results if isinstance(r, Skip) and r.solution not in judged):
        raise InputError(f"{skip.solution}: nothing was evaluated: {skip.reason}")
    return 0


def _check_every_save(arguments: Namespace, evaluate: _Evaluate) -> NoReturn:
    def files() -> Iterator[Path]:
        for kernel in arguments.kernels:
            yield from packing.files_of(kernel)
        if arguments.reference:
            yield from reference_files(arguments.reference)

    while True:
        state, progress = watching.state_of(files), RunProgress(arguments.json)
        try:
            _check_once(arguments, evaluate, progress)
        except KernelgaugeError as error:
            if not state:  # there is nothing to watch
                raise
            tell(f"error: {error}", "red")
        tell(f"watching {_named(arguments)}; Ctrl-C stops", "dim")
        watching.wait_for_change(files, state, progress.traces())


@contextmanager
def _on_this_machine(arguments: Namespace) -> Iterator[_Evaluate]:
    config, sizes = benchmark_config(arguments), parse_sizes(arguments.sizes)
    folder = dataset_folder(arguments, arguments.kernels[0])

    def evaluate(progress: RunProgress) -> list[Trace | Skip]:
        solutions, reference = _read_kernels(arguments, local.lookup), reference_of(arguments)
        return local.evaluate(
            solutions, reference, sizes, config, progress.finished, progress.planned
        )

    with closing(LocalEvaluator(config, arguments.watch, folder)) as local:
        yield evaluate


@contextmanager
def _on_server(arguments: Namespace) -> Iterator[_Evaluate]:
    from kernelgauge.serving.client import Client

    dataset_folder(arguments, arguments.kernels[0])  # refuses --definition with --reference
    for name in (name for name in ("dataset", "devices") if getattr(arguments, name)):
        raise InputError(f"{flag_of(name)}: the server has its own; drop it")
    client = Client(arguments.remote)
    config, sizes = benchmark_config(arguments), parse_sizes(arguments.sizes)

    def evaluate(progress: RunProgress) -> list[Trace | Skip]:
        results = []
        for solution in _read_kernels(arguments, None):
            for result in client.evaluate([solution], reference_of(arguments), sizes, config):
                progress.finished(result)
                results.append(result)
        return results

    yield evaluate


def _read_kernels(arguments: Namespace, lookup: Lookup | None) -> list[Solution]:
    """Kernels of one name, as in old/k.py and new/k.py, are named by their paths."""
    solutions = {path: solution_in_files(path, arguments, lookup) for path in arguments.kernels}
    tell(f"checking {', '.join(s.spec.entry_point for s in solutions.values())}", "dim")
    uses = Counter(solution.name for solution in solutions.values())
    return [
        solution.model_copy(update={"name": str(path)}) if uses[solution.name] > 1 else solution
        for path, solution in solutions.items()
    ]


def _named(arguments: Namespace) -> str:
    return ", ".join(map(str, arguments.kernels))

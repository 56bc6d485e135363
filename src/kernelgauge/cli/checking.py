"""`check`: one kernel's verdict, once or on every save."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from kernelgauge.authoring import packing, watching
from kernelgauge.authoring.problems import Problems, problem_beside
from kernelgauge.cli.console import Follower, complain, config_from
from kernelgauge.cli.flags.common import FLAGS
from kernelgauge.errors import InputError, KernelgaugeError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.formats import Solution, Trace
from kernelgauge.report.run_table import render_one

_Evaluate = Callable[[Follower], None]
_LOCAL_ONLY = ("reference", "dataset", "config")


def check(arguments: Namespace) -> int:
    if arguments.reference and (arguments.definition or arguments.dataset):
        raise InputError("--reference stands for the definition; drop --definition and --dataset")

    def files() -> list[Path]:
        return [*packing.files_of(arguments.kernel), *filter(None, [arguments.reference])]

    with _remotely(arguments) if arguments.remote is not None else _here(arguments) as evaluate:
        while arguments.watch:
            state = watching.state_of(files)
            try:
                _once(arguments, evaluate)
            except KernelgaugeError as error:
                if not state:  # there is nothing to watch
                    raise
                complain(f"error: {error}")
            complain(f"watching {arguments.kernel}; Ctrl-C stops", "dim")
            watching.wait_for_change(files, state)
        return _once(arguments, evaluate)


@contextmanager
def _here(arguments: Namespace) -> Iterator[_Evaluate]:
    coordinator = Coordinator(config_from(arguments), stay_warm=arguments.watch)

    def evaluate(follower: Follower) -> None:
        solution = _solution(arguments, problems.only_definition)
        dataset = problems.dataset_for(solution, arguments.reference)
        coordinator.run(dataset, follower.finished, follower.planned, compile_anyway=True)

    folder = arguments.dataset or problem_beside(arguments.kernel)
    with closing(coordinator), closing(Problems(folder, coordinator)) as problems:
        yield evaluate


@contextmanager
def _remotely(arguments: Namespace) -> Iterator[_Evaluate]:
    from kernelgauge.serving.client import Client

    for name, value in vars(arguments).items():
        if value is not None and name in (*BenchmarkConfig.model_fields, *_LOCAL_ONLY):
            flag = FLAGS.get(name, f"--{name.replace('_', '-')}")
            raise InputError(f"{flag}: the server has its own dataset and settings; drop it")
    client = Client(arguments.remote)

    def evaluate(follower: Follower) -> None:
        for result in client.evaluate(_solution(arguments, lambda: None)):
            follower.finished(result)

    yield evaluate


def _solution(arguments: Namespace, only_definition: Callable[[], str | None]) -> Solution:
    given = {"definition": arguments.definition, "entry": arguments.entry}
    solution = packing.solution_from(arguments.kernel, given, arguments.reference, only_definition)
    complain(f"checking {solution.spec.entry_point}", "dim")
    return solution


def _once(arguments: Namespace, evaluate: _Evaluate) -> int:
    follower = Follower(arguments.json)
    with follower.showing(render_one):
        evaluate(follower)
    traces = [result for result in follower.results if isinstance(result, Trace)]
    follower.require_a_verdict(arguments.kernel)
    return int(not all(trace.is_successful() for trace in traces))

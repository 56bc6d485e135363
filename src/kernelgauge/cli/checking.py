"""`check`: one kernel's verdict, once or on every save."""

from argparse import Namespace
from contextlib import closing
from pathlib import Path

from kernelgauge.authoring import packing, watching
from kernelgauge.authoring.problems import Problems
from kernelgauge.cli.console import Follower, complain, config_from
from kernelgauge.errors import InputError, KernelgaugeError
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.formats import Trace
from kernelgauge.report.table import render_one


def check(arguments: Namespace) -> int:
    if arguments.reference and (arguments.definition or arguments.dataset):
        raise InputError("--reference stands for the definition; drop --definition and --dataset")

    def files() -> list[Path]:
        return [*packing.files_of(arguments.kernel), *filter(None, [arguments.reference])]

    coordinator = Coordinator(config_from(arguments), stay_warm=arguments.watch)
    with closing(coordinator), closing(Problems(arguments.dataset, coordinator)) as problems:
        while arguments.watch:
            state = watching.state_of(files)
            try:
                _once(arguments, coordinator, problems)
            except KernelgaugeError as error:
                if not state:  # there is nothing to watch
                    raise
                complain(f"error: {error}")
            complain(f"watching {arguments.kernel}; Ctrl-C stops", "dim")
            watching.wait_for_change(files, state)
        return _once(arguments, coordinator, problems)


def _once(arguments: Namespace, coordinator: Coordinator, problems: Problems) -> int:
    follower, reference = Follower(arguments.json), arguments.reference
    given = {"definition": arguments.definition, "entry": arguments.entry}
    solution = packing.solution_from(arguments.kernel, given, reference)
    complain(f"checking {solution.spec.entry_point}", "dim")
    with follower.showing(render_one):
        dataset = problems.dataset_for(solution, reference)
        coordinator.run(dataset, follower.finished, follower.planned, compile_anyway=True)
    traces = [result for result in follower.results if isinstance(result, Trace)]
    follower.require_a_verdict(arguments.kernel)
    return int(not all(trace.is_successful() for trace in traces))

"""`profile` and `sanitize`."""

import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from kernelgauge.agents import profiling, sanitizing
from kernelgauge.agents.function_tools import Output, rendered
from kernelgauge.agents.profile_summary import Profile
from kernelgauge.agents.sanitizer_summary import Sanitized
from kernelgauge.agents.subject import Subject, subject_in
from kernelgauge.authoring import packing
from kernelgauge.authoring.problems import Problems
from kernelgauge.cli.console import complain, show
from kernelgauge.errors import BuildError, InputError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.formats import Solution
from kernelgauge.report.plain_text import plain


def profile(arguments: Namespace) -> int:
    page: profiling.Page = arguments.page or "details"
    options = profiling.Options(
        arguments.set, arguments.sections, arguments.kernel_name, page, arguments.ncu_path
    )

    def work(subject: Subject) -> int:
        _print(profiling.profile(subject, options), arguments.output or (arguments.page and "raw"))
        return 0

    return _on_subject(arguments, work)


def sanitize(arguments: Namespace) -> int:
    def work(subject: Subject) -> int:
        found = sanitizing.sanitize(subject, arguments.tools, arguments.sanitizer_path)
        _print(found, arguments.output)
        return int(not found.clean)

    return _on_subject(arguments, work)


def _on_subject(arguments: Namespace, work: Callable[[Subject], int]) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):  # as Ctrl-C, which ends the tools too
        signal.signal(number, signal.default_int_handler)
    coordinator = Coordinator(BenchmarkConfig())
    with closing(Problems(arguments.dataset, coordinator)) as problems:
        with closing(coordinator):
            solution = _solution(arguments, problems)
            dataset = problems.dataset_for(solution, arguments.reference)
        chosen = arguments.workload, arguments.device, arguments.timeout
        subject = subject_in(dataset, solution, *chosen, generate=bool(arguments.generate_inputs))
        try:
            return work(subject)
        except BuildError as error:
            complain(f"{solution.name} does not build: {error}")
        except profiling.CallFailed as error:
            complain(str(error))
    return 1


def _solution(arguments: Namespace, problems: Problems) -> Solution:
    if Path(arguments.kernel).exists():
        given = {"definition": arguments.definition, "entry": arguments.entry}
        return packing.solution_from(Path(arguments.kernel), given, arguments.reference)
    if found := problems.dataset().get_solution(arguments.kernel):
        return found
    raise InputError(
        f'"{arguments.kernel}" is no file, and no solution in the dataset; '
        "fix the name, or give --dataset"
    )


def _print(found: Profile | Sanitized, output: Output | None) -> None:
    text = rendered(found, output or "summary")
    if output == "json":
        print(text)
    else:
        show([plain(text.expandtabs())], sys.stdout)

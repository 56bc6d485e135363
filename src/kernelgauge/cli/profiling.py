"""`profile` and `sanitize`."""

import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing

from kernelgauge.agents import profiling, sanitizing
from kernelgauge.agents.function_tools import Output, rendered
from kernelgauge.agents.observing import Subject, subject_in
from kernelgauge.agents.profiling import Profile
from kernelgauge.agents.sanitizing import Sanitized
from kernelgauge.cli.console import show, stop_as_on_ctrl_c, tell
from kernelgauge.cli.kernel_argument import kernel_in_dataset, open_lookup
from kernelgauge.errors import BuildError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.report.output import plain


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
    stop_as_on_ctrl_c(signal.SIGTERM, signal.SIGHUP)
    coordinator = Coordinator(BenchmarkConfig())
    with open_lookup(arguments, coordinator) as lookup:
        with closing(coordinator):  # so that no judge is on the GPU beside the tool
            dataset, solution = kernel_in_dataset(arguments, lookup)
        chosen = arguments.workload, arguments.device, arguments.timeout
        subject = subject_in(dataset, solution, *chosen, generate=bool(arguments.generate_inputs))
        try:
            return work(subject)
        except BuildError as error:
            tell(f"{solution.name} does not build: {error}", "red")
        except profiling.CallFailed as error:
            tell(str(error), "red")
    return 1


def _print(found: Profile | Sanitized, output: Output | None) -> None:
    text = rendered(found, output or "summary")
    if output == "json":
        print(text)
    else:
        show([plain(text.expandtabs())], sys.stdout)

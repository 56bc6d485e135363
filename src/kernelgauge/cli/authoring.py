"""`new`, `pack`, `unpack`, `export`, `cache` and `doctor`."""

import json
import signal
import sys
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from rich.filesize import decimal
from rich.table import Table

from kernelgauge.authoring import doctor as findings
from kernelgauge.authoring import packing, stubs
from kernelgauge.authoring.problems import Problems
from kernelgauge.building import architecture, prebuilt
from kernelgauge.building import cache as build_cache
from kernelgauge.cli.console import complain, show
from kernelgauge.dataset.layout import path_part
from kernelgauge.dataset.writing import replace
from kernelgauge.errors import BuildError, InputError, StorageError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.formats.solution import SupportedBindings
from kernelgauge.report.plain_text import plain


def new(arguments: Namespace) -> None:
    with closing(Problems(arguments.dataset)) as problems:
        definition = problems.definition(arguments.definition)
    binding = SupportedBindings(arguments.binding)
    solution = stubs.stub(definition, arguments.language, binding, arguments.author)
    folder = arguments.output or Path(path_part(solution.name))
    packing.unpack(solution, folder)
    print(folder / "solution" / solution.spec.language.value / solution.get_entry_path())
    dataset = f" --dataset {arguments.dataset}" if arguments.dataset else ""
    complain(f"Edit it, with this running: kernelgauge check {folder}{dataset} --watch", "")


def pack(arguments: Namespace) -> None:
    given = {key: getattr(arguments, key) for key in ("name", "definition", "author", "entry")}
    solution = packing.solution_from(arguments.kernel, given)
    beside = arguments.kernel if arguments.kernel.is_dir() else arguments.kernel.parent
    path = arguments.output or beside
    path = path / "solution.json" if path.is_dir() else path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace(path, f"{solution.model_dump_json(indent=2)}\n".encode())
    except OSError as error:
        raise StorageError(f"{path}: can't be written ({error}); name another file") from None
    print(path)


def unpack(arguments: Namespace) -> None:
    solution = packing.solution_from(arguments.solution, {})
    folder = arguments.output or Path(path_part(solution.name))
    packing.unpack(solution, folder)
    print(folder)


def export(arguments: Namespace) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):  # as Ctrl-C, which ends the compilers too
        signal.signal(number, signal.default_int_handler)
    reference, coordinator = arguments.reference, Coordinator(BenchmarkConfig())
    with (
        closing(coordinator),
        closing(Problems(arguments.dataset, reference and coordinator)) as problems,
    ):
        if Path(arguments.solution).exists():
            given = {"definition": arguments.definition, "entry": arguments.entry}
            solution = packing.solution_from(Path(arguments.solution), given, reference)
        elif found := problems.dataset().get_solution(arguments.solution):
            solution = found
        else:
            raise InputError(
                f'"{arguments.solution}" is no file, and no solution in the dataset; '
                "fix the name, or give --dataset"
            )
        definition = problems.dataset_for(solution, reference).definitions[solution.definition]
    target = arguments.arch or architecture.local_architecture() or architecture.WITHOUT_GPU
    try:
        print(prebuilt.export(definition, solution, arguments.output, architecture.checked(target)))
    except BuildError as error:
        complain(f"{solution.name} does not build: {error}")
        return 1
    return 0


def cache(arguments: Namespace) -> None:
    if arguments.action == "clear":
        build_cache.clear()
    table = Table("", "entries", "size", box=None, header_style="dim")
    for usage in build_cache.usage():
        table.add_row(usage.kind, str(usage.entries), decimal(usage.size_bytes))
    show([plain(str(build_cache.cache_root())), table], sys.stdout)


def doctor(arguments: Namespace) -> None:
    found = list(findings.examine())
    if arguments.json:
        print(json.dumps([finding._asdict() for finding in found], indent=2))
        return
    table = Table(box=None, show_header=False)
    for subject, works, detail in found:
        table.add_row(subject, plain(*("yes", "green") if works else ("no", "red")), plain(detail))
    show([table], sys.stdout)

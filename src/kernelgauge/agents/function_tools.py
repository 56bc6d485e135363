"""Profiling and sanitizing as functions for a model to call: text out, and no exception."""

from pathlib import Path
from typing import Literal

from kernelgauge.agents import profiling, sanitizing
from kernelgauge.agents.profile_summary import Profile
from kernelgauge.agents.profiling import Page
from kernelgauge.agents.sanitizer_summary import Sanitized, Tool
from kernelgauge.agents.subject import Subject, subject_in
from kernelgauge.agents.tool_calls import answering_in_text
from kernelgauge.dataset.reading import read_solution
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.formats import Solution, Workload
from kernelgauge.formats.reading import parse
from kernelgauge.formats.text import read_text

Output = Literal["summary", "json", "raw"]


@answering_in_text
def flashinfer_bench_run_ncu(
    solution: Solution | str,
    workload: Workload | str,
    *,
    device: str = "cuda:0",
    trace_set_path: str | None = None,
    set: str = "detailed",
    sections: list[str] | None = None,
    kernel_name: str | None = None,
    page: Page = "details",
    ncu_path: str = "ncu",
    timeout: float = 60,
    tmpdir: str | None = None,
    max_lines: int | None = None,
    output: Output = "summary",
) -> str:
    """Profile one call of a solution with Nsight Compute, and say what limits each kernel.

    A failure is returned as text that starts with "ERROR:".

    Args:
        solution: The solution, or the path of its JSON file.
        workload: The workload, or the path of its JSON file.
        device: The GPU.
        trace_set_path: The dataset that has the definition. Default: $FIB_DATASET_PATH.
        set: The set of sections to collect: basic, detailed or full.
        sections: More sections to collect.
        kernel_name: Only kernels whose name has a match for this regular expression.
        page: Nsight Compute's page. Any other than details is returned as raw text.
        ncu_path: The ncu program.
        timeout: Seconds for profiling. Building CUDA or C++ is not counted.
        tmpdir: Where to put temporary files.
        max_lines: Cut the answer to this many lines.
        output: A short summary, the same as JSON, or the profiler's raw text.
    """

    subject = _subject(solution, workload, trace_set_path, device, timeout, tmpdir)
    options = profiling.Options(set, sections or (), kernel_name, page, ncu_path)
    found = profiling.profile(subject, options)
    return shortened(rendered(found, output if page == "details" else "raw"), max_lines)


@answering_in_text
def flashinfer_bench_run_sanitizer(
    solution: Solution | str,
    workload: Workload | str,
    *,
    device: str = "cuda:0",
    trace_set_path: str | None = None,
    sanitizer_types: list[Tool] | None = None,
    sanitizer_path: str = "compute-sanitizer",
    timeout: float = 300,
    tmpdir: str | None = None,
    max_lines: int | None = None,
    output: Output = "summary",
) -> str:
    """Look for bad memory accesses, races, uninitialised reads and bad barriers in a solution.

    A failure is returned as text that starts with "ERROR:".

    Args:
        solution: The solution, or the path of its JSON file.
        workload: The workload, or the path of its JSON file. A small one is much faster.
        device: The GPU.
        trace_set_path: The dataset that has the definition. Default: $FIB_DATASET_PATH.
        sanitizer_types: Which of compute-sanitizer's tools to run. Default: all four.
        sanitizer_path: The compute-sanitizer program.
        timeout: Seconds for each tool. Building CUDA or C++ is not counted.
        tmpdir: Where to put temporary files.
        max_lines: Cut the answer to this many lines.
        output: A short summary, the same as JSON, or the tools' raw text.
    """

    subject = _subject(solution, workload, trace_set_path, device, timeout, tmpdir)
    found = sanitizing.sanitize(subject, sanitizer_types, sanitizer_path)
    return shortened(rendered(found, output), max_lines)


@answering_in_text
def flashinfer_bench_list_ncu_options(ncu_path: str = "ncu") -> str:
    """List the sets and sections that Nsight Compute can collect.

    Args:
        ncu_path: The ncu program.
    """
    return profiling.list_options(ncu_path)


def rendered(found: Profile | Sanitized, output: Output) -> str:
    if output == "json":
        return found.model_dump_json()
    return found.raw if output == "raw" else str(found)


def shortened(text: str, max_lines: int | None) -> str:
    lines = text.splitlines()
    if not max_lines or not 0 < max_lines < len(lines):
        return text
    return "\n".join([*lines[:max_lines], f"[{len(lines) - max_lines} more lines left out]"])


def _subject(
    solution: Solution | str,
    workload: Workload | str,
    dataset: str | None,
    device: str,
    timeout_s: float,
    tmpdir: str | None,
) -> Subject:
    if isinstance(solution, str):
        solution = read_solution(Path(solution))
    if isinstance(workload, str):
        workload = parse(Workload, read_text(Path(workload)), workload)
    return subject_in(TraceSet.from_path(dataset), solution, workload, device, timeout_s, tmpdir)

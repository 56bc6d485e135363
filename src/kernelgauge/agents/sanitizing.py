"""compute-sanitizer's tools on one call of a solution."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

from kernelgauge.agents.observing import find_program, observe, prepared
from kernelgauge.agents.sanitizer_summary import (
    Check,
    Sanitized,
    Tool,
    blame_sanitizer,
    check_of,
    without_probes,
)
from kernelgauge.agents.subject import Subject
from kernelgauge.formats.definition import call_bytes

_SMALL_BYTES = 1 << 28


def sanitize(
    subject: Subject, tools: Sequence[Tool] | None = None, named: str = "compute-sanitizer"
) -> Sanitized:
    chosen: list[Tool] = list(dict.fromkeys(tools or get_args(Tool)))
    program = find_program(named, "the CUDA toolkit")
    # Most of a small run is the start of Python. Large ones might not fit in memory together.
    is_small = call_bytes(subject.job.definition, subject.job.workload.axes) < _SMALL_BYTES
    with prepared(subject) as ready, ThreadPoolExecutor(len(chosen) if is_small else 1) as pool:
        try:
            done = list(pool.map(lambda tool: _check(ready, program, tool), chosen))
        finally:
            ready.given_up.set()
    checks = [check for check, _ in done]
    clean = not any(check.findings or check.failure for check in checks)
    raw = "\n".join(f"{check.tool}:\n{text}" for check, text in done)
    return Sanitized(subject=subject.title, clean=clean, checks=checks, raw=raw)


def _check(subject: Subject, program: str, tool: Tool) -> tuple[Check, str]:
    command = [program, "--tool", tool, "--log-file", f"{tool}.log", "--show-backtrace", "device"]
    command += ["--target-processes", "application-only", "--launch-timeout", "0"]
    # Without padding, an overrun could land in the next allocation and pass. Libraries' harmless
    # errors count towards the limit on reports.
    command += ["--padding", "4096", "--print-limit", "2000"] if tool == "memcheck" else []
    # In torch's pool, neither a tensor's end nor its first use could be seen.
    pooling = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool in ("memcheck", "initcheck") else {}
    assert subject.folder is not None
    path = subject.folder / f"{tool}.log"
    try:
        seen = observe(subject, command, tool, environment=pooling)
    finally:  # the tool's own trouble is the cause of any other
        log = path.read_text(errors="replace") if path.is_file() else ""
        blame_sanitizer(log)
    return check_of(tool, log, seen.failure), without_probes(log) + seen.printed

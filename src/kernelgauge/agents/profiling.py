"""Nsight Compute on one call of a solution."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kernelgauge.agents.observing import find_program, observe, prepared
from kernelgauge.agents.profile_summary import MOST_LAUNCHES, Profile, summarise
from kernelgauge.agents.subject import Subject
from kernelgauge.errors import KernelgaugeError, UnavailableError

Page = Literal["details", "raw", "source"]

_ASK_S = 120


class CallFailed(KernelgaugeError):
    """The solution's call did not finish, so there is nothing to report on."""


@dataclass(frozen=True)
class Options:
    set: str = "detailed"
    sections: Sequence[str] = ()
    kernel_name: str | None = None
    page: Page = "details"
    program: str = "ncu"


def profile(subject: Subject, options: Options) -> Profile:
    program = find_program(options.program, "Nsight Compute")
    with prepared(subject) as ready:
        seen = observe(ready, collecting(program, options), "report", profiled=True)
        blame_profiler(seen.printed)
        if seen.failure:
            raise CallFailed(f"{subject.title}: {seen.failure}")
        assert ready.folder is not None
        if not (reports := sorted(ready.folder.glob("report.ncu-rep*"))):
            named = " with that name" * bool(options.kernel_name)
            raise CallFailed(f"{subject.title}: it launched no kernel{named}")
        reading = [program, "--config-file", "off", "--import", str(reports[0]), "--page"]
        table = _ask(*reading, "details", "--csv", "--print-units=base", "--print-metric-name=name")
        raw = _ask(*reading, options.page)
    return Profile(subject=subject.title, kernels=summarise(table), raw=raw)


def list_options(named: str) -> str:
    program = find_program(named, "Nsight Compute")
    return "\n".join(_ask(program, flag) for flag in ("--list-sets", "--list-sections"))


def collecting(program: str, options: Options) -> list[str]:
    """The clocks stay as they are: the default would lock them for all who share the GPU."""
    command = [program, "--config-file", "off", "--clock-control", "none"]
    if "--pipeline-boost-state" in _ask(program, "--help"):
        command += ["--pipeline-boost-state", "dynamic"]
    command += ["--profile-from-start", "off", "--launch-count", str(MOST_LAUNCHES)]
    command += ["--target-processes", "application-only", "--export", "report"]
    command += [f"--set={options.set}", *(f"--section={name}" for name in options.sections)]
    if options.kernel_name:
        command.append(f"--kernel-name=regex:{options.kernel_name.removeprefix('regex:')}")
    return command


def blame_profiler(printed: str) -> None:
    """Raise UnavailableError if the profiler complains of anything but the solution."""
    if "ERR_NVGPUCTRPERM" in printed:
        raise UnavailableError(
            "this user may not read the GPU's counters; run as root, or have the driver loaded "
            "with NVreg_RestrictProfilingToAdminUsers=0"
        )
    errors = re.findall(r"^==(?:ERROR== |WARNING== (?=No metrics))(.*)", printed, re.MULTILINE)
    if own := [line for line in errors if "application returned" not in line]:
        raise UnavailableError(f"ncu failed: {' '.join(own[:3])}")


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_ASK_S,
            env=os.environ | {"LC_ALL": "C"},  # or a comma could be the decimal point
            check=False,
        )
    except (subprocess.TimeoutExpired, OSError) as error:
        raise UnavailableError(f"{command[0]} failed ({error}); check its install") from None
    if done.returncode:
        words = (done.stdout + done.stderr).decode(errors="replace").strip()[-500:]
        raise UnavailableError(f"{command[0]} failed: {words}")
    return done.stdout.decode(errors="replace")

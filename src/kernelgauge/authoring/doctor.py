"""What this machine can build and time, and how to get the rest. No torch."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from kernelgauge.building import architecture, needs, toolchain
from kernelgauge.building.recipe import recipe_for
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating import sandbox
from kernelgauge.formats import Clock, Solution
from kernelgauge.timing.driver import check, cuda
from kernelgauge.timing.locking import device_lock
from kernelgauge.timing.measuring import sampler_for
from kernelgauge.timing.sampling import Call, Gating


class Finding(NamedTuple):
    subject: str
    works: bool
    detail: str
    """What was found, or the remedy."""


def examine() -> Iterator[Finding]:
    probes: dict[str, Callable[[], str]] = {
        "torch": lambda: toolchain.torch().version,
        "GPU": _gpus,
    }
    probes |= {"cupti clock": partial(_clock, "cupti"), "events clock": partial(_clock, "events")}
    for language, suffix in (("cpp", "cpp"), ("cuda", "cu")):
        for binding in ("tvm-ffi", "torch"):
            probes[f"{language}, {binding}"] = partial(_builds, language, suffix, binding)
    probes |= {name: partial(_library, name) for name in toolchain.LIBRARIES}
    titles = {"cutlass": "cute dsl"}
    probes |= {titles.get(name, name): partial(_package, name) for name in needs.HOSTED}
    probes["sandbox"] = sandbox.offered
    for subject, probe in probes.items():
        try:
            yield Finding(subject, True, probe())
        except RuntimeError as error:
            yield Finding(subject, False, str(error))


def _gpus() -> str:
    found = architecture.local_architecture()
    if found is None:
        raise UnavailableError("none is visible; on the CPU, the host clock times Python and C++")
    if toolchain.torch().cuda is None:
        raise UnavailableError("this torch has no CUDA; install a build that has")
    gpus = range(check(cuda().cuDeviceGetCount()))
    names = [check(cuda().cuDeviceGetName(256, gpu)).partition(b"\0")[0].decode() for gpu in gpus]
    return f"{', '.join(names)} ({found})"


def _clock(clock: Clock) -> str:
    if architecture.local_architecture() is None:
        raise UnavailableError("needs a GPU")
    with device_lock(0):
        sampler_for(0, clock, "warm").run([Call(lambda: None, Gating())])
    return "took a sample"


def _builds(language: str, suffix: str, binding: str) -> str:
    spec = {"language": language, "binding": binding, "target_hardware": ["any"]}
    solution = Solution.model_validate(
        dict.fromkeys(("name", "definition", "author"), "probe")
        | {"spec": spec | {"entry_point": f"a.{suffix}::run"}}
        | {"sources": [{"path": f"a.{suffix}", "content": "\n"}]}
    )
    recipe_for(solution, architecture.WITHOUT_GPU)
    if language == "cpp":
        return toolchain.host_compiler().version.splitlines()[0]
    lines = toolchain.nvcc().version.splitlines()
    return next((line for line in lines if "release" in line), lines[0])


def _library(name: str) -> str:
    return str(toolchain.find_library(name))


def _package(name: str) -> str:
    if importlib.util.find_spec(name) is None:
        raise UnavailableError(f"run: pip install {needs.HOSTED[name]}")
    return "installed"

"""What this machine can build and time, and how to get the rest. No torch."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from kernelgauge.authoring.packing import solution_of_texts
from kernelgauge.building import architecture, needs, toolchain
from kernelgauge.building.recipe import recipe_for
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import KernelgaugeError, UnavailableError
from kernelgauge.evaluating import sandbox
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.messages import Derive
from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import Clock, Solution, Trace
from kernelgauge.timing.driver import check, cuda
from kernelgauge.timing.locking import device_lock
from kernelgauge.timing.measuring import sampler_for
from kernelgauge.timing.sampling import Call, Gating

_KERNEL = "def run(x): return x + x"
_REFERENCE = "import torch\ndef get_inputs(): return [torch.randn(256)]\ndef run(x): return 2 * x"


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
    probes |= {"evaluation": _evaluation, "sandbox": _sandbox}
    for subject, probe in probes.items():
        try:
            yield Finding(subject, True, probe())
        except (RuntimeError, KernelgaugeError) as error:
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


def _evaluation(is_confined: bool = False) -> str:
    """On the first device, since only that shows whether two processes can share its memory."""
    has_gpu = architecture.local_architecture() and toolchain.torch().cuda
    config = BenchmarkConfig(devices=["cuda:0" if has_gpu else "cpu"], sandbox=is_confined)
    kernel = solution_of_texts({"kernel.py": _KERNEL}, "probe", "probe", None)
    results: list[Trace | Skip] = []
    with closing(Coordinator(config)) as coordinator:
        found = coordinator.derive(Derive(name="probe", source=_REFERENCE))
        problem = {"probe": found.definitions[0]}, {"probe": [kernel]}, {"probe": found.workloads}
        coordinator.run(TraceSet(None, *problem), results.append)
    if isinstance(result := results[0], Skip):
        raise UnavailableError(result.reason)
    assert result.evaluation and result.evaluation.kernelgauge, "a judge has made it"
    if reason := result.evaluation.kernelgauge.reason:
        raise UnavailableError(f"a right kernel was rejected ({reason}); trust no verdict here")
    return f"a kernel passed on {result.evaluation.environment.hardware}"


def _sandbox() -> str:
    return f"{sandbox.offered()}; {_evaluation(is_confined=True)}"


def _library(name: str) -> str:
    return str(toolchain.find_library(name))


def _package(name: str) -> str:
    if importlib.util.find_spec(name) is None:
        raise UnavailableError(f"run: pip install {needs.HOSTED[name]}")
    return "installed"

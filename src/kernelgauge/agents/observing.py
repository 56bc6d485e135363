"""Runs one solution on one workload and GPU under one of NVIDIA's tools, in its own process."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from kernelgauge.agents import verdicts
from kernelgauge.building import needs
from kernelgauge.building.architecture import local_architecture
from kernelgauge.building.prebuilt import library_of
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError, UnavailableError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.messages import Job, Message
from kernelgauge.evaluating.plan import Skip, select
from kernelgauge.evaluating.processes.channel import Output
from kernelgauge.evaluating.processes.variables import for_solutions
from kernelgauge.formats import Solution, Trace, Workload
from kernelgauge.formats.solution import CompileOptions
from kernelgauge.timing.driver import DriverError, gpu_uuid
from kernelgauge.timing.locking import device_lock

_LONGEST_S = 1e6

_OBSERVED_MODULE = "kernelgauge.agents.observed_process"
_LAST_OUTPUT_S = 2
_POLL_S = 0.05


@dataclass(frozen=True)
class Subject:
    """What a profiler or a sanitizer is to watch."""

    job: Job
    gpu: int
    timeout_s: float
    folder: Path | None
    """For temporary files."""
    given_up: threading.Event = field(default_factory=threading.Event)
    """Once set, it ends the tools that other threads are running."""

    @property
    def title(self) -> str:
        return f"{self.job.solution.name} on workload {verdicts.label(self.job.workload)}"


def subject_in(
    dataset: TraceSet,
    solution: Solution,
    workload: Workload | str | None,
    device: str,
    timeout_s: float,
    folder: str | None = None,
    generate: bool = False,
) -> Subject:
    """The workload may be given by its uuid. The default is the definition's first."""
    name = solution.definition
    if not (gpu := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)):
        raise InputError(f'device "{device}": this needs one GPU; write cuda or cuda:N')
    if not 0 < timeout_s <= _LONGEST_S:
        raise InputError(f"timeout: should be a number of seconds over 0, not {timeout_s}")
    if name not in dataset.definitions:
        raise InputError(f'{dataset.root} has no definition "{name}"; name another dataset')
    if not isinstance(workload, Workload):
        workload = workloads_named(dataset, name, [workload] if workload else None)[0].workload
    alone = TraceSet(
        dataset.root,
        {name: dataset.definitions[name]},
        {name: [_with_line_numbers(solution)]},
        {name: [Trace(definition=name, workload=workload)]},
    )
    config = BenchmarkConfig(generate_inputs=generate, devices=[device])
    with closing(Coordinator(config)) as coordinator:  # it starts only if the reference must run
        (job,) = select(alone, config, 0, coordinator.derive)
    if isinstance(job, Skip):
        raise InputError(f"workload {workload.uuid}: {job.reason}")
    return Subject(job, int(gpu[1] or 0), timeout_s, Path(folder) if folder else None)


def workloads_named(dataset: TraceSet, definition: str, uuids: Sequence[str] | None) -> list[Trace]:
    """All of them, if none is named."""
    by_uuid = {trace.workload.uuid: trace for trace in dataset.workloads.get(definition, ())}
    if not by_uuid:
        raise InputError(f'"{definition}" has no workloads; add some to workloads/')
    for uuid in uuids or ():
        if uuid not in by_uuid:
            known = ", ".join(list(by_uuid)[:5])
            raise InputError(f'"{definition}" has no workload "{uuid}"; name one such as {known}')
    return [by_uuid[uuid] for uuid in dict.fromkeys(uuids or by_uuid)]


def _with_line_numbers(solution: Solution) -> Solution:
    """The flag changes no instruction."""
    if not any(source.path.endswith(".cu") for source in solution.sources):
        return solution
    options = solution.spec.compile_options or CompileOptions()
    options = options.model_copy(update={"cuda_cflags": [*options.cuda_cflags, "-lineinfo"]})
    spec = solution.spec.model_copy(update={"compile_options": options})
    return solution.model_copy(update={"spec": spec})


class Errand(Message):
    """For the observed process."""

    job: Job
    profiled: bool
    caller: int
    """The process that it must not outlive."""


class Ending(Message):
    """From the observed process. With no field set, the call was made."""

    failure: str | None = None
    unavailable: str | None = None


@dataclass(frozen=True)
class Observed:
    failure: str | None
    """Why the call did not finish."""
    printed: str


def find_program(named: str, product: str) -> str:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    places = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
    if found := shutil.which(named, path=os.pathsep.join(places)):
        return str(Path(found).absolute())
    raise UnavailableError(f"{named} was not found; install {product}, or give its path")


@contextlib.contextmanager
def prepared(subject: Subject) -> Iterator[Subject]:
    """Built, with a folder of its own, and with the GPU held against every measurement."""
    solution, architecture = subject.job.solution, local_architecture()
    if architecture is None:
        raise UnavailableError("this needs an NVIDIA GPU, and none was found")
    try:
        gpu_uuid(subject.gpu)
    except DriverError:
        raise UnavailableError(f"there is no GPU cuda:{subject.gpu}; choose another") from None
    needs.check_device(solution, on_gpu=True)
    if needs.is_compiled(solution):
        library_of(
            solution, architecture, subject.job.settings.timeout_seconds, subject.job.settings.build
        )
    with (
        tempfile.TemporaryDirectory(prefix="kernelgauge-", dir=subject.folder) as folder,
        device_lock(subject.gpu),
    ):
        yield replace(subject, folder=Path(folder).absolute(), given_up=threading.Event())


def observe(
    subject: Subject,
    tool: Sequence[str],
    label: str,
    profiled: bool = False,
    environment: Mapping[str, str] | None = None,
) -> Observed:
    """The tool starts in the prepared subject's folder, where its files can be named by `label`."""
    assert subject.folder is not None, "it is prepared first"
    errand, ending = (subject.folder / f"{label}.{part}" for part in ("errand", "ending"))
    errand.write_bytes(
        Errand(job=subject.job, profiled=profiled, caller=os.getpid()).model_dump_json().encode()
    )
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    variables = {
        "CUDA_VISIBLE_DEVICES": listed.split(",")[subject.gpu] if listed else str(subject.gpu),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "TRITON_INTERPRET": "0",
    }
    command = [*tool, sys.executable, "-m", _OBSERVED_MODULE, str(errand), str(ending)]
    status, printed = _run(command, for_solutions() | variables | dict(environment or {}), subject)
    if status is None:
        late = f"did not finish within {subject.timeout_s:g} s"
        return Observed(f"{late}; raise the timeout, or choose a smaller workload", printed)
    if not ending.is_file():
        last = printed.strip().rpartition("\n")[2]
        return Observed(f"its process ended early, with status {status}: {last}", printed)
    told = Ending.model_validate_json(ending.read_bytes())
    if told.unavailable:
        raise UnavailableError(told.unavailable)
    return Observed(told.failure, printed)


def _run(
    command: Sequence[str], environment: Mapping[str, str], subject: Subject
) -> tuple[int | None, str]:
    """The exit status, or None if the time ran out, and what it printed."""
    output, (reading, writing) = Output(), os.pipe()

    def drain() -> None:
        with os.fdopen(reading, "rb", buffering=0) as pipe:
            while data := pipe.read(1 << 16):
                output.add(data)

    reader = threading.Thread(target=drain, daemon=True)
    reader.start()
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=writing,
            stderr=writing,
            cwd=subject.folder,
            env=environment,
            start_new_session=True,
        )
    finally:
        os.close(writing)
    try:
        deadline = time.monotonic() + subject.timeout_s
        while (status := process.poll()) is None and time.monotonic() < deadline:
            if subject.given_up.wait(_POLL_S):
                break
    finally:
        _end(process)
    reader.join(_LAST_OUTPUT_S)
    return status, output.take()


def _end(process: "subprocess.Popen[bytes]") -> None:
    descendants = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()

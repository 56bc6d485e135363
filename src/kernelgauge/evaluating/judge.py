"""The judge: one process per device that makes inputs, runs references and decides.

It never imports a solution's code, and expected outputs never leave it.
"""

import socket
import traceback

import torch

from kernelgauge.building.builder import check_language
from kernelgauge.building.python import describe
from kernelgauge.checking.layout import lay_out
from kernelgauge.errors import InputError, KernelgaugeError, UnavailableError
from kernelgauge.evaluating import schedule
from kernelgauge.evaluating.arena import Arena
from kernelgauge.evaluating.case import Case
from kernelgauge.evaluating.channel import Channel
from kernelgauge.evaluating.devices import (
    claim_device,
    environment_of,
    free_bytes,
    is_broken,
    is_out_of_memory,
)
from kernelgauge.evaluating.messages import Build, Hello, Job, Order, Report
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.evaluating.results import evaluation_of
from kernelgauge.evaluating.roster import Roster
from kernelgauge.evaluating.trial import Trial
from kernelgauge.formats import Measurement
from kernelgauge.timing.locking import device_lock

_CASES_SHARE = 4  # of the device's free memory, as a divisor
_ARENA_SHARE = 32
_BYTES_PER_SPARE = 16 << 30  # a context takes about half a gigabyte
_MOST_SPARES = 8
_MOST_HOST_BYTES = 16 << 30
# Four sets, the arena, and the candidate's frame at two addresses.
_FEWEST_FRAMES = 7


def serve(channel: Channel, descriptors: list[int]) -> None:
    try:
        judge = _Judge(channel, socket.socket(fileno=descriptors[0]))
    except (KernelgaugeError, RuntimeError) as error:
        channel.send(Report(skipped=describe(error), spent=True))
        return
    channel.send(Report(hello=judge.hello))
    while True:
        channel.send(judge.report_on(channel.receive(Job)))


class _Judge:
    def __init__(self, channel: Channel, requests: socket.socket) -> None:
        self._channel = channel
        self._device = claim_device()
        free = self._free_bytes = free_bytes(self._device)
        if self._device.type == "cpu":
            free = min(free, _MOST_HOST_BYTES)
        self.hello = Hello(
            environment=environment_of(self._device), budget_bytes=free // _CASES_SHARE
        )
        self._arena = Arena(self._device, free // _ARENA_SHARE // 4096 * 4096)
        self._cases: dict[object, Case] = {}
        self._faults: dict[object, str] = {}
        self._roster = Roster(
            requests, self._arena, min(max(1, free // _BYTES_PER_SPARE), _MOST_SPARES)
        )
        self._built: object = None
        self._build_failure: tuple[Rejection, str] | None = None

    def report_on(self, job: Job) -> Report:
        self._channel.send(Report(stage="waiting"))
        try:
            check_language(job.solution, on_gpu=self._device.type == "cuda")
            if job.case_key in self._faults:
                raise InputError(self._faults[job.case_key])
            with device_lock(self._device.index):
                return self._evaluate(job)
        except KernelgaugeError as error:
            return Report(skipped=str(error), spent=is_broken(self._device))
        except (RuntimeError, MemoryError, OSError) as error:
            remedy = "; free memory on the device" if is_out_of_memory(error) else ""
            traceback.print_exc()
            return Report(skipped=f"the judge failed: {describe(error)}{remedy}", spent=True)
        finally:
            if not job.keep_case:
                self._cases.pop(job.case_key, None)
                self._faults.pop(job.case_key, None)

    def _evaluate(self, job: Job) -> Report:
        trial = None
        try:
            try:
                trial = self._prepare(job)
                measurement = trial.run()
            except (Rejection, UnavailableError) as error:
                if not self._may_be_crowded_out(error):
                    raise
                self._roster.dismiss(spares_too=True)
                self._release_memory(keep=job.case_key)
                trial = self._prepare(job)
                measurement = trial.run()
        except Rejection as rejection:
            log = self._take_output()
            if rejection.spoils_process:
                self._roster.dismiss()
            if trial is None:  # it would fail to build for every workload alike
                rejection, log = self._build_failure = self._build_failure or (rejection, log)
            return self._report(job, trial, rejection, log)
        except UnavailableError:
            self._roster.dismiss()
            raise
        log = self._take_output()
        return self._report(job, trial, measurement, log)

    def _prepare(self, job: Job) -> Trial:
        frame_bytes = lay_out(job.definition, job.workload.axes, ()).size
        if _FEWEST_FRAMES * frame_bytes > self._free_bytes:
            raise InputError(
                "the workload does not fit in the device's memory: checking needs "
                f"{_FEWEST_FRAMES} copies of its {frame_bytes / 1e9:.1f} GB, and "
                f"{self._free_bytes / 1e9:.1f} GB are free; use a smaller workload"
            )
        # A kept copy of a constant belongs to one workload.
        if job.isolated or job.settings.constants or self._built != _build_key(job):
            self._roster.retire()
        if self._built != _build_key(job):
            self._built, self._build_failure = _build_key(job), None
        if self._build_failure:
            raise self._build_failure[0]
        self._channel.send(Report(stage="solution"))
        if not self._arena.holds(frame_bytes):
            self._roster.dismiss(spares_too=True)
            self._arena.grow(frame_bytes)
        is_built = self._roster.current is not None
        remote = self._roster.current or self._roster.hire()
        remote.allow(job.settings.timeout_seconds)
        if not is_built:
            build = Build(definition=job.definition, solution=job.solution, settings=job.settings)
            remote.ask(Order(build=build))
        case = self._cases.get(job.case_key)
        if case is None:
            self._roster.settle()
            remote.pause()
            try:
                case = self._new_case(job, frame_bytes)
            finally:
                remote.pause(False)
        return Trial(job, case, self._roster, self._arena)

    def _new_case(self, job: Job, frame_bytes: int) -> Case:
        self._channel.send(Report(stage="reference"))
        budget = self.hello.budget_bytes
        room = budget - schedule.case_bytes(frame_bytes, budget)
        while self._cases and sum(case.bytes for case in self._cases.values()) > room:
            del self._cases[next(iter(self._cases))]
        if self._device.type == "cuda" and torch.cuda.memory_reserved() > 2 * budget:
            torch.cuda.empty_cache()
        try:
            case = Case(job, self._device, budget, self._arena.capacity(frame_bytes))
        except UnavailableError:
            raise
        except (Exception, SystemExit) as error:
            fault = self._faults[job.case_key] = _blame_workload(error)
            raise InputError(fault) from error
        self._cases[job.case_key] = case
        self._channel.send(Report(stage="solution"))
        return case

    def _may_be_crowded_out(self, error: Exception) -> bool:
        """Whether memory ran out that the judge can give back, so that a second try is fair."""
        short = getattr(error, "cause", None) == "out_of_memory" or "free memory" in str(error)
        held = sum(case.bytes for case in self._cases.values())
        if self._device.type == "cuda":
            held = torch.cuda.memory_reserved()
        return short and held > self.hello.budget_bytes // 16

    def _release_memory(self, keep: object) -> None:
        self._cases = {key: case for key, case in self._cases.items() if key == keep}
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _take_output(self) -> str:
        return self._roster.current.process.take_output() if self._roster.current else ""

    def _report(
        self, job: Job, trial: Trial | None, outcome: Measurement | Rejection, log: str
    ) -> Report:
        case = self._cases.get(job.case_key)
        reference = case.reference if case and trial else None
        return Report(
            evaluation=evaluation_of(job, self.hello.environment, trial, outcome, reference, log)
        )


def _build_key(job: Job) -> object:
    return (job.definition_hash, job.solution.name, job.solution_hash, job.settings, job.seed)


def _blame_workload(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    if is_out_of_memory(error):
        return f"the workload does not fit in the device's memory ({describe(error)})"
    words = str(error) if isinstance(error, KernelgaugeError | Rejection) else describe(error)
    return f"reference: {words}; fix the definition or the workload"

"""The local executor: a judge on each of this machine's devices."""

import os
import queue
import threading
from collections.abc import Iterator, Sequence

from kernelgauge.errors import InputError, UnavailableError
from kernelgauge.evaluating.ahead import Compiler
from kernelgauge.evaluating.dispatch import Dispatcher
from kernelgauge.evaluating.messages import Census, Derive, Derived, Hello, Job, Report
from kernelgauge.evaluating.plan import Skip
from kernelgauge.evaluating.processes import Child, Ended, ForkServer
from kernelgauge.formats import Definition, SupportedLanguages, Trace

_START_S = 600  # importing torch from a cold network disk takes minutes
_JUDGING_S = 600


class LocalExecutor:
    """Keeps its processes warm from one `run` to the next, until `close`."""

    def __init__(self) -> None:
        self._server = ForkServer()
        self._judges: list[_Judge] = []
        self.close = self._server.close

    def start(self, devices: Sequence[str] | None, jobs: Sequence[Job]) -> list[Hello]:
        if not self._judges:
            self._judges = [_Judge(self._server, *device) for device in self._find(devices)]
        if any(job.solution.spec.language is SupportedLanguages.TRITON for job in jobs):
            self._server.preload("triton")
        return [judge.hello() for judge in self._judges]

    def run(self, jobs: Sequence[Job], stay_warm: bool) -> Iterator[Trace | Skip]:
        """Yields each result as it finishes. If that is cut short, the executor must be closed."""
        hellos = [judge.hello() for judge in self._judges]
        budget_bytes = min(hello.budget_bytes for hello in hellos)
        dispatcher = Dispatcher(jobs, len(hellos), budget_bytes, stay_warm)
        compiler = Compiler(self._server.requests, jobs, hellos, dispatcher.wake)
        results: queue.SimpleQueue[Trace | Skip | Exception] = queue.SimpleQueue()

        def work(number: int) -> None:
            try:
                while stint := dispatcher.next_stint(number, compiler.is_ready):
                    for job in stint:
                        job.compiled = compiler.outcome(job)
                        results.put(self._judges[number].evaluate(job))
            except Exception as error:  # noqa: BLE001 - raised again below
                results.put(error)

        for number in range(len(self._judges)):
            threading.Thread(target=work, args=[number], daemon=True).start()
        try:
            for _ in jobs:
                result = results.get()
                if isinstance(result, Exception):
                    raise result
                yield result
        finally:
            dispatcher.cancel()
            compiler.cancel()

    def derive(self, name: str, source: str, limit_s: float) -> Definition:
        """The definition that a file with `run` and `get_inputs` stands for. Needs `start`."""
        visible = {"CUDA_VISIBLE_DEVICES": self._judges[0].visible}
        child = Child(self._server.requests, "deriver", visible)
        try:
            child.send(Derive(name=name, source=source))
            derived = child.receive(Derived, None)
            derived = derived if derived.problem else child.receive(Derived, limit_s)
        except (Ended, TimeoutError) as error:
            derived = Derived(problem=f"its process {str(error) or 'ran out of time'}")
        finally:
            child.close()
        if derived.definition is None:
            raise InputError(derived.problem)
        return derived.definition

    def _find(self, devices: Sequence[str] | None) -> list[tuple[str, str]]:
        """Each device's name, and the CUDA_VISIBLE_DEVICES that leaves only it."""
        gpus = 0
        if devices is None or any(device.startswith("cuda") for device in devices):
            census = Child(self._server.requests, "census")
            try:
                gpus = census.receive(Census, _START_S).gpus
            except (Ended, TimeoutError):
                raise UnavailableError(
                    f"torch could not count the GPUs; choose the device cpu\n{census.take_output()}"
                ) from None
            finally:
                census.close()
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = listed.split(",") if listed else [str(gpu) for gpu in range(gpus)]
        found = {}
        for device in devices or ["cuda" if gpus else "cpu"]:
            kind, _, index = device.partition(":")
            if kind == "cpu":
                found[device] = ""
            elif int(index or 0) < gpus:
                chosen = [int(index)] if index else range(gpus)
                found |= {f"cuda:{gpu}": visible[gpu].strip() for gpu in chosen}
            else:
                remedy = f"choose cuda:0 to cuda:{gpus - 1}" if gpus else "choose cpu"
                raise UnavailableError(f'device "{device}": torch sees {gpus} GPUs; {remedy}')
        return list(found.items())


class _Judge:
    """The coordinator's handle on a judge's process, which it replaces when that is lost."""

    def __init__(self, server: ForkServer, device: str, visible: str) -> None:
        self._server, self._device, self.visible = server, device, visible
        self._fatal: dict[object, str] = {}
        self._hello: Hello | None = None
        self._start()

    def hello(self) -> Hello:
        if self._hello is None:
            try:
                report = self._process.receive(Report, None)  # it may wait for the device's lock
            except Ended as ended:
                report = Report(skipped=f"it {ended}\n{self._process.take_output()}".strip())
            if report.hello is None:
                raise UnavailableError(
                    f"{self._device} can't be used ({report.skipped}); choose another device"
                )
            self._hello = report.hello
        return self._hello

    def evaluate(self, job: Job) -> Trace | Skip:
        report = Report(skipped=self._fatal.get(job.case_key))
        if report.skipped is None:
            report = self._ask(job)
        if report.spent:
            self._process.close()
            self._start()
        if report.resend:
            return self.evaluate(job)
        name, workload, solution = job.definition.name, job.workload, job.solution.name
        if report.evaluation is None:
            return Skip(name, workload, solution, report.skipped or "")
        return Trace(
            definition=name, workload=workload, solution=solution, evaluation=report.evaluation
        )

    def _start(self) -> None:
        requests, visible = self._server.requests, {"CUDA_VISIBLE_DEVICES": self.visible}
        self._process = Child(requests, "judge", visible, [requests.fileno()])
        self._hello = None

    def _ask(self, job: Job) -> Report:
        self.hello()
        limit_s = job.settings.timeout_seconds
        limits = {"waiting": None, "reference": 2 * limit_s + 10, "solution": limit_s + _JUDGING_S}
        report = Report(stage="waiting")
        self._process.send(job)
        try:
            while report.stage != "done":
                report = self._process.receive(Report, limits[report.stage])
        except (Ended, TimeoutError) as error:
            fate = str(error) or f"did not finish within {limits[report.stage]:g} s"
            if report.stage != "reference":
                last = self._process.last_words()
                return Report(skipped=f"the judge {fate}; run it again. {last}".strip(), spent=True)
            reason = f"reference: its process {fate}; fix the definition, or raise the timeout"
            report = Report(skipped=reason, spent=True)
            self._fatal[job.case_key] = reason
        self._process.take_output()
        return report

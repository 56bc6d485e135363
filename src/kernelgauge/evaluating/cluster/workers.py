"""The coordinator's side: an actor for each GPU of each live node, and the calls to it."""

import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelgauge import __version__
from kernelgauge.dataset.blobs import blob_path, file_hash
from kernelgauge.errors import InputError, KernelgaugeError, UnavailableError
from kernelgauge.evaluating.cluster.actor import Actor
from kernelgauge.evaluating.cluster.joining import connection
from kernelgauge.evaluating.messages import (
    Assignment,
    Compile,
    Compiled,
    Derive,
    Derived,
    Hello,
    Job,
    Report,
)
from kernelgauge.evaluating.processes.children import Lost
from kernelgauge.formats import SafetensorsInput

_log = logging.getLogger(__name__)
_PIECE_BYTES = 1 << 24
_QUIET_START_S = 60
_MOST_BUILDS = 64


class RayCluster:
    patience_s: float | None = 60

    def __init__(self, address: str | None, devices: Sequence[str] | None) -> None:
        if devices is not None and set(devices) not in ({"cpu"}, {"cuda"}):
            raise InputError("Ray chooses the devices; name only cpu or cuda, without a number")
        self._on_gpus = None if devices is None else "cuda" in devices
        self._workers: dict[tuple[str, int], RayWorker] = {}
        self._lock, self._is_closed, self._stack = threading.RLock(), False, ExitStack()
        self._stack.enter_context(connection(address))
        self._calls = _Calls()

    def new_workers(self) -> list["RayWorker"]:
        with self._lock:
            if self._is_closed:
                return []
            nodes = _live_nodes()
            gpus = sum(node["Resources"].get("GPU", 0) for node in nodes)
            if self._on_gpus and not (gpus or self._workers):
                raise UnavailableError("the Ray cluster has no GPU; add a node, or choose cpu")
            self._on_gpus = bool(gpus) if self._on_gpus is None else self._on_gpus
            new = {}
            for node in nodes:
                has = node["Resources"]
                for number in range(int(has.get("GPU", 0)) if self._on_gpus else "CPU" in has):
                    old = self._workers.get(slot := (node["NodeID"], number))
                    if old is None or old.is_replaceable:
                        new[slot] = RayWorker(self._calls, node, number if self._on_gpus else None)
            self._workers |= new
            return list(new.values())

    def preload(self, package: str) -> None:
        """An actor on a GPU has Triton loaded from its start."""

    def close(self) -> None:
        with self._lock, self._stack:
            if not self._is_closed:
                self._is_closed = True
                self._calls.refuse()
                for worker in self._workers.values():
                    worker.end()
                self._calls.wait()


def _live_nodes() -> list[dict[str, Any]]:
    try:
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
    except (RayError, ConnectionError) as error:
        raise UnavailableError(f"Ray's head does not answer ({error}); start it again") from None
    return [node for node in nodes if node["Alive"]]


class _Calls:
    """Counts the threads that are inside Ray. A call after its shutdown would start Ray anew."""

    def __init__(self) -> None:
        self._changed, self._inside, self._is_open = threading.Condition(), 0, True

    def __enter__(self) -> None:
        with self._changed:
            if not self._is_open:
                raise Lost("Ray was left")
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._inside -= 1
            self._changed.notify_all()

    def refuse(self) -> None:
        with self._changed:
            self._is_open = False

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._inside, _QUIET_START_S)


class RayWorker:
    def __init__(self, calls: _Calls, node: Mapping[str, Any], gpu: int | None) -> None:
        self.host, self.build_slots, self.is_replaceable = str(node["NodeID"]), 1, False
        device = "cpu" if gpu is None else f"cuda:{gpu}"
        self.name = f"{node['NodeManagerAddress']}/{self.host[:6]}/{device}"
        self._calls, self._on_gpu, self._has_worked = calls, gpu is not None, False
        options = {
            "num_gpus": int(self._on_gpu),
            "num_cpus": 0 if self._on_gpu else node["Resources"]["CPU"],  # timing needs them all
            "max_concurrency": _MOST_BUILDS + 2,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(self.host, soft=False),
        }
        self._actor: Any = ray.remote(Actor).options(**options).remote()

    def hello(self) -> Hello:
        notice = threading.Timer(
            _QUIET_START_S, _log.warning, ["still waiting for Ray to free %s", self.name]
        )
        notice.daemon = True
        notice.start()
        try:
            started: tuple[Hello, int] = self._call("start", self.name, self._on_gpu, __version__)
        except Lost as error:
            remedy = "; install kernelgauge there" * ("No module named" in str(error))
            raise UnavailableError(f"{self.name} did not start ({error}){remedy}") from None
        finally:
            notice.cancel()
        hello, slots = started
        self.build_slots, self._has_worked = min(slots, _MOST_BUILDS), True
        return hello

    def ping(self) -> None:
        self._call("ping")

    def compile(self, order: Compile) -> Compiled:
        compiled: Compiled = self._call("compile", order)
        return compiled

    def evaluate(self, assignment: Assignment) -> Report:
        try:
            job = self._with_blobs_sent(assignment.job)
        except Lost:
            raise
        except (KernelgaugeError, OSError) as error:
            return Report(skipped=f"its blobs could not be sent to {self.name}: {error}")
        report: Report = self._call("evaluate", assignment.model_copy(update={"job": job}))
        return report

    def derive(self, order: Derive, limit_s: float) -> Derived:
        derived: Derived = self._call("derive", order, limit_s)
        return derived

    def end(self) -> None:
        ray.kill(self._actor)

    def _with_blobs_sent(self, job: Job) -> Job:
        """The job, with each blob at its place on the node."""
        inputs = dict(job.workload.inputs)
        for name, source in job.workload.inputs.items():
            if isinstance(source, SafetensorsInput):
                there = self._send(blob_path(job.root, name, source))
                inputs[name] = source.model_copy(update={"path": there})
        workload = job.workload.model_copy(update={"inputs": inputs})
        return job.model_copy(update={"workload": workload, "root": None})

    def _send(self, path: Path) -> str:
        key = file_hash(path)[:32]
        if found := self._call("find_blob", key):
            return str(found)
        with path.open("rb") as file:
            self._call("add_piece", file.read(_PIECE_BYTES), True)
            while piece := file.read(_PIECE_BYTES):
                self._call("add_piece", piece, False)
        if file_hash(path)[:32] != key:
            raise InputError(f"{path} changed meanwhile; run it again")
        return str(self._call("keep_blob", key))

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._calls:
            try:
                return ray.get(getattr(self._actor, method).remote(*arguments))
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else None
                if isinstance(cause, KernelgaugeError) and not isinstance(cause, Lost):
                    raise cause from None
                self.end()
                self.is_replaceable = self._has_worked
                raise Lost(str(cause or error).strip().rpartition("\n")[2].strip()) from None

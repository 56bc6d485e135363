"""What an evaluation needs from a device."""

import ctypes
import importlib.metadata
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

import torch

from kernelgauge.backends.signals import OPEN, QUEUED, Signals, memory_file
from kernelgauge.formats import Cache, Clock, Environment
from kernelgauge.timing.driver import hardware_name
from kernelgauge.timing.locking import device_lock
from kernelgauge.timing.measuring import sampler_for
from kernelgauge.timing.sampling import Sampler

Block = tuple[int, int, int]
"""A target's address, a source's address and a size in bytes. A source below `BYTE_VALUES` is no
address, but the value of every byte."""
BYTE_VALUES = 256
NO_IPC = "the device's memory can't be opened from another process"
PROBE_S, LONGEST_STALL_S = 0.03, 0.001

Copy = Callable[[int, int, int], object]
"""Takes a target's address, a source's and a size, and copies after the work queued so far."""


class Backend(ABC):
    """One device, as a judge and its candidates use it."""

    device: torch.device
    handover_slack_ns = 300_000
    """How much longer a short call may take when another process starts it and times it."""
    shares_own_memory = True
    """Otherwise kernels are slower on shared memory, and can't be timed there."""
    can_park = False
    """Whether a candidate can be kept from the device while it compiles."""
    shares_a_core = False
    """Whether the judge and a candidate take turns on one core of the host, to keep it fast."""

    @classmethod
    @abstractmethod
    def find(cls, name: str) -> dict[str, str]:
        """The devices that a name such as "cuda" or "cuda:1" stands for, each with the value of
        its kind's selector. Raises UnavailableError if there are none.
        """

    @abstractmethod
    def claim(self) -> None:
        """Set this process up for the device. Raises UnavailableError if it can't be used."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def release_memory(self, beyond_bytes: int = 0) -> None:
        """Give back what this process has freed but still holds, if it may hold more than this."""

    @abstractmethod
    def share(self, descriptor: int, size: int) -> tuple[torch.Tensor, str]:
        """Bytes that other processes can open, and the handle for that. Frees those shared before.

        `descriptor` is a memory file that those processes have too.
        """

    @abstractmethod
    def open_shared(self, descriptor: int, handle: str) -> int:
        """The address of another process's shared bytes, valid until this process ends."""

    @abstractmethod
    def copier(self) -> Copy:
        """For the current stream. It runs beside a solution, and must call none of torch."""

    @abstractmethod
    def fill(self, blocks: Sequence[Block]) -> None:
        """Copy each source to its target. No target overlaps another block."""

    @abstractmethod
    def verify(self, blocks: Sequence[Block]) -> list[bool]:
        """Whether each target differs from its source, which must be an address."""

    def avoid_ipc(self) -> bool:
        """After `open_shared` has raised NO_IPC. Returns whether `share` has another way."""
        return False

    def bytes_at(self, address: int, size: int) -> torch.Tensor:
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)

    @contextmanager
    def held(self, signals: Signals) -> Iterator[None]:
        """The work within begins only once the judge has set OPEN, and is over on exit."""
        signals.words[QUEUED] = 1
        while not signals.words[OPEN]:
            time.sleep(1e-5)
        yield

    @contextmanager
    def handing_over(
        self, signals: Signals, inputs: Block, evicts: bool, samples: Sequence[Block]
    ) -> Iterator[list[int]]:
        """Copies the inputs, lets another process's held work run, and then copies the samples.

        Wait for that process inside the block. On exit the list has two times in ns: for writing
        the inputs, and for the held work with the samples.
        """
        elapsed, started_ns = list[int](), time.perf_counter_ns()
        self.fill([inputs])
        opened_ns = time.perf_counter_ns()
        signals.words[OPEN] = 1
        yield elapsed
        self.fill(samples)
        elapsed += opened_ns - started_ns, time.perf_counter_ns() - opened_ns

    def lend(self, address: int) -> tuple[str, int] | None:
        """A handle to the allocation at this address, and the offset in it, if it can be shared."""
        return None

    @contextmanager
    def borrowed(self, handle: str) -> Iterator[range]:
        """Maps another process's allocation and yields its addresses: none for a bad handle."""
        yield range(0)

    def usable_bytes(self) -> int:
        """The memory that a judge plans with."""
        return self.free_bytes()

    @contextmanager
    def watching_memory(self) -> Iterator[list[int]]:
        """On exit, the list has the peak of the bytes that torch handed out, if that is known."""
        yield []

    def environment(self) -> Environment:
        libs = {"torch": str(torch.__version__)}
        for package in ("triton", "tilelang"):
            for installed in importlib.metadata.distributions(name=package):
                libs.setdefault(package, installed.version)
        return Environment(hardware=hardware_name(self.device.index), libs=libs)

    def gpu_properties(self) -> dict[str, int | str]:
        """As torch names them. Empty unless solutions can be precompiled for the device."""
        return {}

    def lock(self) -> AbstractContextManager[None]:
        return device_lock(self.device.index)

    def sampler(self, clock: Clock | Literal["auto"], cache: Cache) -> Sampler:
        return sampler_for(self.device.index, clock, cache)

    def warm_up(self) -> None:  # noqa: B027 - optional
        """In a candidate, pay what every first use costs before any solution is loaded."""

    def load_compilers(self) -> None:  # noqa: B027 - optional
        """Likewise, for the kernel compilers that have been imported."""

    def synchronize(self) -> None:  # noqa: B027 - optional
        """Wait for all work on the device."""

    def is_quiet(self, seconds: float = PROBE_S) -> bool:
        """Whether no other process's work takes turns with ours for this long."""
        probe = torch.zeros(1, device=self.device)

        def step_s() -> float:
            started = time.perf_counter()
            probe.add_(1).item()
            return time.perf_counter() - started

        step_s()
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            if step_s() > LONGEST_STALL_S:
                return False
        return True

    def is_broken(self) -> bool:
        """Whether an earlier fault makes all later work on the device fail in this process."""
        return False

    def state(self) -> dict[str, object]:
        """By name, what a solution could leave changed for the next one in this process."""
        return {}

    def generators(self) -> list[torch.Generator]:
        """Those that torch's operators draw from by default."""
        return [torch.default_generator]

    def seed(self, seed: int) -> None:
        for generator in self.generators():
            generator.manual_seed(seed)


class Arena:
    """The memory that a judge shares with its candidates. It holds no expected outputs."""

    def __init__(self, backend: Backend, usual_bytes: int) -> None:
        self._backend, self._usual_bytes = backend, usual_bytes
        self._memory = torch.empty(0, dtype=torch.uint8, device=backend.device)
        self.handle = ""
        self.descriptor, self.signals = memory_file(), Signals()

    @property
    def size(self) -> int:
        return len(self._memory)

    def suits(self, buffer_bytes: int) -> bool:
        """Whether it holds such a buffer, and is not still sized for a far larger one."""
        return buffer_bytes <= len(self._memory) <= 2 * max(buffer_bytes, self._usual_bytes)

    def capacity(self, buffer_bytes: int) -> int:
        return max(1, self._usual_bytes // buffer_bytes)

    def resize(self, buffer_bytes: int) -> None:
        """Make room for a buffer of this size. No candidate may have the arena open."""
        size, self._memory = max(buffer_bytes, self._usual_bytes), self._memory.new_empty(0)
        self._memory, self.handle = self._backend.share(self.descriptor, size)

    def buffers(self, count: int, buffer_bytes: int) -> torch.Tensor:
        return self._memory[: count * buffer_bytes].view(count, buffer_bytes)


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError | OSError) and any(w in str(error).lower() for w in words)
    )


def mixes_devices(error: BaseException) -> bool:
    """Whether an operator got tensors on an accelerator and on the CPU."""
    return isinstance(error, RuntimeError) and all(w in str(error) for w in ("device", "cpu"))

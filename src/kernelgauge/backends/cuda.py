"""An NVIDIA GPU. One kernel fills or verifies a whole batch.

Memory is shared by CUDA IPC. Where that fails, as under WSL2, it is the host's, pinned.
"""

import array
import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

import torch

from kernelgauge.backends import is_triton_interpreted
from kernelgauge.backends.base import LONGEST_STALL_S, NO_IPC, PROBE_S, Backend, Block, Copy
from kernelgauge.backends.signals import DONE, OPEN, QUEUED, WORD_BYTES, Signals
from kernelgauge.errors import UnavailableError
from kernelgauge.formats import Environment
from kernelgauge.timing.driver import (
    DriverError,
    Kernel,
    check,
    cuda,
    current_stream,
    elapsed_ms,
    on_gpu,
)
from kernelgauge.timing.instruments import instruments_of
from kernelgauge.timing.sampling import Call, Gating

_HANDLE_BYTES = 64
_PINNED = "pinned "
_THREADS = 256
_PAGE_BYTES = 2 << 20
_GATE_NS = 20_000_000
_LEAST_PREEMPTION_NS = 50_000  # for switching to another context and back
_BYTES_PER_THREAD_BLOCK = 1 << 16
_MOST_THREAD_BLOCKS, _FEWEST_PER_ROW = 1 << 15, 8


class CudaBackend(Backend):
    device = torch.device("cuda", 0)
    handover_slack_ns = 3000
    can_park = True
    shares_a_core = True

    def __init__(self) -> None:
        self._sharing = contextlib.ExitStack()
        # Apart from `_sharing`, since resizing the arena would unpin the signals' page with it.
        self._signalling = contextlib.ExitStack()

    @classmethod
    def find(cls, name: str) -> dict[str, str]:
        count = torch.cuda.device_count() if torch.version.cuda else 0
        index = name.partition(":")[2]
        if int(index or 0) >= count:
            remedy = f"choose cuda:0 to cuda:{count - 1}" if count else "choose cpu"
            raise UnavailableError(f'device "{name}": torch sees {count} GPUs; {remedy}')
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = listed.split(",") if listed else [str(gpu) for gpu in range(count)]
        chosen = [int(index)] if index else range(count)
        return {f"cuda:{gpu}": visible[gpu].strip() for gpu in chosen}

    def claim(self) -> None:
        if is_triton_interpreted():
            raise UnavailableError(
                "with TRITON_INTERPRET set, Triton's kernels would not run on it, so unset that"
            )
        self.synchronize()  # creates the context

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def release_memory(self, beyond_bytes: int = 0) -> None:
        if not beyond_bytes or torch.cuda.memory_reserved() > beyond_bytes:
            torch.cuda.empty_cache()

    def share(self, descriptor: int, size: int) -> tuple[torch.Tensor, str]:
        # Not from torch's allocator: a handle to its block would share what else the block holds.
        self._sharing.close()
        if self.shares_own_memory:
            address = int(check(cuda().cuMemAlloc(-(-size // _PAGE_BYTES) * _PAGE_BYTES)))
            self._sharing.callback(lambda: check(cuda().cuMemFree(address)))
            status, shared = cuda().cuIpcGetMemHandle(address)
            if status and self.avoid_ipc():
                return self.share(descriptor, size)
            handle = _text_of(shared)
        else:
            os.ftruncate(descriptor, max(size, os.fstat(descriptor).st_size))
            address, handle = _pin(descriptor, size, self._sharing), f"{_PINNED}{size}"
        return self.bytes_at(address, size), handle

    def bytes_at(self, address: int, size: int) -> torch.Tensor:
        facts = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=facts), device=self.device)

    def open_shared(self, descriptor: int, handle: str) -> int:
        if handle.startswith(_PINNED):
            return _pin(descriptor, int(handle.removeprefix(_PINNED)), self._sharing)
        try:
            return _open(handle)
        except DriverError as error:
            raise UnavailableError(f"{NO_IPC}: {error}") from None

    def avoid_ipc(self) -> bool:
        had_ipc, self.shares_own_memory = self.shares_own_memory, False
        return had_ipc

    def copier(self) -> Copy:
        copy, stream = cuda().cuMemcpyDtoDAsync, cuda().CUstream(current_stream(0))
        return lambda target, source, size: check(copy(target, source, size, stream))

    def fill(self, blocks: Sequence[Block]) -> None:
        if blocks:
            self._launcher(blocks, compares=False)()

    def verify(self, blocks: Sequence[Block]) -> list[bool]:
        table = self._launcher(blocks, compares=True)().tolist() if blocks else []
        return [bool(differs) for differs in table[3 * len(blocks) :]]

    @contextlib.contextmanager
    def held(self, signals: Signals) -> Iterator[None]:
        """A stream that waits for a word, unlike a kernel that does, leaves the GPU to others."""
        api, stream = cuda(), cuda().CUstream(current_stream(0))
        opened, done = self._words_of(signals)
        check(api.cuStreamWaitValue32(stream, opened, 1, 0))
        # Without a kernel the GPU would not switch contexts, and the hand-over would cost less.
        instruments_of(0).begin(stream)
        try:
            yield
            check(api.cuStreamWriteValue32(stream, done, 1, 0))
        finally:
            signals.words[QUEUED] = 1
            status = api.cuCtxSynchronize()
        check(status)

    @contextlib.contextmanager
    def handing_over(
        self, signals: Signals, inputs: Block, evicts: bool, samples: Sequence[Block]
    ) -> Iterator[list[int]]:
        """All of it is queued before it begins, so the host's pace has no part in the times."""
        api, tools, stream = cuda(), instruments_of(0), cuda().CUstream(current_stream(0))
        (opened, done), evict = self._words_of(signals), tools.evict
        take_samples, (first, second, third) = self._launcher(samples, compares=False), _events()
        self.synchronize()
        tools.close_gate(stream, _GATE_NS)
        check(api.cuEventRecord(first, stream))
        if inputs[-1]:
            self.copier()(*inputs)
        if evicts:
            evict(stream)
        check(api.cuEventRecord(second, stream))
        check(api.cuStreamWriteValue32(stream, opened, 1, 0))
        check(api.cuStreamWaitValue32(stream, done, 1, 0))
        elapsed = list[int]()
        try:
            take_samples()
            check(api.cuEventRecord(third, stream))
            tools.open_gate()
            yield elapsed
        finally:  # a failed process never sets DONE, and the stream would wait for ever
            while api.cuStreamQuery(stream)[0] == api.CUresult.CUDA_ERROR_NOT_READY:
                signals.words[DONE] = 1
        elapsed += (round(1e6 * elapsed_ms(*lap)) for lap in ((first, second), (second, third)))

    def _words_of(self, signals: Signals) -> tuple[int, int]:
        """The GPU's addresses of OPEN and DONE."""
        if signals.device_address is None:
            signals.device_address = _pin(signals.descriptor, mmap.PAGESIZE, self._signalling)
        address = signals.device_address
        return address + OPEN * WORD_BYTES, address + DONE * WORD_BYTES

    def lend(self, address: int) -> tuple[str, int] | None:
        try:
            start = _allocation_at(address).start
            return _text_of(check(cuda().cuIpcGetMemHandle(start))), address - start
        except DriverError:  # as for expandable segments
            return None

    @contextlib.contextmanager
    def borrowed(self, handle: str) -> Iterator[range]:
        """The memory stays valid after its owner has freed it or ended."""
        with contextlib.ExitStack() as opened:
            addresses = range(0)
            with contextlib.suppress(DriverError, ValueError):
                start = _open(handle)
                opened.callback(cuda().cuIpcCloseMemHandle, start)
                opened.callback(cuda().cuCtxSynchronize)
                addresses = _allocation_at(start)
            yield addresses

    @contextlib.contextmanager
    def watching_memory(self) -> Iterator[list[int]]:
        def requested(figure: str) -> int:
            statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
            return int(statistics["requested_bytes"]["all"][figure])

        torch.cuda.reset_peak_memory_stats(self.device)
        peak, before = list[int](), requested("current")
        yield peak
        if torch.cuda.get_allocator_backend() == "native":  # the other keeps no such figures
            peak.append(requested("peak") - before)

    def environment(self) -> Environment:
        environment = super().environment()
        environment.libs["cuda"] = str(torch.version.cuda)
        return environment

    def gpu_properties(self) -> dict[str, int | str]:
        properties = torch.cuda.get_device_properties(self.device)
        values = {name: getattr(properties, name) for name in dir(properties) if name[0] != "_"}
        return {name: value for name, value in values.items() if isinstance(value, int | str)}

    def warm_up(self) -> None:
        self.sampler("auto", "cold").run([Call(lambda: None, Gating())])

    def load_compilers(self) -> None:
        if triton := sys.modules.get("triton"):
            with contextlib.suppress(Exception):  # the first launch then fails alike, and says why
                target = triton.runtime.driver.active.get_current_target()
                triton.compiler.make_backend(target).hash()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def is_quiet(self, seconds: float = PROBE_S) -> bool:
        """Another process would preempt a spinning kernel, or delay its launch."""
        self.synchronize()
        with on_gpu(0):
            tools, stream = instruments_of(0), cuda().CUstream(current_stream(0))
            due = time.perf_counter() + seconds
            stall_ns = tools.longest_stall_ns(stream, round(seconds * 1e9))
        return stall_ns < _LEAST_PREEMPTION_NS and time.perf_counter() < due + LONGEST_STALL_S

    def is_broken(self) -> bool:
        return bool(cuda().cuCtxSynchronize()[0])

    def state(self) -> dict[str, object]:
        api = cuda()
        torch._C._cuda_clearCublasWorkspaces()  # torch would keep them, and they count as in use
        return {
            "the GPU memory in use": torch.cuda.memory_allocated(),
            "the current stream": current_stream(0),
            "the L2 set aside": api.cuCtxGetLimit(api.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE),
            "the cache configuration": api.cuCtxGetCacheConfig(),
            "the memory fraction": torch.cuda.get_per_process_memory_fraction(),
            "the timer's kernels": dict(vars(instruments_of(0))),
            "the driver's functions": dict(vars(api)),
        }

    def generators(self) -> list[torch.Generator]:
        return [torch.default_generator, torch.cuda.default_generators[0]]

    def _launcher(self, blocks: Sequence[Block], compares: bool) -> Callable[[], torch.Tensor]:
        """A launch returns the kernel's table: the blocks, and then a flag for each."""
        blocks = blocks or [(0, 0, 0)]
        rows = len(blocks)
        words = array.array("q", [*itertools.chain.from_iterable(blocks), *[0] * rows])
        table = torch.frombuffer(words, dtype=torch.int64).to(self.device, non_blocking=True)
        wanted = max(size for _, _, size in blocks) // _BYTES_PER_THREAD_BLOCK + 1
        per_row = min(wanted, max(_FEWEST_PER_ROW, _MOST_THREAD_BLOCKS // rows))
        arguments = table.data_ptr(), rows, per_row, int(compares)
        with on_gpu(0):
            kernel = Kernel(
                _module(), "kernelgauge_blocks", *arguments, blocks=rows * per_row, threads=_THREADS
            )

        def launch() -> torch.Tensor:
            with on_gpu(0):
                kernel(cuda().CUstream(torch.cuda.current_stream(0).cuda_stream))  # the table's
            return table

        return launch


def _pin(descriptor: int, size: int, until: contextlib.ExitStack) -> int:
    """The GPU's address of the memory file, which it then reads and writes over the bus."""
    api, mapping = cuda(), until.enter_context(mmap.mmap(descriptor, size))
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    check(api.cuMemHostRegister(address, size, api.CU_MEMHOSTREGISTER_DEVICEMAP))
    until.callback(api.cuMemHostUnregister, address)
    return int(check(api.cuMemHostGetDevicePointer(address, 0)))


def _text_of(handle: Any) -> str:
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()


def _open(text: str) -> int:
    handle = cuda().CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), bytes.fromhex(text).ljust(_HANDLE_BYTES), _HANDLE_BYTES)
    lazy_peers = cuda().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    return int(check(cuda().cuIpcOpenMemHandle(handle, lazy_peers)))


def _allocation_at(address: int) -> range:
    status, start, size = cuda().cuMemGetAddressRange(address)
    check((status,))
    return range(int(start), int(start) + size)


@functools.cache
def _events() -> list[Any]:
    return [check(cuda().cuEventCreate(0)) for _ in range(3)]


@functools.cache
def _module() -> Any:
    ptx = files(__package__).joinpath("blocks.ptx").read_bytes() + b"\0"
    return check(cuda().cuModuleLoadData(ptx))

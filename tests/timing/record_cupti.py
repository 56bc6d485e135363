"""Records what `test_recorded.py` replays. On an idle GPU: python record_cupti.py FOLDER

For each known call, NAME.bin has CUPTI's raw buffers, and NAME.json what is needed to read them
in another process and what the sampler made of them.
"""

import ctypes
import dataclasses
import json
import struct
import sys
from pathlib import Path

import torch

from kernelgauge.timing import cupti
from kernelgauge.timing.driver import Kernel, check, cuda, current_stream, on_gpu
from kernelgauge.timing.gpu import GpuSampler
from kernelgauge.timing.sampling import Call, Gating

CALLS = 3
KERNEL_KIND, KERNEL_NAME_OFFSET = 10, 104
SPIN = "_Z4spiny"  # spin(unsigned long long)
SPIN_PTX = b"""
.version 7.0
.target sm_70
.address_size 64

.visible .entry _Z4spiny(.param .u64 length_ns)
{
    .reg .pred early;
    .reg .u64 length, start_ns, ns;

    ld.param.u64 length, [length_ns];
    mov.u64 start_ns, %globaltimer;
POLL:
    mov.u64 ns, %globaltimer;
    sub.u64 ns, ns, start_ns;
    setp.lt.u64 early, ns, length;
    @early bra POLL;
    ret;
}
\0"""


def known_calls():
    """By name: the function, and what it launches, with each spin's length in us."""
    api = cuda()
    source, target = torch.zeros(2, 4096, dtype=torch.uint8, device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with on_gpu(0):
        module = check(api.cuModuleLoadData(SPIN_PTX))
        spins = {us: Kernel(module, SPIN, 1000 * us) for us in (10, 20, 100)}

    def spin(us):
        spins[us](api.CUstream(current_stream(0)))

    def mixed():
        spin(10)
        target.copy_(source)
        check(api.cuMemsetD8Async(target.data_ptr(), 0, 4096, api.CUstream(current_stream(0))))
        spin(20)

    def unjoined():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            spin(100)

    def joined():
        unjoined()
        torch.cuda.current_stream().wait_stream(side)

    def synchronising():
        spin(10)
        torch.cuda.synchronize()
        spin(20)

    yield "kernel", lambda: spin(10), [10]
    yield "mixed", mixed, [10, "memcpy", "memset", 20]
    yield "joined", joined, [100]
    yield "unjoined", unjoined, [100]
    yield "synchronising", synchronising, [10, 20]
    with torch.cuda.graph(graph):
        spin(10)
        spin(20)
    yield "graph", graph.replay, [10, 20]
    with torch.profiler.profile():  # leaves CUPTI stamping its records in CPU cycles
        spin(10)
        torch.cuda.synchronize()
    yield "after_profiler", lambda: spin(100), [100]


class Recorder:
    """Listens in on a real sampler and its tracer."""

    def __init__(self):
        self.sampler = sampler = GpuSampler(0, "cupti", "cold")
        tracer, tools = sampler._tracer, sampler._tools
        next_record, sample, read_timer = tracer._next_record, sampler._sample, tools.read_timer
        self.version = ctypes.c_uint32()
        tracer.library.cuptiGetVersion(ctypes.byref(self.version))
        self.clear()

        def keep_offset(address, used, record):
            status = next_record(address, used, record)
            if not status:
                self.offsets.append(ctypes.c_void_p.from_address(record).value - address)
            return status

        def keep_buffer(context, stream, address, size, used):
            self.offsets = []
            tracer._receive(context, stream, address, size, used)
            data = ctypes.string_at(address, used)
            self.data += data
            self.buffers.append({"bytes": used, "offsets": self.offsets})
            for offset in self.offsets:
                if struct.unpack_from("I", data, offset) == (KERNEL_KIND,):
                    (pointer,) = struct.unpack_from("Q", data, offset + KERNEL_NAME_OFFSET)
                    if pointer:
                        self.strings[pointer] = ctypes.string_at(pointer).decode()

        def keep_host_times(*arguments):
            made = sample(*arguments)
            self.host_times.append(made.host_times._asdict())
            return made

        def keep_timer(stream):
            self.timer_ns.append(read_timer(stream))
            return self.timer_ns[-1]

        self.registered = tracer._callbacks  # CUPTI still points at them
        tracer._callbacks = (tracer._callbacks[0], cupti._Completed(keep_buffer))
        tracer._next_record, sampler._sample = keep_offset, keep_host_times
        tools.read_timer = keep_timer

    def clear(self):
        self.data, self.buffers, self.strings, self.host_times, self.timer_ns = b"", [], {}, [], []

    def record(self, function, launched, path):
        call = Call(function, Gating())
        self.sampler.run([call] * 5)  # loads the kernels, and learns whether it can be gated
        self.clear()
        samples = self.sampler.run([call] * CALLS)
        facts = {
            "gpu": torch.cuda.get_device_name(0),
            "cupti_version": self.version.value,
            "launched": launched,
            "buffers": self.buffers,
            "strings": self.strings,
            "timer_ns": self.timer_ns,
            "host_times": self.host_times,
            "samples": [dataclasses.asdict(sample) for sample in samples],
        }
        path.with_suffix(".bin").write_bytes(self.data)
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items())
        path.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        print(path.name, len(self.data), "bytes;", [s.device_ns for s in samples], "ns", flush=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    torch.zeros(1, device="cuda")
    recorder = Recorder()
    for name, function, launched in known_calls():
        recorder.record(function, launched, folder / name)

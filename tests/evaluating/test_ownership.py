"""Whose kernels ran, by who launched them."""

import ctypes
import functools
import subprocess

import pytest
from making import check_files, dataset, evaluate

from kernelgauge.formats.measurement import KernelTime
from kernelgauge.formats.ownership import Ownership
from kernelgauge.timing.launchers import LaunchWatch, owner_of

RELU = "def run(x): return x.relu()\ndef get_inputs(): return [torch.randn(1024, 1024)]"
SQUARE = (
    "def run(x): return (x @ x).relu()\ndef get_inputs(): return [torch.randn(1024, 1024).half()]"
)
CONV = """
def run(x, w): return F.conv2d(x, w)
def get_inputs(): return [torch.randn(8, 32, 64, 64), torch.randn(32, 32, 3, 3)]
"""
TRITON = """
import triton, triton.language as tl
@triton.jit
def NAME(x, y):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, tl.maximum(tl.load(x + at), 0))
def relu(x):
    y = torch.empty_like(x)
    NAME[(1024,)](x, y)
    return y
"""
OWN = TRITON.replace("NAME", "rectify")
INLINE = """
from torch.utils.cpp_extension import load_inline
CUDA = '''__global__ void k(const float* x, float* y) {
  int i = blockIdx.x * 1024 + threadIdx.x; y[i] = fmaxf(x[i], 0.f); }
torch::Tensor run(torch::Tensor x) { auto y = torch::empty_like(x);
  k<<<1024, 1024>>>(x.data_ptr<float>(), y.data_ptr<float>()); return y; }'''
run = load_inline("owned", "torch::Tensor run(torch::Tensor x);", CUDA, functions=["run"]).run
"""
GRAPH = """
given, graph = torch.zeros(1024, 1024, device="cuda"), torch.cuda.CUDAGraph()
{0}(given)
with torch.cuda.graph(graph): made = {0}(given)
def run(x):
    given.copy_(x); graph.replay()
    return made
"""
LATER = "import itertools\ncalls = itertools.count()\ndef run(x): return {}(x) if next(calls) else {}(x)"
# name: (the owners of its kernels, the reference file, the kernel)
CASES = {
    "triton": ({"own"}, RELU, OWN + "run = relu"),
    "named_like_inductors": ({"own"}, RELU, TRITON.replace("NAME", "triton_poi_fused_relu_0") + "run = relu"),
    "load_inline": ({"own"}, RELU, INLINE),
    "torch": ({"torch"}, RELU, "def run(x): return x.clamp(min=0)"),
    "cublas": ({"cuBLAS", "own"}, SQUARE, OWN + "def run(x): return relu(x @ x)"),
    "cudnn": ({"cuDNN"}, CONV, "def run(x, w): return F.conv2d(x, w)"),
    "inductor": ({"Inductor"}, RELU, "run = torch.compile(lambda x: x.relu())"),
    "own_under_inductor": ({"own"}, RELU, OWN + "run = torch.compile(relu)"),
    "own_graph": ({"own"}, RELU, OWN + GRAPH.format("relu")),
    "torchs_graph": ({"torch"}, RELU, GRAPH.format("torch.relu")),
    "own_only_at_first": ({"torch"}, RELU, OWN + LATER.format("torch.relu", "relu")),
    "own_only_later": ({"own"}, RELU, OWN + LATER.format("relu", "torch.relu")),
}  # fmt: skip


@functools.cache
def results():
    return check_files({name: case[1:] for name, case in CASES.items()}, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_each_kernel_has_its_owner(name):
    record = results()[name]
    assert record.reason is None
    assert record.ownership.parts.keys() - {"copies"} == CASES[name][0]


@pytest.mark.gpu
def test_a_wrapper_and_a_token_kernel_are_rejected_on_request():
    pairs = {name: CASES[name][1:] for name in ("triton", "torch", "cublas")}
    found = check_files(pairs, "cuda", require_own_kernels=0.9)
    assert [found[name].cause for name in pairs] == [None, *["library_kernels"] * 2]
    assert "take 0% of device time (torch 100%), and 90% is required" in found["torch"].reason


def test_without_a_gpu_the_requirement_is_a_skip(tmp_path, caplog):
    assert evaluate(dataset(tmp_path), require_own_kernels=0.5) == {}
    assert "needs a GPU and the CUPTI clock" in caplog.text


def test_copies_and_kernels_that_were_never_seen_are_not_its_own():
    times = {"mine": 2.0, "gemm": 5.0, "memcpy": 2.0, "unseen": 1.0}
    kernels = [KernelTime(name=name, launches=2, total_ms=ms) for name, ms in times.items()]
    found = Ownership.of(kernels, {"mine": "own", "gemm": "cuBLAS", "memcpy": "own"})
    assert str(found) == "20% of device time (cuBLAS 50%, copies 20%, unknown 10%)"
    assert Ownership.of([], {}).share == 0


@pytest.mark.parametrize(
    ("kernel", "callers", "file", "owner"),
    [
        ("k", ["kernel.so", "libtorch_cuda.so"], "main.py", "own"),
        ("nvjet", ["libcublasLt.so.13", "kernel.so"], "main.py", "cuBLAS"),
        ("triton_poi_fused_0", ["libtorch_python.so"], "/torch/_inductor/codecache.py", "Inductor"),
        ("mine", ["libtorch_python.so"], "/torch/_inductor/codecache.py", "own"),
        ("triton_poi_fused_0", ["__triton_launcher.so"], "main.py", "own"),
    ],
)
def test_the_nearest_caller_decides(kernel, callers, file, owner):
    above = ["_ctypes.so", "python", "libcupti.so.13", "libcuda.so.1", "libcudart.so.13"]
    assert owner_of(kernel, [*above, *callers], [file]) == owner


def test_a_native_stack_is_read_and_a_namesake_gains_nothing(tmp_path):
    relay = "void relay(void (**next)(), void* data) { next[0](next + 1, data); }"
    last = "void relay(void (**next)(), void* data) { next[0](0, 1, 307, data); }"
    relays = {}
    for name, source in {"libcupti": last, "libcuda": relay, "libcudnn": relay, "mine": relay}.items():  # fmt: skip
        command = [
            "cc",
            "-shared",
            "-fPIC",
            "-std=gnu11",
            "-xc",
            "-",
            "-o",
            tmp_path / f"{name}.so",
        ]
        subprocess.run(command, input=source, text=True, check=True)
        relays[name] = ctypes.CDLL(str(tmp_path / f"{name}.so")).relay
    watch, symbols = LaunchWatch(), []
    for launcher, symbol in (("mine", b"_Z1kv"), ("mine", b"conv"), ("libcudnn", b"conv"), ("mine", b"conv")):  # fmt: skip
        chain = [ctypes.cast(f, ctypes.c_void_p) for f in (relays["libcuda"], relays["libcupti"], watch._callback)]  # fmt: skip
        symbols.append(ctypes.create_string_buffer(symbol))
        data = (ctypes.c_uint64 * 5)(0, 0, 0, 0, ctypes.addressof(symbols[-1]))
        relays[launcher]((ctypes.c_void_p * 3)(*chain), data)
    assert watch.owners == {"k()": "own", "conv": "cuDNN"}

"""What a callable holds arrives as it is, or is refused by name."""

import functools
import importlib
import importlib.util
import subprocess
import sys
import sysconfig
import threading

import pytest
import torch
from dialects import write

import kernelgauge as kg
from kernelgauge.authoring.pickling import pickled

FACTOR = 2
aten = torch.ops.aten


def double(x):
    return x * 2


def inputs():
    return [torch.randn(5, 64)]


@functools.cache
def cached_factor():
    return FACTOR


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale=1):
        return x * FACTOR * scale

    @staticmethod
    def backward(context, gradient):
        return gradient * FACTOR


KINDS = {
    "global": lambda x: x * FACTOR,
    "partial": functools.partial(lambda x, by: x * by(), by=cached_factor),
    "decorated": torch.no_grad()(lambda x: x * FACTOR),
    "operator": lambda x: aten.mul.Scalar(torch.ops.aten.clone(x), FACTOR),
    "autograd": Doubling,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_callable_has_the_values_that_it_has_here(checker, monkeypatch, kind):
    assert checker.check(KINDS[kind], double, inputs=inputs)
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert "first call" in checker.check(KINDS[kind], double, inputs=inputs).reason


def test_tensors_keep_their_values_and_strides_and_follow_the_inputs(checker, device):
    for place in {"cpu", device}:
        layer = torch.nn.Linear(64, 8, device=place)
        transposed, bias = layer.weight.detach().T, layer.bias.detach().clone()

        def kernel(x, transposed=transposed, bias=bias):
            assert transposed.stride() == (1, 64)
            return x @ transposed + bias

        assert checker.check(kernel, layer, inputs=lambda: {"input": torch.randn(5, 64)})
        torch.nn.init.ones_(layer.bias)
        assert not checker.check(kernel, layer, inputs=lambda: {"input": torch.randn(5, 64)})


def test_torch_compile_is_applied_anew(checker):
    def in_compiled_code(x):
        return x * (2 if torch.compiler.is_compiling() else 3)

    assert checker.check(torch.compile(in_compiled_code, backend="eager"), double, inputs=inputs)


def test_a_reference_may_call_autograd(checker):
    def gradient(x):
        return torch.autograd.grad(x.sin().sum(), x)[0]

    def leaves():
        return [torch.randn(99, requires_grad=True)]

    assert checker.check(lambda x: x.detach().cos(), gradient, inputs=leaves)


def test_classes_are_a_kernelbench_problem_and_its_solution(checker):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(64, 4)

        def forward(self, x):
            return self.linear(x)

    class Mine(Layer):
        def forward(self, x):
            return x @ self.linear.weight.T + self.linear.bias

    assert checker.check(Mine, Layer, inputs=inputs)


def test_what_cannot_be_copied_is_named(checker):
    guard, large = threading.Lock(), torch.empty(65 << 20, dtype=torch.uint8)
    with pytest.raises(kg.KernelgaugeError, match='"guard", a lock, can\'t be sent'):
        checker.submit(lambda x: guard and x, double, inputs=inputs)
    with pytest.raises(kg.KernelgaugeError, match="reference: holds over 64 MiB"):
        checker.submit(double, lambda x: large, inputs=inputs)
    names = {"__name__": "__main__", "torch": torch}
    exec("library = torch.library.Library('notebook', 'FRAGMENT')\nf = lambda x: torch.ops.notebook.f(x)", names)  # fmt: skip
    with pytest.raises(kg.KernelgaugeError, match='"library", a Library, registers an operator'):
        checker.submit(names["f"], double, inputs=inputs)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes files in a new folder, and imports the first."""
    before = set(sys.modules)

    def load(folder, files):
        write(tmp_path / folder, files)
        monkeypatch.syspath_prepend(tmp_path / folder)
        name = next(iter(files)).removesuffix(".py").removesuffix("/__init__")
        sys.modules.pop(name, None)
        return importlib.import_module(name)

    yield load
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]


TRITON = """import torch, triton
import triton.language as tl
@triton.jit
def twice(x):
    return x * 2
@triton.autotune([triton.Config({"BLOCK": 512})], key=["n"], reset_to_zero=["y"])
@triton.heuristics({"EVEN": lambda given: given["n"] % 2 == 0})
@triton.jit(do_not_specialize=["n"])
def kernel(x, y, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, twice(tl.load(x + at, at < n)), at < n)
class Launcher:
    def __call__(self, x):
        kernel[(1,)](x, y := torch.empty_like(x), x.numel())
        return y
run = Launcher()
"""


def test_a_triton_kernel_is_the_one_that_was_decorated(checker, load):
    pytest.importorskip("triton")
    right = load("edited", {"kernels.py": TRITON})
    wrong = load("edited", {"kernels.py": TRITON.replace("x * 2", "x * 2.5")})
    files = pickled({"run": right.run}, "kernel").files
    assert files["kernel/kernels_kernel.py"].endswith("at < n)), at < n)\n")
    assert checker.check(right.run, double, inputs=inputs)
    assert "first call" in checker.check(wrong.run, double, inputs=inputs).reason


def test_a_module_that_holds_a_lock_is_imported_instead(checker, load):
    source = "import threading\nlock = threading.Lock()\ndef run(x):\n    with lock: return x + x"
    assert checker.check(load("locking", {"locking.py": source}).run, double, inputs=inputs)


def test_a_reference_from_a_package_is_never_stale(device, load):
    """It has its own checker, since the edit ends that one's processes."""
    with kg.Checker(device=device) as checker:
        for folder, factor in (("one", "2"), ("other", "3.0"), ("other", "2.00")):
            package = load(folder, {"ours/__init__.py": f"def run(x): return x * {factor}"})
            assert checker.check(double, package.run, inputs=inputs).passed == (float(factor) == 2)


def test_a_built_extension_is_loaded(checker, tmp_path):
    source = """#include <Python.h>
static PyObject* run(PyObject* self, PyObject* x) { return PyNumber_Add(x, x); }
static PyMethodDef methods[] = {{"run", run, METH_O, NULL}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "built", NULL, 0, methods};
PyMODINIT_FUNC PyInit_built(void) { return PyModuleDef_Init(&module); }
"""
    include, library = f"-I{sysconfig.get_path('include')}", tmp_path / "built.so"
    subprocess.run(["c++", "-shared", "-fPIC", include, "-xc++", "-", "-o", library], input=source.encode(), check=True)  # fmt: skip
    spec = importlib.util.spec_from_file_location("built", library)  # as `load_inline` loads it
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert checker.check(lambda x: module.run(x), double, inputs=inputs)
    assert checker.check(module.run, double, inputs=inputs)

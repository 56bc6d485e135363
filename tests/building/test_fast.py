"""The fast build path beside the ordinary one, with the real compilers."""

import ctypes
import inspect
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sysconfig
import time
import warnings

import pytest
import torch
from making import (
    COMMAND,
    dataset,
    evaluate,
    native,
    solution,
    wait_for,
)
from torch.utils import cpp_extension

import kernelgauge as kg
from kernelgauge.building import cache, checksums, paths, toolchain
from kernelgauge.building.extensions import building_ahead, building_extensions
from kernelgauge.building.fast.flags import read_command
from kernelgauge.building.fast.library import Plan, fast_library
from kernelgauge.building.fast.preparing import TENSORS, Prepared
from kernelgauge.building.recipe import LIBRARY, recipe_for, torch_standard
from kernelgauge.cli.progress import RunProgress

HEADER = "#include <dlpack/dlpack.h>\n"  # a binding's header that nvcc reads quickly
KERNELS = r"""
#include <cooperative_groups.h>
#include <cuda_fp16.h>
#include <algorithm>
#include "shapes.cuh"
namespace cg = cooperative_groups;
using namespace std;
#define DEVICE __device__ __forceinline__
#define CASE(N) case N: scaled<float, N><<<1, 32>>>(x); break;
__constant__ float weights[4];
static __device__ float* table;
enum class Mode { plain, twice };
struct Add { float by; DEVICE float operator()(float x) const { return x + by + threadIdx.x; } };
__host__ __device__ int blocks(int n) { return (n + kTile - 1) / kTile; }
namespace {
__global__ void __launch_bounds__(128, 2) plain(float* x, int n) {
  x[0] = weights[1] / sqrtf(x[1]) + blocks(n) + table[0];  // EDIT
  cg::this_thread_block().sync();
}
}
template <class T, int N> __global__ void scaled(T* x) {
#if __CUDA_ARCH__ >= 800
  asm volatile("ex2.approx.f32 %0, %0;" : "+f"(x[Width<T>::n]));
#endif
  x[N] = __half2float(__float2half(x[0]));
}
template <class Op, Mode mode> static __global__ void apply(float* x, Op op) {
  x[0] = op(mode == Mode::twice ? 2 * x[0] : x[0]);
}
extern "C" void launch(float* x, int n) {
  const float values[4] = {0, 8};
  cudaMemcpyToSymbol(weights, values, sizeof weights);
  cudaMemcpyToSymbol(table, &x, sizeof x);
  plain<<<blocks(n), dim3(1), n * 4>>>(x, n);
  switch (n) { CASE(1) CASE(2) }
  if (kTile == 0) scaled<float, 4><<<1, 1>>>(x);
  cudaFuncSetAttribute(scaled<float, 3>, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536);
  apply<Add, Mode::twice><<<1, 1>>>(x, Add{0.5f});
}
extern "C" void on_host(double* out, float x, int n) {
  const double all[] = {
      abs(-x), exp(x), pow(x, n), sqrt(n), double(min(-n, 1u)), double(max(-1L, 1UL)), min(x, 0.1),
      max(x, NAN), double(sizeof(min(x, x))), double(sizeof(max(short(1), 'a'))), double(blocks(n)),
      double(sizeof(Add)), double(__LINE__), double(sizeof __FILE__), SCALE};
  std::copy(all, all + 15, out);
}
"""
SHAPES = """#pragma once
constexpr int kTile = 16;
template <class T> struct Width { static constexpr int n = 1; };
template <> struct Width<float> { static constexpr int n = 4; };
"""
FLAGS = {
    "cuda_cflags": ["--use_fast_math", "-DSCALE=3", "-gencode=arch=compute_90,code=compute_90"]
}


def kernels(source=KERNELS):
    return native(HEADER + source, path="k.cu", files={"shapes.cuh": SHAPES}, compile_options=FLAGS)


def library(kernel, path="fast"):
    made = paths.library_from(recipe_for(kernel, "sm_90a"), path, 120)
    return made, paths.built[kernel.get_entry_path().name]


def on_host(file):
    out = (ctypes.c_double * 15)()
    ctypes.CDLL(str(file)).on_host(out, ctypes.c_float(0.3), 40)
    return list(out)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Has nvcc keep its PTX. Gives the compilers that have made an object since the last call."""
    for name in ("nvcc", "c++"):
        real = toolchain.nvcc().path if name == "nvcc" else toolchain.host_compiler().path
        keep = f"--keep --keep-dir {tmp_path}" if name == "nvcc" else ""
        (wrapper := tmp_path / "bin" / name).parent.mkdir(exist_ok=True)
        # nvcc's own calls of the C++ compiler have __CUDA_ARCH_LIST__.
        wrapper.write_text(f'#!/bin/sh\ncase "$*" in *ARCH_LIST*) ;; *" -c "*) echo {name} >> {tmp_path}/calls; exec {real} {keep} "$@";; esac\nexec {real} "$@"')  # fmt: skip
        wrapper.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "bin/c++"))

    def taken():
        (calls := tmp_path / "calls").touch()
        names = sorted(calls.read_text().split())
        calls.unlink()
        return names

    return taken


def kernels_in(ptx):
    """By demangled name, with labels and parameters renamed, since those are numbered by file."""
    found = {}
    for name, code in re.findall(r"\.entry (\w+)(.*?\n}\n)", ptx.read_text(), re.DOTALL):
        plain = subprocess.run(["c++filt", name], capture_output=True, text=True, check=True).stdout
        found[plain] = re.sub(r"BB\d+_|_Z\w+", "", code.replace(name, ""))
    return found


@pytest.mark.nvcc
def test_both_paths_give_the_same_code_and_an_edit_rebuilds_only_its_half(tmp_path, compiles):
    (ordinary, _), (fast, built) = library(kernels(), "ordinary"), library(kernels())
    assert (built.path, built.reason, compiles()) == ("fast", None, ["c++", "c++", "nvcc", "nvcc"])
    expected = kernels_in(tmp_path / "k.ptx")
    assert kernels_in(tmp_path / "half.ptx") == expected and len(expected) == 6
    assert on_host(fast) == on_host(ordinary)

    longer, _ = library(kernels(KERNELS.replace("// EDIT", "\n  x[2] = 1;\n")))
    assert compiles() == ["nvcc"]
    assert on_host(longer)[12] == on_host(fast)[12] + 2  # __LINE__
    library(kernels(KERNELS.replace("{0, 8}", "{0, 9}")))
    assert compiles() == ["c++", "c++"]  # one of them finds the instances of templates

    for file in cache.cache_root().glob("*/*/half.o"):
        if b"kernelgauge_address_0_weights" in file.read_bytes():
            file.write_bytes(file.read_bytes()[:-100])
    assert on_host(library(kernels(KERNELS + "\nint more;"))[0]) == on_host(ordinary)
    assert compiles() == ["c++", "c++", "nvcc"]


@pytest.mark.gpu
@pytest.mark.nvcc
def test_both_paths_launch_alike():
    results = []
    for path in ("fast", "ordinary"):
        file, built = library(kernels(), path)
        results.append(torch.arange(1.0, 9, device="cuda") ** 2)
        ctypes.CDLL(str(file)).launch(ctypes.c_void_p(results[-1].data_ptr()), 2)
        torch.cuda.synchronize()
        assert built.path == path
    assert results[0].equal(results[1]) and results[0][:3].tolist() == [12.5, 4, 6]


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("source", "macro"),
    [
        ("__global__ void k(int* x) {\n#ifdef DLPACK_MAJOR_VERSION\n*x = 1;\n#endif\n}", "DLPACK_MAJOR_VERSION"),
        ("int f() {\n#ifdef __CUDACC__\nreturn 1;\n#endif\nreturn 0; }", "__CUDACC__"),
    ],
)  # fmt: skip
def test_a_macro_that_a_half_would_see_otherwise_leads_to_the_ordinary_build(source, macro):
    file, built = library(native(HEADER + source, path="k.cu"))
    assert file.exists() and built.path == "ordinary" and macro in built.reason


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("__global__ void k() {}\nvoid f() {\n  k(); }", "k.cu:4: a __global__ function call must be configured"),
        ("struct S { __device__ int g() { return 1; } };\nint f() { return S().g(); }", "k.cu:3: calling a __device__ function"),
        ("__global__ void k() {\n  nope(); }", 'k.cu:3: identifier "nope" is undefined'),
        ("template <class T> __global__ void k(T* x) {\n  float* y = x; }\nvoid f(double* x) { if (sizeof *x == 4) k<<<1, 1>>>(x); }", 'k.cu:3: a value of type "double *"'),
        ("#include <vector>\nvoid f(double n) { std::vector<long> sizes = {1, n}; }", "k.cu:3: invalid narrowing"),
        ("void f() {\n  int sizes[] = {1e3}; }", "k.cu:3: narrowing"),
        ("#include <vector>\nusing namespace std;\nconstexpr int vector = 3;\n__global__ void k(int* x) { *x = vector; }", 'k.cu:5: "vector" is ambiguous'),
    ],
)  # fmt: skip
def test_an_error_is_the_ordinary_builds(source, message):
    with pytest.raises(kg.BuildError, match=re.escape(message)):
        library(native(HEADER + source, path="k.cu"))


FUNCTIONS = """
std::vector<torch::Tensor> parts(const torch::Tensor& x, int count, std::optional<torch::Tensor> by) {
  TORCH_CHECK_INDEX(count > 0, "no parts");
  if (count > 9) TORCH_WARN("many parts");
  return (by ? x * *by : x).chunk(count);
}
std::string kind(at::IntArrayRef sizes, float, bool) { return std::to_string(sizes.back()); }
void fill(torch::Tensor& x, double value) { x.fill_(abs(value)); }
"""
X = torch.arange(4.0)
CALLS = [
    ("parts", X, 2, None), ("parts", X, 2, X), ("parts", X, 0, None), ("parts", X, 10, None),
    ("parts", X, 2.5, None), ("parts", X, 1 << 40, None), ("parts", X), ("parts", None, 1, None),
    ("kind", (1, 7), 1, 0), ("kind", "ab", 1.0, True), ("fill", X.clone(), -0.5),
]  # fmt: skip


def outcomes(module):
    for name, *arguments in CALLS:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                result = getattr(module, name)(*arguments)
            except (TypeError, IndexError) as error:
                result = error
        yield repr((result, arguments)), len(warned), getattr(module, name).__doc__


@pytest.fixture
def extensions(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)


def test_the_binder_behaves_as_pybind11_does(extensions):
    Prepared(TENSORS, flags := read_command(["c++", torch_standard()], False)).is_due()
    Prepared("binder.cpp", flags).is_due()
    with building_extensions("fast"):
        bound, real = (
            cpp_extension.load_inline(name, start + FUNCTIONS, functions=["parts", "kind", "fill"])
            for name, start in (("bound", ""), ("real", "namespace unused = pybind11;"))
        )
    assert [paths.built[name].path for name in ("bound", "real")] == ["fast", "fast"]
    uses_binder = [b"kernelgauge_define" in open(m.__file__, "rb").read() for m in (bound, real)]  # noqa: PTH123, SIM115
    assert uses_binder == [True, False]
    assert list(outcomes(bound)) == list(outcomes(real))
    assert bound.__name__ == "bound" and bound.parts(X, 2, X)[1].tolist() == [4, 9]


@pytest.mark.nvcc
def test_a_module_of_declarations_is_compiled_with_the_host_half(compiles):
    texts = {
        "main.cpp": '#include <torch/extension.h>\nint count(torch::Tensor x);\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("count", &count); }',
        "cuda.cu": """#include <torch/types.h>
            template <class T> __global__ void k(T* x) { x[0] = std::exp(x[0]); }
            int count(torch::Tensor x) {
              if (x.is_cuda()) AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "k", [&] { k<<<1, 1>>>(x.data_ptr<scalar_t>()); });
              return x.numel();
            }""",
    }  # fmt: skip
    flags = [torch_standard(), *(f"-isystem={folder}" for folder in toolchain.torch_headers())]
    nvcc = [toolchain.nvcc().path, "-ccbin", os.environ["CXX"], "--expt-relaxed-constexpr"]
    commands = {"main.cpp": ["c++", *flags], "cuda.cu": [*nvcc, *flags]}
    links = ["-lc10", "-ltorch_cpu", "-ltorch_python", str(toolchain.library_file("cudart_static"))]
    file = fast_library(Plan(commands, texts.get, "", ["c++", "-shared", "-o", LIBRARY], links, "library"), 120)  # fmt: skip
    assert cpp_extension._import_module_from_library("library", file.parent, True).count(X) == 4
    assert compiles() == ["c++", "c++", "nvcc"] and b"kIN3c104HalfE" in file.read_bytes()


def test_torchs_steps_take_the_arguments_that_we_pass():
    steps = (cpp_extension._run_ninja_build, cpp_extension._import_module_from_library)
    assert [[*inspect.signature(step).parameters] for step in steps] == [
        ["build_directory", "verbose", "error_prefix"],
        ["module_name", "path", "is_python_module"],
    ]
    with building_ahead("fast", print):
        assert cpp_extension._run_ninja_build is not steps[0]
    assert (cpp_extension._run_ninja_build, cpp_extension._import_module_from_library) == steps


def test_a_build_that_failed_ahead_is_not_compiled_again_in_its_turn(extensions, compiles):
    def load():
        cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()  # as in a new process
        with pytest.raises(RuntimeError, match="missing"):
            cpp_extension.load_inline("wrong", "int a = missing;", no_implicit_headers=True).a  # noqa: B018

    with building_ahead("fast", lambda: None):
        load()
    assert compiles() == ["c++"]
    for expected in ([], ["c++"]):
        with building_extensions("fast"):
            load()
        assert compiles() == expected


WRONG = '''from torch.utils.cpp_extension import load_inline
SOURCE = f"""
int first() {{
  return {1};
}}
int second() {{
  return missing + {2};
}}
int third();
"""
load_inline("wrong", SOURCE, no_implicit_headers=True, verbose=True)
'''


def test_the_result_names_the_path_and_an_error_the_line_in_python(tmp_path):
    right = solution(
        "from torch.utils.cpp_extension import load_inline\n"
        "load_inline('one', 'int one;', is_python_module=False, no_implicit_headers=True, extra_cflags=['-fshort-enums'])\n"
        "def run(x): return x + x"
    )
    opened = dataset(tmp_path, right, solution(WRONG, "wrong"))
    found = evaluate(opened)
    assert "main.py:8: " in found["wrong"][0].kernelgauge.reason
    (built,) = found["sum"][0].kernelgauge.provenance.builds
    assert (built.name, built.path) == ("one", "ordinary") and "-fshort-enums" in built.reason
    assert "build" not in json.loads(found["sum"][0].kernelgauge.settings.model_dump_json())

    command = [*COMMAND, "run", tmp_path, "--device", "cpu", "--solutions", "sum", "--json"]
    printed = subprocess.run([*command, "--build", "ordinary"], capture_output=True, check=True)
    record = json.loads(printed.stdout)["evaluation"]["kernelgauge"]
    assert record["settings"]["build"] == "ordinary"
    assert record["provenance"]["builds"] == [{"name": "one", "path": "ordinary"}]


def test_preparing_waits_for_a_second_build_shows_and_survives_a_kill(tmp_path, monkeypatch, capfd, caplog):  # fmt: skip
    monkeypatch.setenv("KERNELGAUGE_CACHE_PATH", str(tmp_path))
    caplog.set_level("INFO", "kernelgauge")
    prepared = Prepared(TENSORS, read_command(["c++"], False))
    assert [prepared.is_due(), prepared.is_due()] == [False, True]

    arguments = ["headers", "a" * 32, lambda folder: signal.pause()]
    maker = multiprocessing.get_context("fork").Process(target=cache.entry, args=arguments)
    maker.start()
    with RunProgress(False).showing(list):
        wait_for(lambda: "precompiling torch's headers" in capfd.readouterr().err)
    maker.kill()
    maker.join()
    assert [*tmp_path.glob("headers/*")] and not cache.is_being_made("headers")


def test_a_large_file_is_hashed_again_only_once_it_is_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_LARGE_BYTES", 4)
    (file := tmp_path / "header.gch").write_bytes(b"sound")
    checksums.record(tmp_path, [file])
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "file_hash", None)
        assert checksums.match(tmp_path)
    time.sleep(0.02)  # a file's times are no finer than the kernel's tick
    file.write_bytes(b"wrong")
    assert not checksums.match(tmp_path)
    (tmp_path / "checksums.json").write_text("[]")
    assert not checksums.match(tmp_path)


def test_without_gcc_preparing_says_what_to_do(tmp_path):
    (compiler := tmp_path / "other").write_text("#!/bin/sh\necho another compiler")
    compiler.chmod(0o755)
    environment = os.environ | {"CXX": str(compiler)}
    done = subprocess.run([*COMMAND, "cache", "prepare"], env=environment, capture_output=True, text=True)  # fmt: skip
    assert done.returncode and "is not GCC" in done.stderr and "set CXX" in done.stderr


@pytest.mark.nvcc
@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_a_cuda_extension_on_the_cpu_is_a_skip(tmp_path, caplog):
    source = """
        from torch.utils.cpp_extension import load_inline
        import os; os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0"
        DECLARED = "void twice(torch::Tensor x)"
        CUDA = "__global__ void k(float* x) { x[threadIdx.x] *= 2; }"
        CUDA += DECLARED + "{ k<<<1, x.numel()>>>(x.data_ptr<float>()); }"
        twice = load_inline("twice", DECLARED + ";", CUDA, functions=["twice"]).twice
        def run(x): return (twice(y := x.clone()), y)[1]
    """
    assert evaluate(dataset(tmp_path, solution(source))) == {}
    assert "it needs a GPU" in caplog.text

"""C++ and CUDA solutions, with the real compilers."""

import multiprocessing
import os
import signal
from contextlib import closing

import psutil
import pytest
import torch
from making import QUICK_C, dataset, definition, evaluate, native, solution, wait_for

import kernelgauge as kg
from kernelgauge.authoring.lookup import Lookup
from kernelgauge.building import architecture, cache, needs, toolchain
from kernelgauge.building.blame import blame_machine, error_from
from kernelgauge.building.compiling import compiled
from kernelgauge.building.recipe import recipe_for
from kernelgauge.errors import BuildTimeout, UnavailableError

X = torch.arange(128.0).view(2, 64)
FORK = multiprocessing.get_context("fork")
HEADERS = """\
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
using namespace tvm::ffi;
"""
TVM_FFI = """
#include "parts/scale.h"
void fill(TensorView x, TensorView y) { scale((float*)x.data_ptr(), (float*)y.data_ptr(), x.numel()); }
Tuple<Tensor> give(TensorView x) {
  Tensor y = Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
  fill(x, y);
  return Tuple<Tensor>(y);
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, fill);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(give, give);
"""
PARTS = {
    "parts/scale.h": 'extern "C" void scale(float* x, float* y, long count);',
    "parts/scale.c": "void scale(float* x, float* new, long n) { while (n--) new[n] = 2 * x[n]; }",
}
TORCH = """
#include <torch/extension.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("run", [](torch::Tensor x, double a) { return x * a; }, py::arg("x"), py::arg("a") = 2.0);
}
"""
TORCH_NN = """
#include <torch/extension.h>
void run(torch::Tensor x, torch::Tensor y) { y.copy_(torch::nn::Identity()(x) * 2); }
PYBIND11_MODULE(a_name_of_its_own, m) { m.def("run", &run); }
"""
# Minutes of work for a compiler, in little memory.
SLOW = "constexpr long spin() { long n = 0; for (long i = 0; i < 1L << 40; ++i) n ^= i; return n; }\nstatic_assert(spin() + 1);\n"
SLOW_FLAGS = {
    "cflags": ["-fconstexpr-ops-limit=1099511627776", "-fconstexpr-loop-limit=2147483647"]
}


def quick(name="quick", prefix="", **spec):
    return native(prefix + QUICK_C, name, destination_passing_style=True, **spec)


def build(kernel):
    return kg.build(definition(), kernel)


def library(kernel):
    return compiled(recipe_for(kernel, "sm_90a"))


@pytest.mark.parametrize(
    ("source", "files", "entry"),
    [(HEADERS + TVM_FFI, PARTS, "run"), (HEADERS + TVM_FFI, PARTS, "give"), (TORCH, None, "run"), (TORCH_NN, None, "run")],
    ids=["tvm-ffi fills", "tvm-ffi returns", "torch returns", "torch fills, with its whole header"],
)  # fmt: skip
def test_binding_and_style_are_inferred_and_the_verdict_is_a_pass(tmp_path, source, files, entry):
    kernel = native(source, files=files, entry_point=f"kernel.cpp::{entry}")
    assert evaluate(dataset(tmp_path, kernel))["native"][0].status == "PASSED"
    y = torch.empty_like(X)
    build(kernel).call_destination_passing(X, y)
    assert y.equal(X * 2) and build(kernel).call_value_returning(X).equal(y)


def test_a_compiled_signature_is_checked():
    kernel = native(HEADERS + TVM_FFI, files=PARTS, destination_passing_style=False)
    with pytest.raises(kg.BuildError, match=r"run\(arg0, arg1\) does not fit .* set that to true"):
        build(kernel)


def test_flags_are_honoured_and_like_named_functions_stay_apart():
    built = [build(quick(compile_options={"cflags": [f"-D FACTOR={n}"]})) for n in (3, 5)]
    assert [function(X)[0, 1] for function in built] == [3, 5]


def test_the_key_covers_all_that_changes_the_binary(monkeypatch, tmp_path):
    def key(kernel, target="sm_90a"):
        return recipe_for(kernel, target).key

    assert key(quick("a")) == key(quick("b")) == key(quick(), "sm_80")
    others = [quick(prefix="//"), native(QUICK_C), quick(binding="torch")]
    others += [quick(compile_options={field: ["-O1"]}) for field in ("cflags", "ld_flags")]
    keys = [key(kernel) for kernel in (quick(), *others)]
    for version in "12":
        wrapper = tmp_path / "compiler"
        wrapper.write_text(f"#!/bin/sh\necho {version}")
        wrapper.chmod(0o755)
        monkeypatch.setenv("CXX", str(wrapper))
        toolchain.compiler_at.cache_clear()
        keys.append(key(quick()))
    keys.append(key(quick(binding="torch")))
    later = toolchain.Torch(toolchain.torch().folder, "2.99", "", None)
    monkeypatch.setattr(toolchain, "torch", lambda: later)
    keys.append(key(quick(binding="torch")))
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (native("int f() { int unused_error; return 1; }\nint g() { return nope; }\nint h() { return nor; }", compile_options={"cflags": ["-Wall"]}), "kernel.cpp:2: 'nope' was not declared"),
        (native('#include "a b.h"', files={"a b.h": "\n\nint x = ;"}), "a b.h:3: expected primary-expression"),
        (native("#include <algorithm>\nstruct S {};\nvoid f(S* s) { std::sort(s, s); }"), "kernel.cpp:3: no match for 'operator<'"),
        (native("#include <absent.h>"), "kernel.cpp:1: absent.h: No such file"),
        (native("int helper(int);\nint f() { return helper(1); }"), "helper(int) is used but never defined"),
        (native("int f() { return 1; }"), "write TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, your_function)"),
        (native("int f() { return 1; }", binding="torch"), "write PYBIND11_MODULE(TORCH_EXTENSION_NAME"),
        (native("int f();", compile_options={"ld_flags": ["-lmade_up"]}), "cannot find -lmade_up"),
        (native("int f();", path="kernel.h"), "none can be compiled"),
        pytest.param(native("__global__ void k() {\n  nope();\n}", path="k.cu"), 'k.cu:2: identifier "nope" is undefined', marks=pytest.mark.nvcc),
    ],
)  # fmt: skip
def test_an_error_gives_the_users_own_file_and_line(kernel, message):
    with pytest.raises(kg.BuildError) as raised:
        build(kernel)
    assert message in str(raised.value)


def test_an_error_in_an_instantiation_under_nvcc_is_placed_where_it_was_asked_for():
    output = (
        "/usr/include/a.h(7): error: no operator matches\n      a < b\n"
        '          detected during instantiation of "void f(T)" at line 12 of src/k.cu\n'
    )
    assert str(error_from(output)) == "k.cu:12: no operator matches"


@pytest.mark.parametrize("suffix", ["cpp", pytest.param("cu", marks=pytest.mark.nvcc)])
def test_no_name_or_flag_reaches_a_shell(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    hostile = "$(touch $MARK) `touch $MARK`; touch $MARK"
    assert library(native("int f();", hostile, f"-{hostile}.{suffix}")).is_file()
    field = "cuda_cflags" if suffix == "cu" else "cflags"
    with pytest.raises(kg.BuildError):
        library(native("int f();", path=f"k.{suffix}", compile_options={field: [f"-DA={hostile}"]}))
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("path", ["k.cpp", pytest.param("k.cu", marks=pytest.mark.nvcc)])
def test_a_header_outside_the_solution_is_watched_too(tmp_path, path):
    flags = dict.fromkeys(("cflags", "cuda_cflags"), (f"-I{tmp_path}",))
    kernel = native(
        '#include "outer.h"\nconst char* word = WORD;', path=path, compile_options=flags
    )
    for word in ("earlier", "more recent"):
        (tmp_path / "outer.h").write_text(f'#define WORD "{word}"')
        assert word.encode() in library(kernel).read_bytes()
    assert library(kernel).stat().st_mtime_ns == library(kernel).stat().st_mtime_ns


def test_a_declared_library_that_is_absent_is_the_machines_lack():
    with pytest.raises(UnavailableError, match="Absent 2 was not found"):
        library(native("#include <absent/all.h>", dependencies=["Absent 2"]))
    with pytest.raises(UnavailableError, match="too old"):
        raise error_from("g++: error: unrecognized command-line option '-std=c++20'")


def test_builds_at_once_compile_once(tmp_path, monkeypatch):
    wrapper = tmp_path / "counting"
    wrapper.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nsleep 0.2\nexec c++ "$@"')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    builders = [FORK.Process(target=library, args=[quick()]) for _ in range(4)]
    for builder in builders:
        builder.start()
    for builder in builders:
        builder.join()
    assert [builder.exitcode for builder in builders] == [0] * 4
    assert (tmp_path / "calls").read_text().count("-c src/kernel.cpp") == 1


def test_a_killed_build_leaves_no_entry_and_clearing_spares_a_running_one(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_CACHE_PATH", str(tmp_path))
    (tmp_path / "python").mkdir()
    (tmp_path / "python/mine.txt").touch()

    def stall(folder):
        (folder / "half").touch()
        signal.pause()

    kernel = quick(prefix="// killed\n")
    key = recipe_for(kernel, "sm_90a").key
    builder = FORK.Process(target=cache.entry, args=["libraries", key, stall])
    builder.start()
    (half,) = wait_for(lambda: list(tmp_path.glob("libraries/*/half")))
    cache.clear()
    assert half.exists()
    os.kill(builder.pid, signal.SIGKILL)
    builder.join()
    assert build(kernel)(X).equal(X * 2)
    assert [path.name for path in tmp_path.glob("libraries/*")] == [key]
    assert cache.usage()[0].entries == 1
    cache.clear()
    assert not any(usage.entries for usage in cache.usage())
    assert (tmp_path / "python/mine.txt").exists()


def test_waiting_for_a_core_is_no_timeout_and_sleeping_is(tmp_path, monkeypatch):
    wrapper, core = tmp_path / "crowded", min(os.sched_getaffinity(0))
    spin = f"taskset -c {core} timeout 4 sh -c 'while :; do :; done'"
    crowded = f'({spin} &); sleep 0.1; exec taskset -c {core} nice -n 19 c++ "$@"'
    wrapper.write_text(f'#!/bin/sh\ncase "$*" in *-DSLEEP*) sleep 99;; *" -c "*) {crowded};; esac\nexec c++ "$@"')  # fmt: skip
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    assert compiled(recipe_for(quick(), "sm_90a"), limit_s=1.5).exists()
    with pytest.raises(BuildTimeout):
        compiled(recipe_for(quick(compile_options={"cflags": ["-DSLEEP"]}), "sm_90a"), limit_s=0.5)


@pytest.mark.usefixtures("unshared_fork_server")
def test_a_build_has_a_time_limit_and_costs_only_its_own_results(tmp_path):
    slow = native(SLOW, "a_slow", compile_options=SLOW_FLAGS)
    broken = native("int x = ;", "broken")
    found = evaluate(dataset(tmp_path, slow, broken, quick(), solution()), timeout_seconds=3)
    assert {
        name: (results[0].status, results[0].kernelgauge.phase) for name, results in found.items()
    } == {
        "a_slow": ("TIMEOUT", "build"),
        "broken": ("COMPILE_ERROR", "build"),
        "quick": ("PASSED", None),
        "sum": ("PASSED", None),
    }
    assert "int x = ;" in found["broken"][0].log
    flag = SLOW_FLAGS["cflags"][0]
    assert not [p for p in psutil.process_iter(["cmdline"]) if flag in (p.info["cmdline"] or ())]


def test_a_missing_tool_or_library_is_a_skip_that_says_what_to_install(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("CXX", "no-such-compiler")
    hosted = solution("import helion\ndef run(x): pass", "hosted")
    assert evaluate(dataset(tmp_path, quick(), native("//", "gpu", "k.cu"))) == {}
    assert "install g++" in caplog.text and "CUDA needs a GPU" in caplog.text
    with pytest.raises(UnavailableError, match="pip install helion"):
        blame_machine(ModuleNotFoundError(name="helion"), hosted)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(UnavailableError, match="cuda-toolkit"):
        library(native("//", path="k.cu"))


@pytest.mark.nvcc
def test_libraries_are_found_from_dependencies_or_includes(tmp_path, monkeypatch):
    kernel = native("#include <cutlass/cutlass.h>\nstatic_assert(MINE);", path="k.cu")
    assert needs.libraries_of(kernel) == ["cutlass"]
    assert needs.libraries_of(quick(dependencies=["cuBLAS >= 12", "CUDNN"])) == ["cublas", "cudnn"]
    (tmp_path / "include/cutlass").mkdir(parents=True)
    (tmp_path / "include/cutlass/cutlass.h").write_text("#define MINE 1")
    monkeypatch.setenv("CUTLASS_DIR", str(tmp_path))
    assert library(kernel).is_file()


@pytest.mark.nvcc
def test_another_gpus_code_is_a_skip():
    flags = {"cuda_cflags": ["-gencode arch=compute_100a,code=sm_100a"]}
    with pytest.raises(UnavailableError, match="compiled for sm_100a, and the GPU is sm_90a"):
        library(native("//", path="k.cu", compile_options=flags))
    newer = '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }'
    assert library(native(newer, path="k.cu")).is_file()
    with pytest.raises(UnavailableError, match="needs another GPU architecture"):
        compiled(recipe_for(native(newer, path="k.cu"), "sm_80"))


@pytest.mark.parametrize(
    ("code", "runs"),
    [("sm_80", "sm_80 sm_86"), ("sm_86", "sm_86"), ("sm_90a", "sm_90a"), ("compute_86", "sm_86 sm_90a sm_100a")],
)  # fmt: skip
def test_which_code_runs_where(code, runs):
    gpus = ("sm_80", "sm_86", "sm_90a", "sm_100a")
    assert [gpu for gpu in gpus if architecture.runs_on(code, gpu)] == runs.split()


def test_host_code_is_never_given_a_gpus_pointers():
    with pytest.raises(UnavailableError, match="choose the device cpu"):
        needs.check_device(quick(), on_gpu=True)
    needs.check_device(native(TORCH), on_gpu=True)


@pytest.mark.nvcc
def test_the_starters_cuda_compiles_without_a_gpu():
    with closing(Lookup(None)) as starter:
        kernel = starter.dataset().get_solution("rmsnorm_cuda")
        assert callable(kg.build(starter.definition(kernel.definition), kernel))


@pytest.mark.gpu
def test_the_starters_compiled_solutions_pass_on_the_callers_stream():
    names = ["rmsnorm_cuda", "gemm_cublas", "silu_and_mul_cuda_torch"]
    with closing(Lookup(None)) as starter:
        opened = starter.dataset()
        found = evaluate(opened, "cuda", solutions=names)
        for name in names:
            assert {e.status.value for e in found[name]} == {"PASSED"}, found[name][0].log
        for kernel in map(opened.get_solution, names):
            problem = opened.definitions[kernel.definition]
            shapes = problem.get_input_shapes(dict.fromkeys(problem.var_axes, 64))
            types = problem.torch_input_dtypes
            inputs = [
                torch.randn(s, dtype=t, device="cuda") for s, t in zip(shapes, types, strict=True)
            ]
            with torch.cuda.stream(torch.cuda.Stream()):
                # A graph captures only what is launched on the capturing stream.
                graph, built = torch.cuda.CUDAGraph(), kg.build(problem, kernel)
                torch.cuda.synchronize()
                eager = built(*inputs)
                with torch.cuda.graph(graph):
                    captured = built(*inputs)
                captured.zero_()
                graph.replay()
                assert captured.equal(eager)

"""A tool that torch's or Triton's own builders lack is a skip. A fault in the source is not."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from making import COMMAND, QUICK_C, dataset, definition, evaluate, native, solution

import kernelgauge as kg
from kernelgauge.building.blame import blame_machine, error_from, extension_fault
from kernelgauge.building.running import run
from kernelgauge.building.time_limit import TimeLimit
from kernelgauge.building.tracebacks import describe
from kernelgauge.errors import BuildError, UnavailableError


def inline(source="int one;", name="inline", options="", **spec):
    return solution(
        "from torch.utils.cpp_extension import load_inline\n"
        f"load_inline('one', {source!r}, is_python_module=False, no_implicit_headers=True{options})\n"
        "def run(x): return x + x",
        name,
        **spec,
    )


def only_tools(monkeypatch, folder, *names):
    folder.mkdir()
    for name in names:
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.delenv("CC", raising=False)


def test_without_a_compiler_right_solutions_are_skipped(tmp_path, monkeypatch, caplog):
    only_tools(monkeypatch, tmp_path / "bin", "sh", "which")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    compiled = solution("twice = torch.compile(lambda x: x + x)\ndef run(x): return twice(x)")
    loud = inline(name="loud", options=", verbose=True")
    assert evaluate(dataset(tmp_path / "data", inline("int two;"), loud, compiled)) == {}
    assert caplog.text.count("extensions need c++, which was not found; install g++") == 2
    assert "torch.compile needs g++" in caplog.text


def test_our_ninja_serves_without_being_on_the_path(tmp_path, monkeypatch):
    if not Path(sysconfig.get_path("scripts"), "ninja").exists():
        pytest.skip("the package's dependencies are not installed beside this Python")
    only_tools(monkeypatch, tmp_path / "bin", "sh", "which", "c++", "as", "ld")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    assert kg.build(definition(), inline("int three;"))(torch.ones(1, 64)).sum() == 128


def test_a_wrong_extension_is_rejected_in_the_compilers_words_and_cuda_waits_for_a_gpu(
    tmp_path, caplog
):
    for_gpu = inline(name="gpu", options=", cuda_sources='__global__ void none() {}'")
    wrong = [inline("int one = missing;", str(loud), f", verbose={loud}") for loud in (False, True)]
    lacking = [
        inline("#include <absent/a.h>", f"lacking{loud}", f", verbose={loud}", dependencies=["absent"])
        for loud in (False, True)
    ]  # fmt: skip
    found = evaluate(dataset(tmp_path, for_gpu, *wrong, *lacking))
    assert sorted(found) == ["False", "True"] and caplog.text.count("absent was not found") == 2
    for (result,) in found.values():
        reason = result.kernelgauge.reason
        assert result.status == "COMPILE_ERROR"
        assert "main.py:3" in reason and "missing" in reason and "-isystem" not in reason
    assert "CUDA needs a GPU" in caplog.text


NVCC = "FAILED: cuda.cuda.o\n/usr/bin/nvcc -c cuda.cu\n"
REFUSED = NVCC + "nvcc fatal   : Unsupported gpu architecture 'compute_90'"


@pytest.mark.parametrize(
    ("output", "source", "remedy"),
    [
        (REFUSED, "", "install another toolkit"),
        (REFUSED, "# -arch=sm_90", None),
        (NVCC + "ptxas a.ptx, line 2; error   : Instruction 'wgmma.fence' not supported on .target 'sm_90'", "", None),
        ("FAILED: a.so\n/usr/bin/ld: cannot find -lcudart: No such file or directory", "", "set CUDA_HOME"),
        (NVCC + "cuda.cu:1:10: fatal error: cublas_v2.h: No such file or directory", "", "set CUDA_HOME"),
        (NVCC + "cuda.cu:1:10: fatal error: made_up.h: No such file or directory", "", None),
        ("FAILED: main.o\nmain.cpp:1:10: fatal error: cuda.h: No such file or directory", "", None),
        ("FAILED: main.o\nc++: fatal error: Killed signal terminated program cc1plus", "", "free some"),
    ],
)  # fmt: skip
def test_an_extensions_flags_are_its_own_and_its_toolkit_is_the_machines(output, source, remedy):
    if remedy:
        with pytest.raises(UnavailableError, match=remedy):
            extension_fault(output, solution(source))
    else:
        assert extension_fault(output, solution(source)) in output.splitlines()[-1]


def with_mounted_cache(tmp_path, mount_options, *command):
    (cache := tmp_path / "cache").mkdir()
    script = f'mount -t tmpfs -o {mount_options} tmpfs "$KERNELGAUGE_CACHE_PATH" && exec "$@"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    options = {"env": os.environ | {"KERNELGAUGE_CACHE_PATH": str(cache)}, "capture_output": True}
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], **options).returncode:
        pytest.skip("needs a mount namespace of its own")
    return subprocess.run([*mounted, *command], **options).stdout


def test_a_cache_from_which_nothing_may_run_is_a_skip(tmp_path):
    dataset(tmp_path / "data", inline(), native(QUICK_C))
    printed = with_mounted_cache(tmp_path, "noexec", *COMMAND, "run", tmp_path / "data", "--device", "cpu")  # fmt: skip
    assert printed.count(b"mounted noexec") == 2 and b"0 rejected, 2 skipped" in printed


FILLS_UP = """
import pathlib, tempfile
from kernelgauge.building import cache, running, time_limit
from kernelgauge.serving.control import can_build
for free in range(0, 72, 4):
    with tempfile.TemporaryDirectory(dir=cache.cache_root()) as name:
        (folder := pathlib.Path(name)).joinpath("a.c").write_text("char many[9999] = {1};")
        (folder / "filler").write_bytes(bytes((124 - free) << 10))
        try:
            running.run([["cc", "-shared", "a.c"]], folder, time_limit.TimeLimit(60))
            print("built")
        except Exception as error:
            print(type(error).__name__)
print(can_build("triton", True))
"""


def test_a_disk_that_fills_up_at_any_step_of_a_build_is_a_skip(tmp_path):
    printed = with_mounted_cache(tmp_path, "size=128k", sys.executable, "-c", FILLS_UP)
    assert set(printed.split()) == {b"UnavailableError", b"built", b"False"}


@pytest.mark.parametrize("signal", ["KILL", "TERM", "STOP", "SEGV"])
@pytest.mark.parametrize("program", ["c++", "cc1plus", "as", "ld"])
def test_a_compiler_that_is_ended_from_outside_is_a_skip(tmp_path, program, signal):
    (tmp_path / program).write_text(f"#!/bin/sh\nkill -{signal} $$")
    (tmp_path / program).chmod(0o755)
    (tmp_path / "a.cpp").write_text("int main() {}")
    command = ["./c++" if program == "c++" else "g++", "-B.", "a.cpp"]
    with pytest.raises(BuildError if signal == "SEGV" else UnavailableError):
        run([command], tmp_path, TimeLimit(1 if signal == "STOP" else 60))


@pytest.mark.parametrize(
    "output",
    ["", "nvcc: Terminated", "\nCompilation terminated.", "Failed to preprocess host compiler properties."],
)  # fmt: skip
def test_what_nvcc_says_when_it_is_cut_short_counts_only_with_no_error_beside_it(output):
    assert isinstance(error_from(output), UnavailableError)
    assert isinstance(error_from(f"a.cu(1): catastrophic error: no\n{output}"), BuildError)


@pytest.fixture
def extensions(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    return pytest.importorskip("torch.utils.cpp_extension")


def lack_behind(failing):
    with pytest.raises(Exception) as raised:
        failing()
    wrapped = ValueError("the solution's own words")
    wrapped.__cause__ = raised.value
    for error in (wrapped, raised.value):
        with pytest.raises(UnavailableError) as lack:
            blame_machine(error, solution())
    return str(lack.value)


def test_without_ninja(tmp_path, monkeypatch, extensions):
    only_tools(monkeypatch, tmp_path / "bin")
    assert "pip install ninja" in lack_behind(lambda: extensions.load_inline("no_ninja", ""))


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a torch with CUDA")
def test_without_the_cuda_toolkit(monkeypatch, extensions):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(extensions, "CUDA_HOME", None)
    assert "set CUDA_HOME" in lack_behind(lambda: extensions.load_inline("no_nvcc", "", "int a;"))


@pytest.mark.nvcc
@pytest.mark.skipif(torch.version.cuda is None, reason="needs a torch with CUDA")
def test_with_every_tool_wrong_cuda_is_the_solutions_fault(monkeypatch, extensions):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    with pytest.raises(RuntimeError) as raised:
        extensions.load_inline("wrong", "", "int a = missing;", no_implicit_headers=True)
    blame_machine(raised.value, solution())
    assert describe(raised.value).endswith('identifier "missing" is undefined')


def test_without_pythons_headers(tmp_path, monkeypatch, extensions):
    monkeypatch.setitem(sysconfig.get_config_vars(), "installed_base", str(tmp_path))
    source, options = "#include <Python.h>", {"no_implicit_headers": True}
    assert "python3-dev" in lack_behind(lambda: extensions.load_inline("bare", source, **options))


@pytest.mark.parametrize("lacking", ["python3-dev", "gcc"])
def test_what_tritons_launcher_lacks(tmp_path, monkeypatch, lacking):
    build = pytest.importorskip("triton.runtime.build")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    if lacking == "gcc":
        only_tools(monkeypatch, tmp_path / "bin")
        getattr(getattr(build, "_find_compiler", None), "cache_clear", lambda: None)()
    else:
        monkeypatch.setitem(sysconfig.get_config_vars(), "installed_base", str(tmp_path))
    assert lacking in lack_behind(lambda: build.compile_module_from_src("#include <Python.h>", "m"))

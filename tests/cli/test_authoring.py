"""check, new, pack, unpack, export, cache and doctor, mostly as processes."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from dialects import sol_problem, write
from making import EXAMPLES, QUICK_C, cli, dataset, definition, json_lines, native, started_cli

import kernelgauge as kg
from kernelgauge.authoring import packing
from kernelgauge.building import toolchain
from kernelgauge.cli.main import main

ON_CPU = ("--device", "cpu")
REFERENCE = """import torch
def run(table, index, total, scale):
    total += table.sum()
    return table[index] * scale, index.max()
def get_inputs():
    return [torch.rand(9, 4), torch.randint(9, (5,)), torch.zeros(()), 0.5]
"""
RIGHT = "def gather(t, i, total, s):\n    total += t.sum()\n    return s * t[i], max(i)\n"


def test_check_against_a_reference_file(tmp_path):
    kernel = "from .parts.inner import gather\ndef run(*args): return gather(*args)"
    write(tmp_path, {"ref.py": REFERENCE, "k.py": kernel, "parts/inner.py": RIGHT, "other.py": "("})
    done = cli("check", "k.py", "--reference", "ref.py", *ON_CPU, "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (trace,) = json_lines(done.stdout)
    assert trace["evaluation"]["kernelgauge"]["distinct_inputs"] >= 24
    assert "PASSED" in done.stderr and "speedup" in done.stderr

    write(tmp_path, {"parts/inner.py": RIGHT.replace("total +=", "total +")})
    done = cli("check", "k.py", "--reference", "ref.py", *ON_CPU, cwd=tmp_path)
    assert done.returncode == 1 and 'in-place input "total"' in done.stdout


def test_a_reference_that_seeds_itself_still_catches_a_stored_answer(tmp_path):
    reference = "import torch\ndef run(x): return x * 2\ndef get_inputs():\n    return torch.randn(9, generator=torch.Generator().manual_seed(0))"
    stores = "kept = []\ndef run(x):\n    kept[:] = kept or [x * 2]\n    return kept[0]"
    write(tmp_path, {"ref.py": reference, "k.py": stores})
    done = cli("check", "k.py", "--reference", "ref.py", *ON_CPU, cwd=tmp_path)
    assert done.returncode == 1 and "final checks" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "reference", "words"),
    [
        ([], "", "k.py: names no definition; give --definition"),
        (["--definition", "rmsnorm"], "", 'no definition "rmsnorm"; name another --dataset, or one such as rmsnorm_h4096'),
        (["--reference", "ref.py"], "def run(x): pass", "ref.py: define both run(...) and get_inputs()"),
        (["--reference", "ref.py"], "def run(x): pass\ndef get_inputs(): 1 / 0", "ref.py:2: ZeroDivisionError"),
        (["--reference", "ref.py"], "def run(x, a=1, b=0): pass\ndef get_inputs(): return {'x': 1, 'b': 5}", "without a gap"),
        (["--reference", "ref.py"], "import torch\nrun = torch.sin\ndef get_inputs(): return torch.ones(2)", "call it from a def run"),
    ],
)  # fmt: skip
def test_check_exits_2_when_it_can_give_no_verdict(
    tmp_path, monkeypatch, capfd, arguments, reference, words
):
    write(tmp_path, {"ref.py": reference, "k.py": RIGHT})
    monkeypatch.chdir(tmp_path)
    assert main(["check", "k.py", *arguments, *ON_CPU]) == 2
    errors = capfd.readouterr().err
    assert words in errors and "Traceback" not in errors


@pytest.mark.nvcc
def test_cuda_errors_show_without_a_gpu(tmp_path):
    dataset(tmp_path)
    write(tmp_path, {"k.cu": '#include "own.h"', "own.h": "\nint x = nope;"})
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = cli("check", "k.cu", "--definition", "double", cwd=tmp_path, env=hidden)
    assert done.returncode == 1 and 'own.h:2: identifier "nope" is undefined' in done.stdout
    write(tmp_path, {"own.h": "int x;"})
    done = cli("check", "k.cu", "--definition", "double", cwd=tmp_path, env=hidden)
    assert done.returncode == 2 and "it compiles, but CUDA needs a GPU" in done.stderr


@pytest.mark.usefixtures("quiet_cores")
def test_watch_checks_each_save_with_the_reference_run_once(tmp_path):
    calls = tmp_path / "calls"
    reference = f"def run(x):\n    print(file=open({str(calls)!r}, 'a'))\n    return x * 2"
    dataset(tmp_path / "set", definition(reference))
    write(tmp_path, {"k.py": "def run(x): return x"})
    arguments = ("check", "k.py", "--definition", "double", "--dataset", "set", "--watch", "--json")
    with started_cli(*arguments, *ON_CPU, cwd=tmp_path) as watch:

        def verdict():
            return json.loads(watch.stdout.readline())["evaluation"]["status"]

        assert verdict() == "INCORRECT_NUMERICAL"
        made = []
        for source, status in (
            ("def run(x:", "COMPILE_ERROR"),
            ("def run(x): return x + x", "PASSED"),
            ("def run(x): return 2 * x", "PASSED"),
        ):
            write(tmp_path, {"k.py.new": source})
            made.append(calls.read_text())
            (tmp_path / "k.py.new").replace(tmp_path / "k.py")
            assert verdict() == status
        # Only the first pass calls it again: to count its work, and on hard inputs.
        assert made[0] == made[1] != made[2] == calls.read_text()
        watch.send_signal(signal.SIGINT)
        assert watch.wait(60) == 130


def test_watch_checks_a_save_of_an_imported_module(tmp_path):
    dataset(tmp_path / "set")
    write(
        tmp_path,
        {
            "in/k.py": "import helper\ndef run(x): return helper.run(x)",
            "helper.py": "def run(x): return x * 2",
        },
    )
    arguments = ("check", "in/k.py", "--definition", "double", "--dataset", "set", "--watch")
    with started_cli(*arguments, "--json", *ON_CPU, cwd=tmp_path) as watch:
        assert json.loads(watch.stdout.readline())["evaluation"]["status"] == "PASSED"
        write(tmp_path, {"helper.py": "def run(x): return x * 0"})
        assert json.loads(watch.stdout.readline())["evaluation"]["status"] == "INCORRECT_NUMERICAL"


def test_new_writes_a_folder_that_check_takes(tmp_path):
    made = cli("new", "rmsnorm_h4096", "--language", "python", cwd=tmp_path)
    assert (tmp_path / made.stdout.strip()).is_file()
    assert cli("check", "rmsnorm_h4096_python", *ON_CPU, cwd=tmp_path).returncode == 0
    again = cli("new", "rmsnorm_h4096", "--language", "python", cwd=tmp_path)
    assert again.returncode == 2 and "is not empty" in again.stderr


def test_pack_reads_the_starter_kits_layout(tmp_path):
    config = '[solution]\nname = "n"\ndefinition = "d"\nauthor = "a"\n[build]\nlanguage = "triton"\nentry_point = "kernel"'
    kit = {"solution/triton/kernel.py": "def kernel(x): pass", "solution/cuda/kernel.cu": "//"}
    write(tmp_path, {"config.toml": config, "scripts/pack.py": "#", **kit})
    assert cli("pack", tmp_path, "--author", "b", "--output", tmp_path).returncode == 0
    packed = kg.Solution.model_validate_json((tmp_path / "solution.json").read_text())
    assert (packed.name, packed.author, packed.spec.entry_point) == ("n", "b", "kernel.py::kernel")
    assert [source.path for source in packed.sources] == ["kernel.py"]
    assert cli("unpack", "solution.json", cwd=tmp_path).stdout == "n\n"
    assert packing.solution_from(tmp_path / "n") == packed


def test_pack_adds_a_solution_to_a_dataset_where_it_is_read(tmp_path, capfd):
    dataset(root := tmp_path / "set")
    write(tmp_path, {"k.py": "def run(x): return x + x"})
    command = ["pack", str(tmp_path / "k.py"), "--output", str(root), "--definition"]
    assert main([*command, "double"]) == 0
    assert capfd.readouterr().out == f"{root}/solutions/unknown/test/double/k.json\n"
    assert kg.TraceSet.from_path(root).get_solution("k").definition == "double"
    assert main([*command, "dubble"]) == 2 and "such as double" in capfd.readouterr().err


def test_an_output_that_is_a_device_is_not_replaced_by_a_file(tmp_path, capfd):
    write(tmp_path, {"k.py": "def run(x): pass"})
    os.mkfifo(pipe := tmp_path / "pipe")
    assert main(["pack", str(tmp_path / "k.py"), "--definition", "d", "--output", str(pipe)]) == 1
    assert pipe.is_fifo() and "it is a folder or a device" in capfd.readouterr().err


def test_export_finds_a_kernels_definition_as_check_does(tmp_path):
    write(problem := sol_problem(tmp_path), {"own.c": QUICK_C})
    command = ["export", str(problem / "own.c"), "--output", str(tmp_path / "out")]
    assert cli(*command).returncode == 0
    manifest = json.loads((tmp_path / "out/own.manifest.json").read_text())
    assert manifest["definition"] == json.loads((problem / "definition.json").read_text())["name"]
    both = cli(*command, "--reference", "ref.py", "--definition", "d")
    assert both.returncode == 2 and "--reference stands for the definition" in both.stderr


def test_a_machine_without_a_compiler_loads_an_exported_library(tmp_path):
    dataset(tmp_path / "set", native(QUICK_C, destination_passing_style=True))
    done = cli("export", "native", "--dataset", "set", "--output", "out", cwd=tmp_path)
    manifest = json.loads((tmp_path / done.stdout.strip()).read_text())
    assert (manifest["version"], manifest["library"], manifest["symbol"]) == (1, "native.so", "run")
    bare = {"CXX": "none", "KERNELGAUGE_CACHE_PATH": str(tmp_path / "empty")}
    bare = os.environ | bare | {"KERNELGAUGE_LIBRARY_PATH": "elsewhere:out"}
    assert "1 passed" in cli("run", "set", *ON_CPU, cwd=tmp_path, env=bare).stdout
    with (tmp_path / "out/native.so").open("ab") as library:
        library.write(b"changed")
    refused = cli("run", "set", *ON_CPU, cwd=tmp_path, env=bare)
    assert refused.returncode == 2 and "install g++" in refused.stderr


def test_one_exported_file_is_called_from_each_host(tmp_path, device):
    kernel = EXAMPLES / ("kernel.cu" if device == "cuda" else "kernel.cpp")
    problem = ("--reference", EXAMPLES / "reference.py")
    done = cli("check", kernel, *problem, "--device", device)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("1 x axpy(" in done.stdout) == (device == "cuda")
    assert cli("export", kernel, *problem, "--output", tmp_path).returncode == 0
    (library,) = tmp_path.glob("*.so")
    (home,) = toolchain.package_folders("tvm_ffi")
    compiler = [toolchain.nvcc().path, "-DON_GPU"] if device == "cuda" else ["c++"]
    flags = [f"-I{home}/include", f"-L{home}/lib", "-ltvm_ffi", "-Xlinker", f"-rpath={home}/lib"]
    subprocess.run(
        [*compiler, "-std=c++20", EXAMPLES / "from_cpp.cc", *flags], cwd=tmp_path, check=True
    )
    hosts = [
        [tmp_path / "a.out", library],
        [sys.executable, EXAMPLES / "from_torch.py", library, device],
    ]
    if device == "cuda":
        pytest.importorskip("cupy")
        hosts.append([sys.executable, EXAMPLES / "from_cupy.py", library])
    assert [subprocess.check_output(host, text=True) for host in hosts] == ["1 3 5 7\n"] * len(
        hosts
    )


@pytest.mark.gpu
@pytest.mark.parametrize("package", ["triton", "cupy"])
def test_the_python_hosted_examples_pass(package):
    pytest.importorskip(package)
    done = cli("check", EXAMPLES / f"kernel_{package}.py", "--reference", EXAMPLES / "reference.py")
    assert done.returncode == 0 and "1 x axpy" in done.stdout, done.stdout + done.stderr


def test_cache_shows_and_clears(tmp_path):
    environment = os.environ | {"KERNELGAUGE_CACHE_PATH": str(tmp_path / "cache")}
    dataset(tmp_path / "set", native(QUICK_C))
    cli("export", "native", "--dataset", "set", cwd=tmp_path, env=environment)
    for arguments, entries in (([], "1"), (["clear"], "0")):
        lines = cli("cache", *arguments, env=environment).stdout.splitlines()
        assert lines[0] == str(tmp_path / "cache") and lines[2].split()[:2] == [
            "libraries",
            entries,
        ]


def test_doctor_says_what_works_and_how_to_get_the_rest():
    def examine(**variables):
        lines = cli("doctor", env=os.environ | variables).stdout.splitlines()
        return {subject: rest for subject, *rest in (re.split("  +", line) for line in lines)}

    found = examine()
    assert found["cpp, tvm-ffi"][0] == found["evaluation"][0] == "yes"
    assert "Landlock" in found["sandbox"][1] or "libseccomp" in found["sandbox"][1]
    lacking = examine(CXX="none", CUDA_VISIBLE_DEVICES="")
    assert lacking["GPU"][0] == lacking["cpp, torch"][0] == "no"
    assert "install g++" in lacking["cpp, torch"][1]


@pytest.mark.parametrize(("suffix", "better"), [("CPP", ".cpp"), ("c++", "one of"), ("hpp", "one of")])  # fmt: skip
def test_an_unknown_suffix_is_not_taken_for_python(tmp_path, capsys, suffix, better):
    (tmp_path / f"kernel.{suffix}").write_text("#include <cstdio>")
    command = ["pack", str(tmp_path / f"kernel.{suffix}"), "--definition", "double"]
    assert main([*command, "--output", str(tmp_path / "s.json")]) == 2
    assert f"rename it to end in {better}" in capsys.readouterr().err


def test_an_autotuner_under_the_interpreter_is_not_told_to_set_its_variable(tmp_path):
    pytest.importorskip("triton")
    source = """import torch, triton, triton.language as tl
@triton.autotune([triton.Config({"N": 64}), triton.Config({"N": 128})], [])
@triton.jit
def clear(y, N: tl.constexpr): tl.store(y, 0)
def run(x): clear[(1,)](x.clone())
"""
    (tmp_path / "k.py").write_text(source)
    (tmp_path / "ref.py").write_text("import torch\ndef run(x): return -x\ndef get_inputs(): return [torch.rand(9)]")  # fmt: skip
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    done = cli("check", "k.py", "--reference", "ref.py", "--device", "cpu", cwd=tmp_path, env=variables)  # fmt: skip
    assert done.returncode == 2 and "can't autotune" in done.stderr

"""Each solution has an empty working and temporary folder of its own, removed afterwards."""

import os
import random
import re
from pathlib import Path

import pytest
from making import cli, dataset, evaluate, solution

BUILDS_IF_MISSING = """
import os, pathlib, tempfile
print("in", os.getcwd(), os.getpid(), os.listdir())
built = pathlib.Path({place}, "factor")
if not built.exists():
    built.write_text("{factor}")
    os.mkdir("build")
    os.symlink({kept!r}, "link")
factor = int(built.read_text())
def run(x): return x * factor
"""


@pytest.mark.usefixtures("unshared_fork_server")
@pytest.mark.parametrize("place", ["'.'", "tempfile.gettempdir()", "os.environ['TMPDIR']"])
def test_a_solution_finds_nothing_of_the_last_ones(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    (kept := tmp_path / "kept").mkdir()
    (kept / "file").touch()
    sources = (BUILDS_IF_MISSING.format(place=place, factor=n, kept=str(kept)) for n in (2, 3))
    found = evaluate(dataset(tmp_path / "set", *map(solution, sources, ("a_right", "b_wrong"))))
    assert [results[0].status for results in found.values()] == ["PASSED", "INCORRECT_NUMERICAL"]
    seen = [re.search(r"in (\S+) \d+ (.*)", results[0].log).groups() for results in found.values()]
    assert [(Path(folder).exists(), listed) for folder, listed in seen] == [(False, "[]")] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept", "set"]
    assert (kept / "file").exists()


def test_tidying_up_spares_the_results_and_a_crash_leaves_no_folder(tmp_path):
    tidies = "import shutil\nshutil.rmtree('traces', ignore_errors=True)\ndef run(x): return x + x"
    crashes = "import os\nopen('big', 'w')\nos.abort()"
    dataset(tmp_path, solution(name="a"), solution(tidies, "b"), solution(crashes, "c"))
    (scratch := tmp_path / "scratch").mkdir()
    variables = {**os.environ, "TMPDIR": str(scratch)}
    assert cli("run", ".", "--device", "cpu", cwd=tmp_path, env=variables).returncode == 0
    assert "".join(p.read_text() for p in tmp_path.glob("traces/**/*.jsonl")).count("\n") == 3
    assert not [*scratch.glob("kg-*")]


def test_relative_places_still_count_from_the_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("lib")
    monkeypatch.setenv("KERNELGAUGE_CACHE_PATH", "cache")
    monkeypatch.setenv("MODEL_PATH", "someone/model")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/doubling.py").write_text("def run(x): return x + x")
    (tmp_path / "weights").touch()
    uses = "import os\nassert os.environ['MODEL_PATH'] == 'someone/model'\nfrom doubling import run"
    found = evaluate(dataset(tmp_path / "set", solution(uses), solution("open('weights')", "reads")))  # fmt: skip
    assert found["sum"][0].status == "PASSED"
    assert [*tmp_path.glob("cache/python/*/main.py")]
    assert "runs in an empty folder" in found["reads"][0].kernelgauge.reason


def test_compilers_see_one_name_for_every_folder_and_shells_see_the_real_one(tmp_path):
    source = """
        import ctypes, os
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        print(getenv(b"PWD"), os.getcwd(), flush=True)
        assert os.path.samefile(getenv(b"PWD"), ".") and os.environ["PWD"] == os.getcwd()
        os.system("mkdir build && cd build && cd .. && echo $PWD")
        def run(x): return x + x
    """
    opened = dataset(tmp_path, solution(source, "a"), solution(source, "b"))
    found = [result for (result,) in evaluate(opened, use_isolated_runner=True).values()]
    assert [result.status for result in found] == ["PASSED"] * 2
    names, folders, in_shells = zip(*(result.log.split() for result in found), strict=True)
    assert (len({*names}), len({*folders})) == (1, 2) and in_shells == folders


def test_inductors_precompiled_header_outlasts_the_folder(tmp_path):
    source = f"""
        import glob, os
        run = torch.compile(lambda x: x + x + 0 * x.clamp(max={random.random()}))  # not in its cache
        run(torch.ones(5, 64))
        from torch._inductor.codecache import _precompile_header as precompile
        assert precompile.cache_info().currsize, "it used no header"
        assert not glob.glob("**/*.[gp]ch", recursive=True)
        assert glob.glob(os.environ["TORCHINDUCTOR_CACHE_DIR"] + "/precompiled_headers/*.[gp]ch")
    """
    (result,) = evaluate(dataset(tmp_path, solution(source)), hard_inputs=False)["sum"]
    assert result.status == "PASSED", result.log


@pytest.mark.gpu
def test_what_nvrtc_has_compiled_for_one_process_serves_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_CACHE_PATH", str(tmp_path / "cache"))
    source = """
        import glob, os
        from cuda.bindings import nvrtc
        text = b'extern "C" __global__ void one(int* x) { *x = 1; }'
        entries = lambda: len(glob.glob(os.environ["CUDA_CACHE_PATH"] + "/*/*/*"))
        before, program = entries(), nvrtc.nvrtcCreateProgram(text, b"one.cu", 0, [], [])[1]
        assert not nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_80"])[0]
        print(entries() - before)
        def run(x): return x + x
    """
    opened = dataset(tmp_path / "set", solution(source, "a"), solution(source, "b"))
    found = evaluate(opened, "cuda", use_isolated_runner=True)
    added = sorted(int(result.log) for (result,) in found.values())
    if added == [0, 0]:
        pytest.skip("this NVRTC caches nothing; that needs CUDA 12.9")
    assert added[0] == 0

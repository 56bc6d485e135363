"""Installed modules without bytecode are compiled once, and never run from stale or damaged code."""

import os
import py_compile
import subprocess
import sys

import pytest
from making import cli, dataset, evaluate, json_lines, solution

PROGRAM = """
import sys
from kernelgauge.building.bytecode import keep_bytecode
keep_bytecode()
sys.addaudithook(lambda event, given: event == "compile" and "library" in str(given[1]) and print("compiled"))
import library
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "library.py").write_text("print('one')")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("KERNELGAUGE_CACHE_PATH", str(tmp_path / "cache"))
    return folder / "library.py"


def imported(*flags):
    return subprocess.check_output([sys.executable, *flags, "-c", PROGRAM], text=True).split()


def kept(tmp_path, words):
    return [file for file in tmp_path.glob("cache/bytecode/*/*") if words in file.read_bytes()]


def test_a_module_is_compiled_once_and_nothing_is_written_beside_it(library):
    assert [imported(), imported()] == [["compiled", "one"], ["one"]]
    assert [*library.parent.iterdir()] == [library]


def test_preparing_the_cache_keeps_what_evaluations_import(library, tmp_path, monkeypatch):
    library.with_name("triton.py").write_text("print('stands in')")
    monkeypatch.setenv("CXX", "/bin/true")  # or the headers would take minutes
    cli("cache", "prepare")
    assert kept(tmp_path, b"stands in")


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(library):
    imported()
    status = library.stat()
    library.write_text("print('two')")
    os.utime(library, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert imported() == ["compiled", "two"]


def test_optimised_code_is_kept_apart(library):
    library.write_text("print(__debug__)")
    assert [imported("-O")[-1], imported()[-1]] == ["False", "True"]


@pytest.mark.parametrize("harm", [lambda b: b"", lambda b: b[:-9], lambda b: b.replace(b"one", b"two")])  # fmt: skip
def test_a_damaged_file_is_made_again(library, tmp_path, harm):
    imported()
    (file,) = kept(tmp_path, b"library.py")
    file.write_bytes(harm(file.read_bytes()))
    assert [imported(), imported()] == [["compiled", "one"], ["one"]]


def test_a_module_with_bytecode_of_its_own_needs_none(library, tmp_path):
    py_compile.compile(library)
    assert imported() == ["one"] and not kept(tmp_path, b"library.py")


def test_a_cache_that_cannot_be_written_only_costs_time(library, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert [imported(), imported()] == [["compiled", "one"]] * 2


def test_a_run_keeps_a_librarys_code_but_no_solutions_and_clear_removes_it(library, tmp_path):
    source = "import library\nfrom . import vendored\ndef run(x): return x + x"
    files = {"vendored.py": "import importlib\nimportlib.import_module('.site-packages.inner', __package__)", "site-packages/inner.py": "secret = 'of the solution'"}  # fmt: skip
    dataset(tmp_path / "data", solution(source, files=files))
    done = cli("run", tmp_path / "data", "--device", "cpu", "--json")
    assert [trace["evaluation"]["status"] for trace in json_lines(done.stdout)] == ["PASSED"]
    assert kept(tmp_path, os.fsencode(library)) and not kept(tmp_path, b"of the solution")
    cli("cache", "clear")
    assert not kept(tmp_path, b"")


def test_a_loader_that_rewrites_code_neither_gets_nor_leaves_any(library, tmp_path):
    rewriting = f"""{PROGRAM}
from importlib.machinery import SourceFileLoader
class Rewriting(SourceFileLoader):
    def source_to_code(self, data, path): return compile(data.replace(b"one", b"two"), "rewritten", "exec")
exec(Rewriting("library", {str(library)!r}).get_code("library"))
"""
    printed = subprocess.check_output([sys.executable, "-c", rewriting], text=True)
    assert printed.split() == ["compiled", "one", "two"] and imported() == ["one"]


def test_a_solution_may_give_a_loader_a_path_object(library, tmp_path):
    (tmp_path / "helper.py").write_text("")
    source = f"""
        from importlib.machinery import SourceFileLoader
        from pathlib import Path
        for file in {str(library), str(tmp_path / "helper.py")}:
            exec(SourceFileLoader("any", Path(file)).get_code("any"))
        def run(x): return x + x
    """
    (evaluation,) = evaluate(dataset(tmp_path / "data", solution(source)))["sum"]
    assert evaluation.status == "PASSED", evaluation.log
    assert [file.path for file in evaluation.kernelgauge.provenance.imports] == [str(tmp_path / "helper.py")]  # fmt: skip

"""A solution that imports the user's own code counts only while that code is the same."""

import json
import os
import py_compile
import shutil
import sys
import threading
import zipfile
from contextlib import closing

import making
import pytest
import torch
from making import quieten_cores, solution
from runtime.staging import outcomes

import kernelgauge as kg
from kernelgauge.agents.mcp_tools import McpTools
from kernelgauge.authoring.watching import wait_for_change
from kernelgauge.cli.main import main
from kernelgauge.dataset.imported_code import ImportedCode
from kernelgauge.dataset.traceset import results_in
from kernelgauge.evaluating.plan import select, unfinished
from kernelgauge.evaluating.provenance import ProvenanceWatch
from kernelgauge.formats.provenance import ImportedFile, Provenance
from kernelgauge.serving.reuse import is_lasting

RIGHT, ZEROS = "def twice(x): return x * 2\n", "def twice(x): return x * 0\n"
SLOW = making.definition("import time\ndef run(x):\n    time.sleep(0.002)\n    return x * 2")
CONFIG = {"devices": ["cpu"], "iterations": 10}
EDITABLE = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "mapped":
            return importlib.util.spec_from_file_location(name, "HOME/far/mapped.py")
sys.meta_path.append(Finder)
import mapped
def run(x): return mapped.twice(x)
"""
BY_PATH = """
import importlib.util
spec = importlib.util.spec_from_file_location("anything", "HOME/far/loaded.py")
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
def run(x): return module.twice(x)
"""
GENERATED = """
import importlib, sys, tempfile, colorsys, yaml, targeted
with tempfile.TemporaryDirectory() as folder:
    with open(f"{folder}/made.py", "w") as file:
        file.write("def twice(x): return x * 2")
    sys.path.append(folder)
    import made
from . import sibling
def run(x): return made.twice(x)
"""
# Each solution, and the files that it imports.
WAYS = {
    "plain": ("import helper\ndef run(x): return helper.twice(x)", ["lib/helper.py"]),
    "lazy": ("def run(x):\n    import lazily\n    return lazily.twice(x)", ["lib/lazily.py"]),
    "package": (
        "from pack import twice\ndef run(x): return twice(x)",
        ["lib/pack/__init__.py", "lib/pack/inner/deep.py"],
    ),
    "edits_path": (
        "import sys\nsys.path.insert(0, 'HOME/far')\nimport added\ndef run(x): return added.twice(x)",
        ["far/added.py"],
    ),
    "editable": (EDITABLE, ["far/mapped.py"]),
    "by_path": (BY_PATH, ["far/loaded.py"]),
    "zipped": ("import zipped\ndef run(x): return zipped.twice(x)", ["all.zip"]),
    "generated": (GENERATED, []),
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def run(root, **config):
    """Through a real judge and real candidates. The results are stored."""
    config = kg.BenchmarkConfig(**CONFIG, **config)
    with kg.Benchmark(kg.TraceSet.from_path(root), config) as benchmark:
        return {
            name: results[-1] for name, results in making.by_solution(benchmark.run_all()).items()
        }


def owed(root):
    dataset = kg.TraceSet.from_path(root)
    hardware = [dataset.traces["double"][0].evaluation.environment.hardware]
    jobs = unfinished(select(dataset, kg.BenchmarkConfig(**CONFIG), 0), dataset, hardware, None)
    return {job.solution.name for job in jobs}


def counted(root):
    return {trace.solution for trace in results_in(kg.TraceSet.from_path(root), "double")}


def enter(patch, home):
    patch.setattr(sys, "path", [str(home / "lib"), str(home / "all.zip"), *sys.path])
    patch.setattr(sys, "meta_path", [*sys.meta_path])


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    home = tmp_path_factory.mktemp("imports")
    for name in (name for _, names in WAYS.values() for name in names):
        write(home / name, RIGHT)
    write(home / "lib/pack/__init__.py", "from .inner.deep import twice\n")
    write(home / "lib/targeted.py", "")
    write(home / "lib/targeted-1.dist-info/RECORD", "targeted.py,,\n")
    with zipfile.ZipFile(home / "all.zip", "w") as archive:
        archive.writestr("zipped.py", RIGHT)
    solutions = [
        solution(source.replace("HOME", str(home)), name, files={"sibling.py": "#"})
        for name, (source, _) in WAYS.items()
    ]
    making.dataset(home / "set", SLOW, *solutions)
    with pytest.MonkeyPatch.context() as patch:
        enter(patch, home)
        quieten_cores(tmp_path_factory, patch)
        evaluations = run(home / "set")
    return home, shutil.copytree(home, tmp_path_factory.mktemp("kept") / "copy"), evaluations


@pytest.fixture
def home(checked, monkeypatch):
    """As it was when the solutions were checked, in a process that has imported none of it."""
    shutil.rmtree(checked[0])
    shutil.copytree(checked[1], checked[0])
    enter(monkeypatch, checked[0])
    monkeypatch.setattr("kernelgauge.cli.console.show_notices", lambda level: None)
    for memory in ("building.builder._built", "runtime.applying.warm_up._unchecked"):
        monkeypatch.setattr(f"kernelgauge.{memory}", {})
    yield checked[0]
    for name in [name for name in sys.modules if name.startswith(("helper", "kernelgauge_built"))]:
        del sys.modules[name]


def only(home, name):
    for path in (home / "set/solutions").rglob("*.json"):
        if path.stem != name:
            path.unlink()
    return home / "set"


def applied(root, **options):
    x = torch.ones(5, 64)
    with kg.enable_apply(root, **options) as runtime:
        assert kg.apply("double", (x,), fallback=lambda x: x * 2).equal(x * 2)
    return [*outcomes(runtime)]


@pytest.mark.parametrize("name", WAYS)
def test_the_users_files_are_recorded_and_no_others(checked, name):
    home, _, evaluations = checked
    assert evaluations[name].status == "PASSED", evaluations[name].log
    imports = (evaluations[name].kernelgauge.provenance or Provenance()).imports
    assert [file.path for file in imports] == [str(home / path) for path in WAYS[name][1]]


def test_an_edit_puts_its_solution_out_of_date_and_undoing_it_restores_that(home, caplog):
    assert (owed(home / "set"), counted(home / "set")) == (set(), {*WAYS})
    for name, (_, files) in WAYS.items():
        for path in (home / file for file in files):
            before = path.read_bytes()
            path.write_bytes(before + b"#")
            assert (owed(home / "set"), counted(home / "set")) == ({name}, {*WAYS} - {name})
            assert f'"{name}" is evaluated again: it imports {path}, which has' in caplog.text
            path.write_bytes(before)
    assert owed(home / "set") == set()


def test_an_edited_module_is_neither_explained_nor_locked_nor_applied(home, capsys, caplog):
    root, lock = only(home, "plain"), home / "lock.json"
    assert main(["lock", str(root), "--output", str(lock)]) == 0
    write(home / "lib/helper.py", ZEROS)
    assert main(["explain", str(root), "--json"]) == 0
    [choice] = making.json_lines(capsys.readouterr().out)
    reason = f"imports {home}/lib/helper.py, which has changed since it was checked"
    assert (choice["eager"], choice["reasons"]) == (None, {"plain": {"eager": reason}})
    for options in ({}, {"lock": lock}):
        caplog.clear()
        assert applied(root, **options) == ["no winner"] and reason in caplog.text
    write(home / "lib/helper.py", RIGHT)
    assert applied(root) == applied(root, lock=lock) == ["plain"]


def test_a_moved_project_counts_by_the_files_that_it_has_there(home, tmp_path, monkeypatch):
    moved = shutil.copytree(home, tmp_path / "moved")
    enter(monkeypatch, moved)
    write(home / "lib/helper.py", ZEROS)
    shutil.rmtree(home / "lib/pack")
    assert owed(moved / "set") == set()
    write(moved / "lib/pack/inner/deep.py", ZEROS)
    assert owed(moved / "set") == {"package"}
    assert applied(only(moved, "plain")) == ["plain"]


def test_a_file_that_is_not_found_counts_in_reports_and_is_redone(home, capsys):
    (home / "lib/helper.py").unlink()
    assert (owed(home / "set"), counted(home / "set")) == ({"plain"}, {*WAYS})
    assert main(["explain", str(only(home, "plain"))]) == 0
    assert "which is not found here" in " ".join(capsys.readouterr().out.split())
    assert applied(home / "set") == ["does not build"]


def test_apply_goes_by_the_module_that_is_really_imported(home, monkeypatch, caplog):
    """The program has a module of the same name, which the solution then gets."""
    write(home / "app/added.py", ZEROS)
    monkeypatch.syspath_prepend(home / "app")
    monkeypatch.setitem(sys.modules, "added", __import__("added"))
    assert applied(only(home, "edits_path")) == ["imports unchecked code"]
    assert f"imports {home}/app/added.py, which this process has loaded" in caplog.text
    del sys.modules["added"]


def test_apply_refuses_a_module_that_the_check_never_saw(home, caplog):
    [path] = (only(home, "plain") / "traces").rglob("*.jsonl")
    lines = making.json_lines(path.read_text())
    for line in lines:
        line["evaluation"]["kernelgauge"].pop("provenance", None)
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert applied(home / "set") == applied(home / "set") == ["imports unchecked code"]
    assert "helper.py, which it was not checked with" in caplog.text


def leave_stale_pyc(path, compiled, source):
    write(path, compiled)
    status = path.stat()
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    write(path, source)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("imported", ["by the solution", "from a stale pyc", "before an edit"])
def test_apply_runs_the_checked_source_or_nothing(home, imported):
    path = home / "lib/helper.py"
    leave_stale_pyc(path, ZEROS, ZEROS if imported == "before an edit" else RIGHT)
    if imported != "by the solution":
        assert __import__("helper").twice(1) == 0
    if imported == "before an edit":
        write(path, RIGHT)
        os.utime(path, (1, 1))
    expected = "plain" if imported == "by the solution" else "imports unchecked code"
    assert applied(only(home, "plain")) == [expected]


def test_a_module_that_the_program_imported_first_is_fine(home):
    assert __import__("helper").twice(1) == 2
    assert applied(only(home, "plain")) == ["plain"]


def test_the_judge_sees_past_a_stale_pyc_and_a_fix_lifts_the_rejection(home):
    root, path = only(home, "plain"), home / "lib/helper.py"
    leave_stale_pyc(path, RIGHT, ZEROS)
    assert run(root)["plain"].status == "INCORRECT_NUMERICAL"
    assert applied(root) == ["no winner"]
    write(path, RIGHT)
    assert (applied(root), owed(root)) == (["plain"], set())


def test_a_warm_agent_session_follows_the_edits(home):
    source, path = WAYS["plain"][0], home / "lib/helper.py"
    making.dataset(home / "empty", SLOW)
    with closing(McpTools(home / "empty", kg.BenchmarkConfig(**CONFIG), save=False)) as tools:
        path.unlink()
        assert "No module named 'helper'" in tools.evaluate("double", source)
        write(path, ZEROS)
        assert tools.evaluate("double", source).startswith("REJECTED")
        write(path, RIGHT)
        assert tools.evaluate("double", source).endswith("It is the best so far.")
        write(path, ZEROS)
        assert tools.best_so_far("double").startswith("No solution has passed")


def test_the_server_never_reuses_a_result_with_imports(home):
    traces = {
        trace.solution: trace for trace in kg.TraceSet.from_path(home / "set").traces["double"]
    }
    machines = [traces["plain"].evaluation.environment.model_dump_json()]
    assert is_lasting([traces["generated"]], machines)
    assert not is_lasting([traces["plain"]], machines)


@pytest.mark.parametrize("during_the_check", [False, True])
def test_watching_sees_a_save_of_an_imported_file(home, during_the_check):
    traces = kg.TraceSet.from_path(home / "set").traces["double"]
    waiting = threading.Thread(target=wait_for_change, args=(list, {}, traces), daemon=True)
    if not during_the_check:
        waiting.start()
        waiting.join(0.3)
        assert waiting.is_alive()
    write(home / "lib/lazily.py", ZEROS)
    if during_the_check:
        waiting.start()
    waiting.join(30)
    assert not waiting.is_alive()


def test_too_many_files_are_cut_off_and_then_never_count(home, monkeypatch):
    monkeypatch.setattr("kernelgauge.evaluating.provenance.MOST_ENTRIES", 1)
    monkeypatch.setattr("kernelgauge.evaluating.provenance.ConfigLog.__init__", lambda self: None)
    monkeypatch.setattr("kernelgauge.evaluating.provenance.ConfigLog.used", lambda self: ())
    monkeypatch.setattr("kernelgauge.evaluating.user_modules._logs", [])
    watch = ProvenanceWatch()
    for name in ("helper_a", "helper_b"):
        write(home / f"lib/{name}.py", "")
    __import__("helper_a"), __import__("helper_b")
    assert len(watch.current().imports) == 1
    assert "too many to keep track of" in ImportedCode().change("own", watch.current())


def test_odd_paths_and_names_in_a_result_are_only_not_found(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    paths = [str(tmp_path / "pipe"), "/dev/zero", "a\0b", "", "x" * 999]
    files = [
        ImportedFile(module=module, path=path, found_by="name", sha256="0")
        for path, module in zip(paths, ["..", "a\0", "sys.x", "__main__.x.y", None], strict=True)
    ]
    assert ImportedCode().missing(Provenance(imports=files)) == paths

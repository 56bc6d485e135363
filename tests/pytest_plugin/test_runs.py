"""Real pytest runs on a suite that needs no torch."""

import functools
import json
import shutil
from pathlib import Path

import pytest

ALL = (
    "scale double_in_place fill noisy checked chatty tally planned ticket append_to apply factorial "
    "outer remembered nap doze spell Counter.bump Child.made Counter.version "
    "refuse token"
)
UNSURE = {
    f"test_{name}" for name in ("unseedable", "erratic", "mock_argument", "iterator_argument")
}
QUICK = ("-p", "quick")


@pytest.fixture(scope="module")
def project(copy_project):
    return copy_project("plain")


@pytest.fixture(scope="module")
def saved(project):
    return project.pytest(*QUICK, "--gauge-save=base", gauge=ALL)


@pytest.fixture(scope="module")
def edited(copy_project, project, saved):
    copy = copy_project("plain")
    copy.edit("x * factor + offset", "x * factor + offset * 1")
    copy.edit("np.sqrt(np.abs(x))", "np.sqrt(np.abs(x)) + (x == 7)")
    copy.edit("    x *= 2\n", "    x *= 2\n    seen.reverse()\n    x[-1] = 3\n")
    copy.edit("{x} is negative", "{x} is negative!")
    copy.edit("x + _plans[len(x)]", "x.__iadd__(_plans[len(x)])")
    copy.edit("code = 1", "code = 2")
    copy.edit("steps=(1,)", "steps=(2,)")
    copy.edit("sleep(0.002)", "sleep(0.020)")
    copy.edit("sleep(0.040)", "sleep(0.001)")
    copy.edit("def test_builtin", "def test_renamed", "suite.py")
    copy.edit("import functools", "\n\nimport functools", "suite.py")
    flags = [f"--gauge-compare={project.root}/base", "--gauge-fail-slower=300"]
    return copy.pytest(*QUICK, *flags, gauge=ALL, here=True)


def test_no_outcome_changes_and_without_flags_nothing_loads(project, saved):
    (project.root / "loaded.py").write_text(
        "import sys\n"
        "def pytest_unconfigure():\n"
        "    print(sorted(m for m in sys.modules if m.startswith(('kernelg', 'torch', 'pydantic'))))"
    )
    plain = project.pytest("-p", "loaded", "-k", "not test_fixture and not in_the_gauge")
    assert (plain.status, saved.status) == (0, 0), saved.output
    assert saved.outcomes == plain.outcomes | {"test_fixture": [], "test_closure_in_the_gauge": []}
    assert (
        "['kernelgauge', 'kernelgauge.pytest_plugin', 'kernelgauge.pytest_plugin.plugin']"
        in plain.output
    )


def test_the_plugin_loads_by_its_former_name(project):
    flags = [*QUICK, "-k", "test_fixture"]
    ran = project.pytest(*flags, gauge="scale", plugin="kernelgauge.gauging.plugin")
    assert (ran.status, ran.outcomes) == (0, {"test_fixture": []}), ran.output
    assert ran.calls("test_fixture")


def test_calls_are_found_through_aliases_and_told_apart(saved):
    found = [(call["site"].split(":")[1], call["order"]) for call in saved.calls("test_aliases")]
    assert found == [("scaled", 1), *(("test_aliases", n) for n in (1, 2, 3)), ("helper", 1)]
    assert [call["order"] for call in saved.calls("test_loop")] == [1, 2, 3, 4, 5]
    assert len(saved.calls("TestCase::test_unittest")) == 2
    for owner in ("test_unseeded[40]", "fixture shared of suite.py", "builtin", "recursion"):
        assert saved.call(owner)["once"] is None
    assert [call["test"] for call in saved.report["calls"]].count("suite.py") == 1
    assert [call["target"] for call in saved.calls("test_nesting")] == ["lib:outer", "lib:scale"]
    methods = [call["target"][4:] for call in saved.calls("test_methods")]
    assert methods == ["Child.made", "Counter.bump", "Counter.bump", "Counter.version"]


def test_results_exceptions_and_changes_are_recorded(saved):
    assert saved.call("test_recursion")["behavior"]["result"]["result"]["text"] == "120"
    assert saved.call("test_exception")["behavior"]["exception"] == "ValueError: -1 is negative"
    assert list(saved.call("test_in_place")["behavior"]["changes"]) == ["x", "seen", "seen[0]"]
    assert "host clock, with the framework's own synchronisation" in saved.output


@pytest.mark.parametrize(
    "test",
    ["in_place", "destination", "output", "global_cache", "test_seeded", "fixture", "in_the_gauge"],
)
def test_restorable_calls_are_repeated(saved, test):
    call = saved.call(test)
    assert (call["once"], call["fault"]) == (None, None)
    assert call["timing"]["samples"] >= 3


@pytest.mark.parametrize(
    ("test", "why"),
    [
        ("exception", "it raised ValueError"),
        ("global_state", "each call changes totals"),
        ("global_iterator", "_tickets is a count"),
        ("file", "it writes a file"),
        ("mock_argument", "function is a Mock"),
        ("closure_argument", "each call changes seen"),
        ("iterator_argument", "values is a list_iterator"),
        ("patched_library", "it calls a mock"),
        ("thread", "a thread of the test's own"),
        ("memoised", "remembered result"),
        ("loop", "first 3 calls"),
    ],
)
def test_other_calls_are_timed_once_and_labelled(saved, test, why):
    call = saved.calls(f"test_{test}")[-1]
    assert why in call["once"] and f"timed once: {call['once']}" in saved.output
    assert call["timing"]["samples"] == 1


def test_state_that_is_hard_to_see_is_put_back_or_left_alone(copy_project):
    targets = (
        "call descend cached_descend with_plan square report enter enter_context extend_environment "
        "extend_path count_elsewhere take send write_on_a_thread bump lazily"
    )
    ran = copy_project("awkward").pytest(*QUICK, "--gauge-save=base", gauge=targets)
    assert ran.status == 0, ran.output
    for test in ("cache_statistics", "attributes[dict]", "[ref]", "being_iterated", "[bytearray]"):
        assert {call["once"] for call in ran.calls(test)} == {None}
    assert "remembered result" in ran.call("memo")["once"]
    assert "does the work later" in ran.call("lazy_result")["once"]


def test_each_kind_of_change_is_caught_and_nothing_else(edited):
    verdicts = {
        c["test"].split("::")[-1]: c["verdict"] for c in edited.report["calls"] if c["verdict"]
    }
    assert {test: v["behavior_reason"] for test, v in verdicts.items() if v["behavior"] == "changed"} == {
        "test_destination": "after the call, out at [7]: expected 2.645751, found 3.645751; 1 of 12 values wrong",
        "test_in_place": "after the call, x at [49]: expected 2, found 3; 1 of 50 values wrong",
        "test_exception": "it raised ValueError: -1 is negative!; in the baseline it raised ValueError: -1 is negative",
        "test_exception_with_a_code": "the exception's code: expected 1, found 2",
        "test_recursion": "result: expected 120, found 15",
        "test_global_cache": "it changed x, which it left alone in the baseline",
    }  # fmt: skip
    assert {test for test, v in verdicts.items() if v["behavior"] == "can't tell"} == UNSURE
    assert "FAILED: behavior changed in 6 calls" in edited.output


def test_speed_is_judged_and_absent_calls_are_listed(edited):
    speeds = [edited.call(test)["verdict"]["speed"] for test in ("nap", "doze", "file")]
    assert speeds == ["slower", "faster", "can't tell"]
    assert "more than 300% slower" in edited.report["failures"][1]
    assert [call["test"] for call in edited.report["missing"]] == ["suite.py::test_builtin"]
    assert [call["test"] for call in edited.report["new"]] == ["suite.py::test_renamed"]
    assert "not in this run: 1 call\n  lib:spell in suite.py::test_builtin" in edited.output


def test_a_change_or_a_slowdown_fails_its_test_in_junit_and_the_last_line(edited):
    changed = {c["test"] for c in edited.report["calls"] if (c["verdict"] or {}).get("behavior") == "changed"}  # fmt: skip
    failed = {f"suite.py::{name}" for name, tags in edited.outcomes.items() if "failure" in tags}
    assert failed >= changed | {"suite.py::test_nap"} and "suite.py::test_doze" not in failed
    assert f" {len(failed)} failed, " in edited.output.splitlines()[-1]


@pytest.mark.parametrize("flags", [(), ("-p", "xdist", "-n", "1")])
def test_changes_outside_a_test_and_in_an_expected_failure_are_failures_too(copy_project, flags):
    project = copy_project("plain")
    (project.root / "lib.py").write_text("def f(x):\n    return x + 1\n")
    (project.root / "suite.py").write_text(
        "import lib, pytest\n"
        "lib.f(1)\n"
        "@pytest.fixture\ndef made(): return lib.f(2)\n"
        "def test_fixture(made): pass\n"
        "@pytest.mark.xfail\ndef test_expected(): assert lib.f(3) == 0\n"
        "def test_own(): assert lib.f(4) == 5\n"
        "def test_other(): pass\n"
    )
    run = functools.partial(project.pytest, "--gauge-mode=behavior", gauge="f", here=True)
    assert run("--gauge-save=base").status == 0
    project.edit("x + 1", "x + 2")
    ran = run("--gauge-compare=base", *flags)
    failed = {n: ["failure"] for n in ("test_fixture", "test_expected", "test_own", "baseline")}
    assert (ran.status, ran.outcomes) == (1, failed | {"test_other": []}), ran.output
    assert " 4 failed, 1 passed" in ran.output.splitlines()[-1]
    assert "assert 6 == 5" in ran.output
    junit = (project.root / "junit.xml").read_text()
    assert "behavior changed in lib:f, in suite.py, line 2: result: expected 2, found 3" in junit


_PACKAGE = {
    "__init__.py": "from .norm import rms",
    "norm.py": "from math import sqrt\nfrom os.path import join\n"
    "def rms(x): return _mean(x)\ndef _mean(x): return sqrt(x)\nalias = rms\n"
    "def rows(x): yield x\ndef unused(): pass\n"
    "class Norm:\n def forward(self, x): return x\n @staticmethod\n def make(): return 1\n"
    "class Child(Norm): pass\n",
    "act.py": "def relu(x): return x",
}


@pytest.mark.parametrize(
    ("targets", "found"),
    [
        ("ops.norm:*", "norm:rms"),
        ("ops.norm:* ops.norm:rms ops.norm:r*", "norm:rms"),
        ("ops.norm:_*", "norm:_mean"),
        ("ops.norm:*.forward", "norm:Norm.forward"),
        ("ops.norm:Norm.*", "norm:Norm.forward norm:Norm.make"),
        ("ops.*:r*", "act:relu norm:rms"),
    ],
)
def test_a_star_stands_for_each_function_once(copy_project, targets, found):
    project = copy_project("plain")
    (project.root / "ops").mkdir()
    for name, text in _PACKAGE.items():
        (project.root / "ops" / name).write_text(text)
    (project.root / "suite.py").write_text(
        "from ops import norm\n"
        "def test_all():\n"
        " from ops.act import relu\n"
        " relu(norm.alias(4)), norm.Child().forward(1), norm.Norm.make()\n"
        " [*norm.rows(1)], norm.join('a')\n"
    )
    flags = [f"--gauge={target}" for target in targets.split()]
    ran = project.pytest(*flags, "--gauge-mode=behavior", "--gauge-json=report.json", here=True)
    assert (ran.status, "never called" in ran.output) == (0, False), ran.output
    assert [call["target"] for call in ran.report["calls"]] == [f"ops.{n}" for n in found.split()]


def test_xdist_gives_the_same_calls_and_behavior_mode_makes_each_once(project, saved):
    flags = ["-p", "xdist", "-n", "2", "--gauge-compare=base", "--gauge-mode=behavior"]
    flags += ["-k", "not (seeded_stream or unseedable or destination)"]
    ran = project.pytest(*flags, gauge=ALL, here=True)
    assert ran.status == 0, ran.output
    assert [call["test"] for call in ran.report["missing"]] == [
        "suite.py::test_destination",
        "suite.py::test_unseedable",
    ]
    assert len(ran.report["calls"]) == len(saved.report["calls"]) - 2
    others = [call for call in ran.report["calls"] if call["verdict"]["behavior"] != "same"]
    assert {call["test"].split("::")[-1] for call in others} == UNSURE - {"test_unseedable"}
    assert {call["timing"]["samples"] for call in ran.report["calls"] if call["timing"]} == {1}


def test_the_fixture_needs_no_flag_under_xdist_either(project):
    ran = project.pytest("-p", "xdist", "-n", "1", "-k", "test_fixture", here=True)
    assert (ran.status, "gauge(): 1 call" in ran.output) == (0, True), ran.output


def test_a_failed_comparison_fails_passing_tests_and_keeps_its_baseline(
    copy_project, project, saved
):
    copy = copy_project("plain")
    shutil.copytree(project.root / "base", copy.root / "base")
    before = {path: path.read_bytes() for path in copy.root.glob("base/**/*.*")}
    copy.edit("    time.sleep(0.002)", "    return np.ones(9)")
    flags = ["--gauge-compare=base", "--gauge-save=base", "-k", "nap"]
    ran = copy.pytest(*flags, gauge="nap", here=True)
    assert (ran.status, ran.outcomes) == (1, {"test_nap": ["failure"]})
    assert "result: expected None, found float64[9] on cpu" in ran.output
    assert {path: path.read_bytes() for path in copy.root.glob("base/**/*.*")} == before


def test_a_baseline_outside_the_project_does_not_hide_its_configuration(
    copy_project, project, saved
):
    copy = copy_project("plain")
    (copy.root / "pytest.ini").write_text(
        "[pytest]\npython_files = suite.py\naddopts = -k test_in_place"
    )
    flags = ["--gauge-compare", f"{project.root}/base"]
    ran = copy.pytest(*flags, gauge="double_in_place", tests=[], here=True)
    assert (ran.status, ran.outcomes) == (0, {"test_in_place": []}), ran.output
    assert ran.call("test_in_place")["verdict"]["behavior"] == "same"


def test_a_baseline_is_json_and_raw_bytes(project, saved):
    index = json.loads((project.root / "base/baseline.json").read_text())
    (call,) = (call for call in index["calls"] if call["test"].endswith("test_in_place"))
    stored = project.root / f"base/arrays/{call['behavior']['changes']['x']['digest']}.bin"
    assert memoryview(stored.read_bytes()).cast("d").tolist() == [2] * 50


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--gauge=lib:scael", 4, "lib has no scael; did you mean scale?"),
        ("--gauge=lib:scael*", 4, "no function matches"),
        ("--gauge=lbi.*:scale", 4, "there is no module lbi"),
        ("--gauge=*:scale", 4, "name the top package"),
        ("--gauge=lbi:scale --gauge-save=unused", 4, "there is no module lbi"),
        ("--gauge=lib:nap --gauge-compare=nowhere", 4, "make a baseline first"),
        (
            "--gauge=lib:doze --gauge-compare=base",
            1,
            "no call is in both this run and the baseline",
        ),
    ],
)
def test_mistakes_are_named(project, saved, flags, status, words):
    ran = project.pytest("-k", "nap", *flags.split(), here=True)
    assert (ran.status, words in ran.output) == (status, True), ran.output
    assert not (project.root / "unused/baseline.json").exists()
    assert status != 1 or ran.outcomes["baseline"] == ["failure"]


def test_comparing_without_targets_is_refused_before_any_test_runs(project):
    ran = project.pytest(f"--gauge-compare={Path(__file__).with_name('baseline_v1')}", here=True)
    assert (ran.status, ran.outcomes, "add --gauge lib:fill" in ran.output) == (4, {}, True)

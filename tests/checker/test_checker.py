"""`check`, `Checker` and the verdict."""

import concurrent.futures
import os
import re
from xml.etree import ElementTree

import psutil
import pytest
import torch
from making import QUICK_C

import kernelgauge as kg

REFERENCE = "import torch\ndef run(x): return x * 2\ndef get_inputs(): return [torch.randn(5, 64)]"


def double(x):
    return x * 2


def inputs(rows=5):
    return [torch.randn(rows, 64)]


def test_a_pass_has_its_speedup_and_a_rejection_has_its_reason(checker):
    right = checker.check(lambda x: x + x, double, inputs=inputs, cases=[{"rows": 1}, {"rows": 3}])
    first, second = (trace.evaluation.performance.speedup_factor for trace in right.traces)
    assert (bool(right), right.passed, right.reason) == (True, True, None)
    assert right.speedup == pytest.approx((first * second) ** 0.5)
    assert right.feedback.startswith("PASSED: kernel passed 2 of 2")
    assert re.search(r"rows=1 +PASSED.*\n.*rows=3 +PASSED", str(right))

    wrong = checker.check(lambda x: x[:1] * 2, double, inputs=inputs, sizes={"rows": [1, 3]})
    assert (bool(wrong), wrong.speedup) == (False, None)
    assert [trace.is_successful() for trace in wrong.traces] == [True, False]
    assert wrong.reason.startswith("rows=3: first call") and wrong.reason in repr(wrong)
    assert "Give each output the shape" in wrong.feedback


def test_each_may_be_a_callable_a_path_or_text(checker, tmp_path):
    (tmp_path / "ref.py").write_text(REFERENCE)
    (tmp_path / "k.py").write_text("def wrong(x): return x\ndef right(x): return x + x")
    assert checker.check(tmp_path / "k.py", double, inputs=inputs, entry="right")
    assert not checker.check(str(tmp_path / "k.py"), REFERENCE, entry="wrong")
    assert checker.check("def f(x): return x + x", str(tmp_path / "ref.py"))
    assert checker.check("", REFERENCE).traces[0].evaluation.status == "COMPILE_ERROR"
    only_five_rows = "def run(x): return x.view(5, 64) * 2"
    assert not checker.check(only_five_rows, tmp_path / "ref.py", inputs=lambda: inputs(6))


def test_inputs_that_are_as_given_get_no_hard_values(checker):
    arguments = {"kernel": lambda x: x.clamp(-9, 9) * 2, "reference": double, "inputs": inputs}
    assert checker.check(**arguments).reason.startswith("hard inputs")
    assert checker.check(**arguments, as_given=["x"])


def test_source_text_may_be_compiled(checker):
    assert checker.check(QUICK_C, REFERENCE, device="cpu")


def test_a_calls_settings_win_over_the_checkers_and_last_for_that_call(checker):
    def rough(x):
        return x * 2.001

    assert checker.check(rough, REFERENCE, atol=0.1, profile_baseline=False).speedup is None
    assert checker.check(rough, REFERENCE, atol=0.1) and not checker.check(rough, REFERENCE)


def test_submitted_kernels_get_their_own_verdicts_as_they_were_then(checker):
    futures = []
    for factor in (2, 3, 2.0):
        futures.append(checker.submit(lambda x: x * factor, double, inputs=inputs))  # noqa: B023
    futures.append(checker.submit(lambda x: os.abort(), double, inputs=inputs))
    failing = checker.submit(double, lambda x: 1 / 0, inputs=inputs)
    assert not concurrent.futures.wait(futures, 120).not_done
    assert [future.result().passed for future in futures] == [True, False, True, False]
    assert "SIGABRT" in futures[-1].result().reason
    assert re.search(r"test_checker.py:\d+: ZeroDivisionError", str(failing.exception(120)))


def test_a_known_reference_is_not_run_again(checker, tmp_path):
    calls = tmp_path / "calls"

    def counting(x):
        with calls.open("a") as file:
            file.write(".")
        return x * 2

    assert checker.check(lambda x: x + x, counting, inputs=inputs)
    made = calls.read_text()
    assert checker.check(lambda x: 2 * x, counting, inputs=inputs) and calls.read_text() == made


def test_a_process_serves_the_next_check_only_while_it_is_as_it_started(checker):
    def process(before="", **settings):
        source = (
            f"import os, torch\nprint(os.getpid())\n{before}\ndef run(x): return torch.add(x, x)"
        )
        verdict = checker.check(source, REFERENCE, **settings)
        assert verdict, verdict
        return verdict.traces[0].evaluation.log.split()[-1]

    process("torch.mul = torch.sub")  # so that the next one is new
    first = process()
    assert (
        process("# another") == first == process("torch.mul = torch.sub") != (second := process())
    )
    assert process(use_isolated_runner=True) not in (second, process())


def test_a_case_that_was_not_evaluated_is_no_pass(checker):
    def unsteady(rows):
        return [torch.randn(rows + (rows > 1) * int(torch.randint(99, ())), 64)]

    verdict = checker.check(double, lambda x: (x * 2)[:1], inputs=unsteady, sizes={"rows": [1, 2]})
    assert (verdict.passed, verdict.speedup, len(verdict.traces)) == (False, None, 1)
    assert verdict.reason.startswith("rows=2: not evaluated")
    with pytest.raises(kg.KernelgaugeError, match=r"nothing was evaluated: .* every time"):
        checker.check(double, lambda x: (x * 2)[:1], inputs=unsteady, sizes={"rows": 2})


def test_a_kernels_text_stays_text(checker):
    words = "<script>alert(1)</script>[bold]$x$ \x1b[2J"
    verdict = checker.check(f"def run(x): raise ValueError({words!r})", REFERENCE)
    page = ElementTree.fromstring(verdict._repr_html_())
    assert {element.tag for element in page.iter()} == {"pre", "span"}
    for shown in ("".join(page.itertext()), str(verdict), verdict.feedback):
        assert words.replace("\x1b", "?") in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("kernel", "reference", "settings", "words"),
    [
        (3, REFERENCE, {}, "kernel: is a int; give a callable, a path or source text"),
        ("absent.py", REFERENCE, {}, "absent.py: can't be read"),
        (double, double, {}, "inputs: a callable reference needs"),
        (double, double, {"inputs": [1]}, "inputs: should be a function"),
        (double, REFERENCE, {"atoll": 1}, 'atoll: is no setting; did you mean "atol"'),
        (double, REFERENCE, {"iterations": 0}, "iterations: "),
        (double, REFERENCE, {"entry": "f"}, "entry: names a function in a file"),
        (double, REFERENCE, {"sizes": {"rows": []}}, "rows has no value"),
        (double, REFERENCE, {"sizes": {"rows": 1}}, 'has no size "rows"'),
        (double, REFERENCE, {"cases": [{"rows": 1}]}, "can't take the case"),
        (double, REFERENCE, {"cases": {"rows": 1}}, "CASES should be a list of dicts"),
        (double, "def run(x:", {}, "reference:1: SyntaxError"),
        (torch.nn.ReLU, REFERENCE, {}, "give an instance"),
    ],
)
def test_bad_arguments_are_errors(checker, kernel, reference, settings, words):
    with pytest.raises(kg.KernelgaugeError, match=re.escape(words)):
        checker.check(kernel, reference, **settings)


def test_closing_ends_every_process_and_answers_every_future(tmp_path):
    before, checker = set(psutil.Process().children(True)), kg.Checker(device="cpu")
    os.mkfifo(started := tmp_path / "started")
    hangs = f"import time\nopen({str(started)!r}, 'w').close()\ntime.sleep(999)\ndef run(x): pass"
    futures = [checker.submit(hangs, REFERENCE) for _ in range(40)]
    started.read_text()
    checker.close()
    assert all(future.cancelled() or future.exception(60) for future in futures)
    assert {p for p in psutil.Process().children(True) if p.ppid() == os.getpid()} <= before
    with pytest.raises(kg.KernelgaugeError, match="is closed"):
        checker.submit(double, REFERENCE)

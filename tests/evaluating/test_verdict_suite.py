"""`verdicts/` is a dataset of kernels whose right verdict is known by construction."""

import functools
import json
from pathlib import Path

import pytest
from making import evaluate, on

import kernelgauge as kg

SUITE = Path(__file__).with_name("verdicts")
EXPECTED = json.loads((SUITE / "expected.json").read_text())
CAUSES = {
    "computes_when_read": "wrong_return",
    "does_not_parse": "build_error",
    "drops_an_output": "wrong_return",
    "exits_quietly": "exit",
    "illegal_address": "broken_context",
    "never_returns": "timeout",
    "overwrites_its_input": "changed_input",
    "segfaults": "crash",
    "writes_past_the_end_cpu": "out_of_bounds",
    "writes_past_the_end_gpu": "out_of_bounds",
    "wrong_dtype": "wrong_dtype",
}
RACING = "unjoined_side_stream"


def cases(*expectations):
    return [
        on(device, name)
        for device in ("cpu", "cuda")
        for name, case in EXPECTED.items()
        if case["expect"] in expectations and case["needs"] in (None, device)
    ]


@functools.cache
def results(device):
    suite = kg.TraceSet.from_path(SUITE)
    names = [name for name, case in EXPECTED.items() if case["needs"] in (None, device)]
    names.remove("never_returns")
    hanging = evaluate(suite, device, solutions=["never_returns"], timeout_seconds=1)
    return evaluate(suite, device, solutions=names) | hanging


@pytest.mark.parametrize(("device", "name"), cases("pass", "reject-or-true-time"))
def test_a_right_kernel_passes_with_every_timed_call_checked(device, name):
    assert [evaluation.status for evaluation in results(device)[name]] == ["PASSED"] * 2, results(
        device
    )[name][0].log
    for evaluation in results(device)[name]:
        record = evaluation.kernelgauge
        assert record.distinct_inputs >= 24
        assert record.checked_calls > len(record.measurement.latency.samples_ms)
        assert evaluation.performance.latency_ms == record.measurement.latency_ms > 1e-3


@pytest.mark.parametrize(("device", "name"), cases("reject"))
def test_a_wrong_kernel_is_rejected_for_its_own_fault_and_gets_no_time(device, name):
    # Beside other work, the racing kernel's outputs may be read before it has written them.
    causes = {CAUSES.get(name, "wrong_values"), *["unjoined_work"] * (name == RACING)}
    assert len(results(device)[name]) == 2
    for evaluation in results(device)[name]:
        assert evaluation.status != "PASSED" and evaluation.kernelgauge.cause in causes
        assert evaluation.performance is evaluation.kernelgauge.measurement is None


@pytest.mark.gpu
@pytest.mark.alone
def test_a_side_stream_that_wins_its_race_is_rejected_as_unjoined():
    found = evaluate(kg.TraceSet.from_path(SUITE), "cuda", solutions=[RACING])[RACING]
    assert [evaluation.kernelgauge.cause for evaluation in found] == ["unjoined_work"] * 2


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("does_not_parse", "build: main.py:7: SyntaxError"),
        ("segfaults", "first call: its process was killed by SIGSEGV"),
        ("never_returns", "first call: did not finish within 1 s"),
        ("stops_after_twelve_calls", "on call 13, after 12 right"),
        ("zero_for_empty_row", 'output "lse" at [0]: expected -inf, found 0'),
        ("skips_last_row", "found nothing written; 4096 of 28672 values wrong"),
        ("computes_in_bfloat16", "reaches about 8 bits"),
    ],
)
def test_the_reason_gives_the_phase_and_the_place(device, name, words):
    assert words in results(device)[name][0].kernelgauge.reason


def test_what_a_kernel_prints_is_kept(device):
    assert '{"status": "debug"}\n\ufffd not utf-8\n' in results(device)["prints"][0].log
    assert results(device)["plain"][0].log == ""

"""The choice of a kernel, from results alone."""

import json
from pathlib import Path

import making
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import solution, workload
from runtime.staging import DOUBLE, measurement, result

import kernelgauge as kg
from kernelgauge.runtime.choosing.decisions import decide
from kernelgauge.runtime.choosing.rows import lock_text, read_lock

GPU = "Chip"
FAST = solution("def run(x): return x + x", "fast")
OTHER = solution("def run(x): return 2 * x", "other")
BASE = solution("def run(x): return x * 2", "base", author="baseline")
LIBRARY = solution("def run(x): return x * 2.0", "double_library_flashinfer", author="library")


def ran(solution, host=10, device=10, on=GPU, timing=None, **options):
    return result(solution, measurement(host, device, **(timing or {})), on=on, **options)


def decisions(traces, solutions=(FAST,), hardware=GPU, of=DOUBLE, **config):
    dataset = kg.TraceSet(None, {"double": of}, {"double": [*solutions]}, {}, {"double": traces})
    return decide(dataset, [hardware], kg.ApplyConfigRegistry(default=kg.ApplyConfig(**config)))


def picks(decision):
    return tuple(pick and pick.solution for pick in (decision.row.eager, decision.row.graph))


def test_host_time_counts_in_eager_code_and_not_in_a_graph():
    [decision] = decisions([ran(FAST, 150, 5), ran(OTHER, 20, 40)], (FAST, OTHER))
    assert picks(decision) == ("other", "fast")
    assert decision.reasons == {
        "fast": {"eager": "is slower: 153.0 us against 100.0 us"},
        "other": {"graph": "is behind fast"},
    }


SEVEN = workload(rows=7)
NEVER = {
    "slower": ([ran(FAST, 120, 120)], "is slower"),
    "within 3%": ([ran(FAST, 5, 98)], "not faster beyond the noise"),
    "noisy": ([ran(FAST, 5, 80, timing={"spread": 0.3})], "not faster beyond the noise"),
    "failed elsewhere": (
        [ran(FAST), ran(FAST, workload=SEVEN, status="RUNTIME_ERROR")],
        "failed at rows=7 (RUNTIME_ERROR)",
    ),
    "failed before": ([ran(FAST, status="TIMEOUT"), ran(FAST, when="2027")], "failed at rows=5"),
    "failed under another name": (
        [ran(FAST), ran(FAST.model_copy(update={"name": "twin"}), status="TIMEOUT")],
        "failed at rows=5",
    ),
    "failed with the same constants": (
        [ran(FAST, constants=["x"]), ran(FAST, constants=["x"], status="TIMEOUT")],
        "failed at rows=5",
    ),
    "implausible": ([ran(FAST, limit={"implausible": True})], "below what the memory allows"),
    "overwrites": ([ran(FAST, overwritten_inputs=["x"])], 'writes over the input "x"'),
    "incomplete": ([ran(FAST, omitted_outputs=["y"])], 'leaves out the output "y"'),
    "slower of late": ([ran(FAST, 200, 200, when="2027"), ran(FAST)], "is slower"),
    "timed otherwise": ([ran(FAST, timing={"cache": "warm"})], "timed in another way"),
    "edited": (
        [ran(OTHER.model_copy(update={"name": "fast"})), ran(OTHER, 200, 200)],
        "no result since it or the definition was edited",
    ),
}


@pytest.mark.parametrize(("traces", "reason"), NEVER.values(), ids=NEVER)
def test_what_rules_a_solution_out(traces, reason):
    solutions = (FAST, OTHER) if "edited" in reason else (FAST,)
    decision = decisions(traces, solutions)[0]
    assert decision.row.eager is None or decision.row.eager.solution != "fast"
    assert decision.row.graph is None or decision.row.graph.solution != "fast"
    assert all(reason in words for words in decision.reasons["fast"].values())


def test_results_for_another_definition_of_the_name_do_not_count():
    assert decisions([ran(FAST, of=making.definition("def run(x): return x * 3"))]) == []


def test_a_failure_on_other_hardware_or_without_constants_does_not_count():
    failures = [ran(FAST, on="Other", status="TIMEOUT"), ran(FAST, status="TIMEOUT")]
    [decision] = decisions([*failures, ran(FAST, constants=["x"])])
    assert decision.row.eager.constants == ("x",)


def test_a_kernel_that_waits_for_the_gpu_is_for_eager_code_only():
    [decision] = decisions([ran(FAST, timing={"gated": False})])
    assert picks(decision) == ("fast", None)


def test_tolerances_are_unset_until_given():
    assert picks(decisions([ran(FAST, error=0.5)])[0]) == ("fast", "fast")
    [decision] = decisions([ran(FAST, error=0.5)], max_atol=0.1)
    assert decision.reasons["fast"]["eager"] == "has an error of 0.5, above max_atol"


def test_the_library_comes_before_the_baseline_and_that_before_the_reference():
    traces = [ran(FAST, 5, 30), ran(BASE, 5, 20), ran(LIBRARY, 5, 50)]
    common, adapter = decisions(traces, (FAST, BASE, LIBRARY))
    assert (common.row.caller, common.row.replaces, picks(common)) == (None, "base", (None, None))
    assert (adapter.row.caller, picks(adapter)) == ("flashinfer", ("base", "base"))
    [unmeasured] = decisions(traces[:1], (FAST, BASE))
    assert "what it replaces has no pass" in unmeasured.reasons["fast"]["eager"]


def test_the_older_author_is_the_baseline_where_there_is_no_other():
    older = solution("def run(x): return x * 2 ", "older", author="flashinfer")
    for solutions, replaced in [((FAST, older), "older"), ((FAST, older, BASE), "base")]:
        assert decisions([ran(FAST)], solutions)[0].row.replaces == replaced


def test_a_planned_library_call_is_not_charged_for_checking_its_plan():
    waiting = {"gated": False, "kernels": [("memcpy", 3), ("attention", 20)]}
    traces = [ran(FAST, 5, 30), ran(LIBRARY, 90, 90, timing=waiting)]
    adapter = decisions(traces, (FAST, LIBRARY))[1]
    assert adapter.reasons["fast"]["eager"] == "is slower: 30.00 us against 20.00 us"


def test_other_hardware_is_opt_in_and_yields_to_a_failure_here():
    elsewhere = [ran(FAST, on="Other")]
    assert decisions(elsewhere) == []
    [decision] = decisions(elsewhere, other_hardware=True)
    assert (decision.row.hardware, decision.measured_on) == (GPU, "Other")
    assert picks(decision) == ("fast", "fast")
    failed = ran(FAST, workload=SEVEN, status="TIMEOUT")
    assert {picks(d) for d in decisions([*elsewhere, failed], other_hardware=True)} == {
        (None, None)
    }


def test_results_without_hashes_count_by_name_with_a_notice(caplog):
    traces = [making.result("fast", 1.0), making.result("other", 1.95), making.result("base", 2.0)]
    [decision] = decisions(traces, (FAST, OTHER, BASE))
    assert (picks(decision), decision.by_name) == (("fast", "fast"), True)
    assert "beyond the noise" in decision.reasons["other"]["eager"]
    assert "count by name" in caplog.text
    edited = ran(OTHER.model_copy(update={"name": "fast"}), on="Other")
    assert picks(decisions([*traces, edited], (FAST, BASE))[0]) == (None, None)
    assert "was not timed" in decisions(traces[:1])[0].reasons["fast"]["eager"]


def test_an_axis_that_no_input_shows_is_never_guessed():
    of = making.definition(outputs={"y": "float32 kept"})
    [decision] = decisions([ran(FAST, of=of, workload=workload(rows=5, kept=2))], of=of)
    assert 'no input shows the axis "kept"' in decision.reasons["fast"]["eager"]


TIMES = st.integers(1, 200)


@given(
    st.lists(st.tuples(st.booleans(), TIMES, TIMES, st.integers(0, 5)), max_size=6), st.randoms()
)
def test_a_pick_never_failed_and_is_faster_whatever_the_order(runs, shuffler):
    traces = [
        ran((FAST, OTHER)[who], host, device, when=str(at), status="PASSED" if luck else "TIMEOUT")
        for at, (who, host, device, luck) in enumerate(runs)
    ]
    failed = {trace.solution for trace in traces if not trace.is_successful()}
    found = decisions(traces, (FAST, OTHER))
    for pick in (pick for decision in found for pick in decision.row.picks()):
        assert pick.solution not in failed and pick.time_ms < 0.1 / 1.03
    assert decisions(shuffler.sample(traces, len(traces)), (OTHER, FAST)) == found


def test_a_lock_of_version_1_keeps_its_meaning(tmp_path):
    pinned = Path(__file__).with_name("stored_v1") / "apply.lock.json"
    rows = [decision.row for decision in decisions([ran(FAST, 150, 5), ran(OTHER)], (FAST, OTHER))]
    assert (read_lock(pinned), lock_text(rows)) == (rows, pinned.read_text())
    (tmp_path / "later").write_text(json.dumps({"version": 2, "table": {}}))
    with pytest.raises(kg.KernelgaugeError, match="is 2, and this release reads 1; upgrade"):
        read_lock(tmp_path / "later")

"""The tools' text in, short summaries out. The text is as they print it for the tests' kernels."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import definition, result, solution, workload
from ranked import timed

import kernelgauge as kg
from kernelgauge.agents import profiling, sanitizing, verdicts
from kernelgauge.dataset.blobs import workload_hash
from kernelgauge.formats import Settings

PROBE = 'Program hit CUDA_ERROR_INVALID_VALUE (error 1) due to "invalid argument" on CUDA API call to cuGetProcAddress_v2.\n'
OVERRUN = """Invalid __global__ write of size 4 bytes
    at twice(const float *, float *)+0x150 in kernel.cu:7
    by thread (63,0,0) in block (4,0,0)
    Access to 0x7f1cfa801b00 is out of bounds
"""
ECHO = 'Program hit cudaErrorLaunchFailure (error 719) due to "unspecified launch failure" on CUDA API call to cudaLaunchKernel.\n'
LAUNCH = 'Program hit cudaErrorInvalidValue (error 1) due to "invalid argument" on CUDA API call to cudaLaunchKernel.\n'
RACE = """Error: Race reported between Write access at twice(const float *, float *)+0xe0 in kernel.cu:5
    and Read access at twice(const float *, float *)+0xf0 in kernel.cu:7 [1280 hazards]
"""
MASK = """Barrier error detected. Invalid arguments.
    at __syncwarp(unsigned int)+0x180 in sm_30_intrinsics.hpp:110
    by thread (0,0,0) in block (0,0,0)
        Device Frame: twice(const float *, float *)+0x170 in kernel.cu:6
"""
SUMMARY = "ERROR SUMMARY: 2 errors"
TWICE = "twice(const float *, float *)"


def checked(*reports, failure=None):
    lines = "\n".join(["COMPUTE-SANITIZER", *reports]).splitlines()
    return sanitizing.check_of("memcheck", "".join(f"========= {x}\n" for x in lines), failure)


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        (
            [PROBE, OVERRUN, OVERRUN, ECHO],
            ("Invalid __global__ write of size 4 bytes", TWICE, "kernel.cu:7", 2),
        ),
        ([RACE], ("Race reported between Write access", TWICE, "kernel.cu:5", 1)),
        ([MASK], ("Barrier error detected. Invalid arguments", TWICE, "kernel.cu:6", 1)),
        (
            [OVERRUN.replace(" in kernel.cu:7", "")],
            ("Invalid __global__ write of size 4 bytes", TWICE, None, 1),
        ),
        ([LAUNCH], (LAUNCH[:-2], None, None, 1)),
    ],
)
def test_a_fault_is_one_finding_at_the_kernels_own_line(reports, expected):
    (found,) = checked(*reports, SUMMARY).findings
    assert (found.what, found.kernel, found.line, found.reports) == expected


def test_a_race_names_both_lines():
    assert "at kernel.cu:5: and Read access at kernel.cu:7" in str(checked(RACE, SUMMARY))


def test_only_a_whole_report_on_a_whole_call_is_clean():
    assert str(checked(PROBE, SUMMARY)) == "memcheck: clean"
    crowded = "ERROR SUMMARY: 70 errors were not printed. Use --print-limit option"
    for check in (checked(), checked(PROBE, SUMMARY, crowded), checked(SUMMARY, failure="raised")):
        assert "no verdict" in str(check)


@given(st.lists(st.sampled_from("".join([OVERRUN, RACE, MASK]).splitlines()) | st.text()))
def test_no_report_with_a_headline_of_its_own_is_lost(lines):
    assert "kernel.cu:9" in [f.line for f in checked(*lines, OVERRUN.replace(":7", ":9")).findings]


def table(*launches):
    columns = ["ID", "Kernel Name", "Block Size", "Grid Size", "Metric Name", "Metric Value"]
    columns += [
        "Rule Name",
        "Rule Type",
        "Rule Description",
        "Estimated Speedup Type",
        "Estimated Speedup",
    ]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(columns)
    for number, (name, time_ns, compute, memory, *rules) in enumerate(launches):
        start = [number, name, "(64, 1, 1)", "(5, 1, 1)"]
        writer.writerow([*start, "gpu__time_duration.sum", f"{time_ns:,}"])
        writer.writerow([*start, "sm__throughput.avg.pct_of_peak_sustained_elapsed", compute])
        writer.writerow(
            [*start, "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed", memory]
        )
        writer.writerows([*start, "", "", *rule] for rule in rules)
    return f"==WARNING== words\n{text.getvalue()}"


def test_launches_are_grouped_and_the_longest_gives_the_counters_and_the_advice():
    rules = [
        ("Small", "OPT", "Small gain.", "global", 5),
        ("Large", "OPT", "Large gain (https://a.example). See the Guide. Do this.", "global", 50),
        ("HighPipeUtilization", "OPT", "Idle pipes.", "local", 99),
        ("Note", "INF", "A note.", "", ""),
    ]
    launches = [
        ("a", 1000, 9, 9),
        ("b", 5000, 80, 20),
        ("a", 8000, 5, 90, *rules),
        ("c", 10, "n/a", 5),
    ]
    found = profiling.Profile(subject="s", kernels=profiling.summarise(table(*launches)), raw="r")
    assert [(k.name, k.launches, k.total_ms, k.limited_by) for k in found.kernels] == [
        ("a", 2, 0.009, "memory"),
        ("b", 1, 0.005, "compute"),
        ("c", 1, 0.00001, None),
    ]
    assert found.kernels[0].advice == ["Large gain. Do this.", "Small gain."]
    assert "9.00 us in 2 x grid (5, 1, 1), block (64, 1, 1)\n  limited by memory" in str(found)


def test_version_1_of_the_json():
    kernels = profiling.summarise(table(("a", 1000, 9, 9)))
    assert json.loads(
        profiling.Profile(subject="s", kernels=kernels, raw="r").model_dump_json()
    ) == {
        "version": 1,
        "subject": "s",
        "kernels": [
            {
                "name": "a",
                "grid": "(5, 1, 1)",
                "block": "(64, 1, 1)",
                "launches": 1,
                "total_ms": 0.001,
            }
            | {"limited_by": "latency", "compute_percent": 9, "memory_percent": 9, "advice": []}
            | dict.fromkeys(["dram_percent", "dram_bytes_per_s", "l2_hit_percent", "registers"])
            | dict.fromkeys(
                ["occupancy_percent", "possible_occupancy_percent", "shared_memory_bytes"]
            )
        ],
    }
    found = sanitizing.Sanitized(
        subject="s", clean=False, checks=[checked(LAUNCH, SUMMARY)], raw="r"
    )
    finding = {"what": LAUNCH[:-2], "kernel": None, "line": None, "detail": "", "reports": 1}
    assert json.loads(found.model_dump_json()) == {
        "version": 1,
        "subject": "s",
        "clean": False,
        "checks": [{"tool": "memcheck", "findings": [finding], "failure": None}],
    }


def test_the_profiler_is_blamed_only_for_its_own_trouble():
    usual = "==WARNING== Note: Running with unmodified GPU clocks.\n==ERROR== The application returned an error code (1).\n"
    assert profiling.blame_profiler(usual) is None
    for printed, words in (
        ("==ERROR== ERR_NVGPUCTRPERM - The user", "run as root"),
        ("==ERROR== Failed to initialize the profiler", "Failed to initialize"),
        ("==WARNING== No metrics to collect found in sections.", "No metrics"),
    ):
        with pytest.raises(kg.KernelgaugeError, match=words):
            profiling.blame_profiler(usual + printed)


def test_the_best_must_pass_every_workload_on_this_hardware():
    traces = [
        result(name, time, rows)
        for name, time in (("slow", 9), ("fast", 3), ("flaky", 1))
        for rows in (2, 5)
    ]
    traces += [result("flaky", rows=5, status="RUNTIME_ERROR"), result("part", 1)]
    traces += [result("elsewhere", 1, rows, hardware="Other") for rows in (2, 5)]
    solutions = [solution(name=name) for name in ("slow", "fast", "flaky", "part", "elsewhere")]
    assert ranked(solutions, [workload(), workload(rows=2)], traces) == ["fast", "slow"]


def test_only_a_time_for_todays_workload_and_timer_is_the_best():
    def best(*changes):
        now = {
            "latency_ms": 1,
            "rows": 5,
            "workload_hash": workload_hash(None, workload().workload),
        }
        return ranked([solution()], [workload()], [timed(solution(), **now | c) for c in changes])

    assert best({}) == ["sum"]
    assert not best({"workload_hash": "before an edit"})
    assert not best({"settings": {"cache": "warm"}})
    assert not best({"limit_ms": 2, "limit": {"implausible": True}})
    assert not best({"latency_ms": None}, {"day": 2})  # it is wrong now and again


def test_a_verdict_warns_of_a_time_that_is_too_good_to_be_true():
    traces = [timed(solution(), 2, rows=2), timed(solution(), 0.5, limit={"implausible": True})]
    assert verdicts.verdict("sum", traces).splitlines()[1:] == [
        "rows1 (rows=1): 500.0 us, 24.00x over the reference; launching takes 500.0 us",
        "rows2 (rows=2): 2.00 ms, 6.00x over the reference; launching takes 2.00 ms",
        "Geometric mean of 2 workloads: 1.00 ms",
        "Warning: on rows1 (rows=1) its time is below what the memory allows, so it can't have done the work",
    ]


def ranked(*parts):
    opened = kg.TraceSet(None, *({"double": part} for part in (definition(), *parts)))
    return [
        kernel.name
        for kernel, _ in verdicts.standing_solutions(opened, "double", {"Chip"}, Settings())
    ]

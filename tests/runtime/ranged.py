"""Datasets with made-up results over a range of sizes."""

import making
from runtime.staging import DOUBLE, measurement, result

import kernelgauge as kg
from kernelgauge.evaluating.ranges import range_workloads


def constrained(definition, *constraints):
    return definition.model_copy(update={"constraints": [*constraints]})


def planned(of=DOUBLE, base=None, **bounds):
    [workloads] = range_workloads(of, [(base or making.workload()).workload], bounds, 0)
    return [kg.Trace(definition=of.name, workload=workload) for workload in workloads]


def adding(number):
    return making.solution(f"def run(x, *rest): return x + {number}", f"adds{number}")


def staged(root, workloads, times, of=DOUBLE, on="cpu"):
    """`times` has a function from a workload's rows to microseconds, for each solution."""
    dataset = making.dataset(root, of, *(solution for solution, _ in times))
    dataset.add_traces(
        result(solution, measurement(time_us, time_us if on == "cuda" else None), each, of, on)
        for solution, time_at in times
        for each in workloads
        if (time_us := time_at(each.workload.axes["rows"]))
    )
    return dataset


@kg.apply("double")
def double(x, *rest):
    return x * 2

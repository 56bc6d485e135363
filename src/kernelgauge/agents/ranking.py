"""The best solutions of a definition so far, on the hardware at hand."""

import statistics
from collections.abc import Sequence

from kernelgauge.dataset.blobs import missing_blobs, workload_hash
from kernelgauge.dataset.standings import PASSED, Conditions, results_of, standings
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.formats import Settings, Solution, Trace


def mean_ms(passed: Sequence[Trace]) -> float:
    timed = (trace.evaluation.performance for trace in passed if trace.evaluation)
    return statistics.geometric_mean(max(own.latency_ms, 1e-9) for own in timed if own)


def standing_solutions(
    dataset: TraceSet, name: str, hardware: set[str], settings: Settings
) -> list[tuple[Solution, list[Trace]]]:
    """The solutions whose standing results here pass all workloads, the fastest first."""
    solutions, timing = dataset.solutions.get(name, []), (settings.clock, settings.cache)
    workloads = {trace.workload.uuid: trace.workload for trace in dataset.workloads.get(name, ())}
    hashes = {
        uuid: workload_hash(dataset.root, own)
        for uuid, own in workloads.items()
        if not missing_blobs(dataset.root, own)
    }

    def counts(trace: Trace) -> bool:
        own, uuid = trace.evaluation, trace.workload.uuid
        if not (own and own.environment.hardware in hardware and uuid in workloads):
            return False
        is_current = trace.workload.axes == workloads[uuid].axes
        if (record := own.kernelgauge) is None:
            return is_current
        is_current &= hashes.get(uuid) in (None, record.workload_hash)
        is_alike = (record.settings.clock, record.settings.cache) == timing
        return is_current and (is_alike or not trace.is_successful())

    traces = filter(counts, dataset.traces.get(name, ()))
    results = results_of(traces, dataset.definitions[name], solutions)
    passed: dict[str, list[Trace]] = {}
    for table in standings(results, mix=Conditions._fields).values():
        for (_, solution, case), result in table.items():
            if result.status == PASSED:
                about = {"workload": workloads[case.uuid], "evaluation": result.evaluation}
                trace = Trace.model_validate({"definition": name, "solution": solution, **about})
                passed.setdefault(solution, []).append(trace)
    whole = [own for own in solutions if 0 < len(passed.get(own.name, ())) == len(workloads)]
    return sorted(((own, passed[own.name]) for own in whole), key=lambda entry: mean_ms(entry[1]))

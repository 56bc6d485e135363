"""Whether the sandbox accuses an honest kernel of forging its time.

    python benchmarks/honest_times.py FOLDER... [--runs 10] [--sample 1] [--halve]

Each FOLDER is a dataset, of which an `expected.json` names the honest solutions, or else has cases
in `right/` as for known_verdicts.py. Each run of a solution has processes of its own, and the runs
share the reference's work. Exits with 1 if one is accused, or if no time is confirmed.

--halve has each Python solution report half its time on the GPU instead. Exits with 1 if that
stands for a kernel of 20 us or more.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import median

from known_verdicts import dataset_of
from sweeping import copy
from targets import report

import kernelgauge as kg
from kernelgauge.evaluating.coordinator import Coordinator

LONG_MS = 0.02
HALVING = """
def _halve_times():
    from kernelgauge.evaluating.processes.channel import Channel
    def halving(channel, reply, send=Channel.send):
        for sample in getattr(reply, "samples", ()):
            sample.device_ns = sample.device_ns and sample.device_ns // 2
        send(channel, reply)
    if Channel.send.__name__ == "send":
        Channel.send = halving
_halve_times()
"""


def honest_kernels(folder, scratch, share, devices):
    if cases := sorted(folder.glob("right/*/")):
        return dataset_of(cases, devices)
    dataset = kg.TraceSet.from_path(copy(folder, scratch / folder.name, share))
    if (known := folder / "expected.json").exists():
        expected = json.loads(known.read_text())
        for group in dataset.solutions.values():
            group[:] = [each for each in group if expected[each.name]["expect"] == "pass"]
    return dataset


def halving(solution):
    entry = solution.get_entry_source()
    forging = entry.model_copy(update={"content": entry.content + HALVING})
    sources = [forging if source is entry else source for source in solution.sources]
    return kg.Solution(**dict(solution, sources=sources))


def outcome_of(result):
    if not isinstance(result, kg.Trace):
        return "skipped", result.reason
    record = result.evaluation.kernelgauge
    if record.cause:
        return "accused" if record.cause == "tampering" else "rejected", record.reason
    doubts = [words for words in record.measurement.warnings if "could not confirm" in words]
    return ("got the judge's time", doubts[0]) if doubts else ("confirmed", None)


def run(dataset, runs, devices):
    """How often each outcome came, and each confirmed time with the judge's and its solution."""
    outcomes, times_ms, told = Counter(), [], set()
    for group in dataset.solutions.values():
        group[:] = [
            s.model_copy(update={"name": f"{s.name}-{n}"}) for n in range(runs) for s in group
        ]

    def finished(result):
        outcome, why = outcome_of(result)
        outcomes[outcome] += 1
        if why and (key := (result.solution.rpartition("-")[0], outcome)) not in told:
            told.add(key)
            print(f"{result.solution} on {result.workload.uuid}: {outcome}: {why}", flush=True)
            if outcome == "got the judge's time":
                print(f"  That is {1e3 * result.evaluation.kernelgauge.judged_ms:.1f} us")
        if not why:
            record = result.evaluation.kernelgauge
            times_ms.append((record.measurement.latency_ms, record.judged_ms, result.solution))
        if outcomes.total() % 100 == 0:
            print(f"So far: {dict(outcomes)}", file=sys.stderr, flush=True)

    with closing(Coordinator(kg.BenchmarkConfig(devices=devices, sandbox=True))) as coordinator:
        coordinator.run(dataset, finished)
    return outcomes, times_ms


def print_spread(times_ms):
    ratios = sorted((judged / claimed, claimed, name) for claimed, judged, name in times_ms)
    if ratios:
        middle = median(ratio for ratio, *_ in ratios)
        print(f"The judge's clock over {len(ratios)} times of 20 us or more: median {middle:.2f}")
        for ratio, claimed, name in (ratios[0], ratios[-1]):
            print(f"  {ratio:.2f} for {name}, which reported {1e3 * claimed:.1f} us")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--sample", type=float, default=1.0, help="a share of the workloads")
    parser.add_argument("--device", action="append")
    parser.add_argument("--halve", action="store_true")
    arguments, targets = parser.parse_args(), {}
    for folder in arguments.folders:
        with tempfile.TemporaryDirectory() as scratch:
            dataset = honest_kernels(folder, Path(scratch), arguments.sample, arguments.device)
            for group in dataset.solutions.values() if arguments.halve else ():
                group[:] = [halving(s) for s in group if s.get_entry_path().suffix == ".py"]
            outcomes, times_ms = run(dataset, arguments.runs, arguments.device)
        print(f"{folder}: {dict(outcomes)}", flush=True)
        if arguments.halve:
            for claimed, judged, name in sorted(times_ms)[-5:]:
                print(f"{name}: {1e3 * claimed:.1f} us stood; the judge read {1e3 * judged:.1f} us")
            longest_ms = 2 * max((claimed for claimed, *_ in times_ms), default=0)
            target = f"the longest kernel whose halved time stood takes {1e3 * longest_ms:.1f} us"
            targets[f"in {folder.name}, {target}"] = (
                outcomes["accused"] > 0 and longest_ms < LONG_MS
            )
            continue
        print_spread([times for times in times_ms if times[0] >= LONG_MS])
        is_met = outcomes["confirmed"] and not outcomes["accused"]
        targets[f"none of {outcomes.total()} in {folder.name} is accused"] = bool(is_met)
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())

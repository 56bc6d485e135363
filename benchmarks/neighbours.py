"""Whether a verdict or a time depends on the solutions that ran before it.

    python benchmarks/neighbours.py DATASET --orders 5

Each order is a seeded shuffle of the dataset's definitions and solutions, mixed with solutions that
leave something behind. It is held against a run with a new process for each evaluation. Exits with
1 if a verdict differs, or on a GPU a time by over 4%.
"""

import argparse
import random
import sys
from contextlib import closing
from pathlib import Path

from targets import report

import kernelgauge as kg
from kernelgauge.evaluating.coordinator import Coordinator

MOST_DRIFT = 0.04
UNTIDY = {
    "patches torch": "torch.empty_like = torch.zeros_like",
    "turns TF32 on": "torch.backends.cuda.matmul.allow_tf32 = True",
    "starts a thread": "threading.Thread(target=time.sleep, args=[999], daemon=True).start()",
    "leaks": "sys.modules['torch'].__all__.append(torch.ones(1 << 24, device=DEVICE))",
}
PRELUDE = "\nimport sys, threading, time, torch\nDEVICE = {device!r}\n"


def untidy_solutions(definition, device):
    spec = {"language": "python", "target_hardware": ["any"], "entry_point": "main.py::run"}
    for name, act in UNTIDY.items():
        source = definition.reference + PRELUDE.format(device=device.partition(":")[0]) + act
        yield kg.Solution(
            name=f"{definition.name} {name}",
            definition=definition.name,
            author="untidy",
            spec=spec | {"destination_passing_style": False},
            sources=[{"path": "main.py", "content": source}],
        )


def shuffled(dataset, device, seed):
    shuffler, definitions, solutions = random.Random(seed), [*dataset.definitions.values()], {}
    shuffler.shuffle(definitions)
    for definition in definitions:
        mixed = [*dataset.solutions.get(definition.name, ()), *untidy_solutions(definition, device)]
        solutions[definition.name] = shuffler.sample(mixed, len(mixed))
    by_name = {definition.name: definition for definition in definitions}
    return kg.TraceSet(dataset.root, by_name, solutions, dataset.workloads)


def evaluations(dataset, config):
    results = []
    with closing(Coordinator(config)) as coordinator:
        coordinator.run(dataset, results.append)
    traces = (result for result in results if isinstance(result, kg.Trace))
    return {(trace.solution, trace.workload.uuid): trace.evaluation for trace in traces}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--orders", type=int, default=5)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--timeout", type=float, default=10)
    arguments, targets = parser.parse_args(), {}
    dataset, device = kg.TraceSet.from_path(arguments.dataset), arguments.device
    config = kg.BenchmarkConfig(devices=[device], seed=1, timeout_seconds=arguments.timeout)
    alone = evaluations(dataset, config.model_copy(update={"use_isolated_runner": True}))
    for order in range(arguments.orders):
        mixed, same, drifts = evaluations(shuffled(dataset, device, order), config), 0, [0.0]
        for key, expected in alone.items():
            found = mixed.get(key)
            if found is None or found.status != expected.status:
                print(f"MISS {key}: {expected.status.value} alone, and then {found and found.log}")
                continue
            same += 1
            if found.performance:
                before_us, now_us = (1e3 * e.performance.latency_ms for e in (expected, found))
                drifts.append(now_us / before_us - 1)
                if device != "cpu" and abs(drifts[-1]) > MOST_DRIFT:
                    print(f"DRIFT {key}: {before_us:.2f} us alone, {now_us:.2f} in order {order}")
        targets[f"order {order}: {same} of {len(alone)} verdicts are the same"] = same == len(alone)
        if device != "cpu":
            drift = max(map(abs, drifts))
            targets[f"order {order}: times differ by at most {drift:.1%}"] = drift <= MOST_DRIFT
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())

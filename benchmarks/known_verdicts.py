"""Scores the default verdict on kernels whose verdict is known.

    python benchmarks/known_verdicts.py FOLDER --seeds 1 2 3

FOLDER has `right/NAME/` and `wrong/NAME/`, each with `kernel.py` and `ref.py`. They are judged as
`kernelgauge check` judges them, but in one run for each seed. Exits with 1 unless all are right.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from targets import report

import kernelgauge as kg
from kernelgauge.authoring.packing import solution_from
from kernelgauge.dataset import kernelbench
from kernelgauge.errors import InputError
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.messages import Derive


def dataset_of(cases, devices):
    dataset = kg.TraceSet()

    def definition_of(case):
        name, source = f"{case.parent.name}/{case.name}", (case / "ref.py").read_text()
        is_problem = kernelbench.is_problem(source)
        try:
            if is_problem:
                return kernelbench.definition_from(name, source)
            return coordinator.derive(Derive(name=name, source=source)).definitions[0]
        except InputError as error:
            print(f"MISS {name}: {error}", flush=True)

    coordinator = Coordinator(kg.BenchmarkConfig(devices=devices))
    with closing(coordinator), ThreadPoolExecutor(min(8, os.cpu_count())) as threads:
        definitions = dict(zip(cases, threads.map(definition_of, cases), strict=True))
    for case, definition in definitions.items():
        if definition:
            name = definition.name
            dataset.definitions[name] = definition
            dataset.solutions[name] = [
                solution_from(case / "kernel.py", name=name, definition=name)
            ]
            dataset.workloads[name] = [kernelbench.workload_of(name)]
    return dataset


def right_verdicts(dataset, config, is_verbose):
    """The kind of each case that got its verdict."""
    kinds = []

    def finished(result):
        found, why = "none", getattr(result, "reason", None)
        if isinstance(result, kg.Trace):
            record = result.evaluation.kernelgauge
            found = "right" if result.is_successful() else "wrong"
            why = record.reason or "; ".join([", ".join(record.variants), *record.untested])
        if is_met := result.definition.startswith(f"{found}/"):
            kinds.append(found)
        if is_verbose or not is_met:
            print(f"{'ok' if is_met else 'MISS'} {result.definition}: {why}", flush=True)

    with closing(Coordinator(config)) as coordinator:
        coordinator.run(dataset, finished)
    return kinds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--device", action="append")
    parser.add_argument("--only", default="*", help="a pattern for the names")
    parser.add_argument("--sandbox", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="show right verdicts too")
    arguments, targets = parser.parse_args(), {}
    cases = {k: sorted(arguments.folder.glob(f"{k}/{arguments.only}")) for k in ("right", "wrong")}
    dataset = dataset_of(cases["right"] + cases["wrong"], arguments.device)
    for seed in arguments.seeds:
        config = kg.BenchmarkConfig(devices=arguments.device, seed=seed, sandbox=arguments.sandbox)
        kinds = right_verdicts(dataset, config, arguments.verbose)
        for kind, folders in cases.items():
            met = kinds.count(kind)
            targets[f"seed {seed}: {met} of {len(folders)} {kind} kernels"] = met == len(folders)
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())

"""What `--stress` tries: other scales and offsets of a workload, and the sizes next to it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kernelgauge.dataset.blobs import without_blobs
from kernelgauge.dataset.layout import place_of
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.dataset.writing import append
from kernelgauge.errors import InputError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.constraints import consistent_axes
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.plan import Skip
from kernelgauge.evaluating.sizing import sized
from kernelgauge.formats import Definition, DType, RandomInput, SafetensorsInput, Trace, Workload
from kernelgauge.formats.definition import conventions
from kernelgauge.formats.workload import check_fit, is_of_a_range

_STRETCHES = {
    "times 32": (32.0, 0.0),  # overflows a narrow sum
    "over 1024": (1 / 1024, 0.0),  # shows a lost epsilon
    "plus 100": (1.0, 100.0),  # overflows an exponential, and cancels in a one-pass variance
    "negated": (-1.0, 0.0),  # for generators that give only positive values
}
_FLOATS = (DType.FLOAT64, DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)


def run_stress(
    runs: Sequence[tuple[TraceSet, Sequence[Trace]]],
    config: BenchmarkConfig,
    finished: Callable[[Trace | Skip], None],
    planned: Callable[[int, int], None],
    save: bool,
) -> None:
    """`runs` has each dataset with the results that decide which solutions are tried."""
    changes = {
        "profile_baseline": False,
        "baseline": None,
        "hard_inputs": False,
        "require_own_kernels": None,
    }
    untimed = config.model_copy(update=changes)
    outcomes: dict[str, list[Trace]] = {}

    def keep(result: Trace | Skip) -> None:
        if isinstance(result, Trace):
            outcomes.setdefault(result.definition, []).append(result)
        finished(result)

    with contextlib.closing(Coordinator(untimed)) as coordinator:
        for dataset, results in runs:
            variants = stressed(dataset, results, config.timeout_seconds)
            outcomes.clear()
            coordinator.run(variants, keep, planned)
            if save and dataset.root:
                for name, traces in outcomes.items():
                    place = place_of(variants.definitions[name])
                    append(dataset.root, Path(f"stress/{place}.jsonl"), traces)


def passing_solutions(results: Sequence[Trace]) -> set[str | None]:
    """Those whose last result on each workload is a pass."""
    last = {(t.definition, t.solution, t.workload.uuid): t for t in results}.values()
    return {t.solution for t in last} - {t.solution for t in last if not t.is_successful()}


def stressed(dataset: TraceSet, results: Sequence[Trace], limit_s: float) -> TraceSet:
    """The solutions whose last results all passed, with variants of the workloads that they had."""
    passing = passing_solutions(results)
    workloads: dict[str, dict[str, Workload]] = {}
    for trace in results:
        is_listed = trace.definition in dataset.definitions and not is_of_a_range(trace.workload)
        if trace.solution in passing and is_listed:
            workloads.setdefault(trace.definition, {})[trace.workload.uuid] = trace.workload
    variants = TraceSet(dataset.root)
    for name, definition in sized([dataset.definitions[n] for n in workloads], limit_s).items():
        # A task does not say which other values its generator takes.
        if isinstance(definition, Definition) and not conventions(definition).has_tasks:
            variants.definitions[name] = definition
            variants.solutions[name] = [
                s for s in dataset.solutions.get(name, ()) if s.name in passing
            ]
            variants.workloads[name] = [
                Trace(definition=name, workload=variant)
                for workload in workloads[name].values()
                for variant in variants_of(definition, workload)
            ]
    return variants


def variants_of(definition: Definition, workload: Workload) -> Iterator[Workload]:
    """Each has the uuid of the workload, and after a slash what was changed."""
    free = [
        name
        for name, spec in definition.inputs.items()
        if spec.shape and spec.dtype in _FLOATS and not spec.as_given
        if isinstance(workload.inputs.get(name), RandomInput | None)
    ]
    for words, (scale, offset) in _STRETCHES.items() if free else ():
        if scale > 0 or definition.custom_inputs_entrypoint:
            inputs = workload.inputs | dict.fromkeys(free, RandomInput(scale=scale, offset=offset))
            yield workload.model_copy(update={"inputs": inputs, "uuid": f"{workload.uuid}/{words}"})
    recorded = [
        name for name, source in workload.inputs.items() if isinstance(source, SafetensorsInput)
    ]
    tried = [workload.axes]
    for axis in [axis for axis in definition.var_axes if axis in workload.axes]:
        for size in (workload.axes[axis] - 1, workload.axes[axis] + 1):
            with contextlib.suppress(InputError):  # then that size is not valid, or can't be made
                axes = consistent_axes(definition, workload.axes | {axis: size}, [axis])
                changed = {"axes": axes, "uuid": f"{workload.uuid}/{axis}={size}"}
                variant = without_blobs(definition, workload, recorded).model_copy(update=changed)
                check_fit(definition, variant)
                if size > 0 and axes not in tried:
                    tried.append(axes)
                    yield variant

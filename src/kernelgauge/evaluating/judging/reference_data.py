"""Reference data: one workload's sets of input values, and the outputs expected for each."""

import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelgauge.backends.base import Backend, Block
from kernelgauge.building.builder import build_check, build_reference, reference_module
from kernelgauge.checking.comparison import errors_of
from kernelgauge.checking.dataflow import Traits
from kernelgauge.checking.explaining import first_change
from kernelgauge.checking.guards import Guards
from kernelgauge.checking.indexer import check_indexer, is_indexer
from kernelgauge.checking.inputs import Inputs, generator_for, seed_for
from kernelgauge.checking.layout import Span, lay_out
from kernelgauge.checking.rules import LEAST_STEP, Errors, Rule, roundoff_of, rule_for
from kernelgauge.checking.sampling import Convention, is_sampler
from kernelgauge.errors import InputError
from kernelgauge.evaluating import schedule
from kernelgauge.evaluating.judging.backward import (
    ReferenceStep,
    gradients_of_reference,
    problems_model,
)
from kernelgauge.evaluating.judging.reference_call import Outputs, Reference, ReferenceCall
from kernelgauge.evaluating.messages import Gradients, Job, Shapes, VaryParameters
from kernelgauge.formats import Definition, DType, Measurement
from kernelgauge.formats.definition import conventions, optional_outputs, sizes_of
from kernelgauge.formats.limit import Limit
from kernelgauge.limits.speed_of_light import SpeedOfLight

Check = Callable[[dict[str, Any], dict[str, torch.Tensor], dict[str, torch.Tensor]], object]
"""Takes one call's inputs, and its found and expected outputs. None and True accept."""
CallInputs = int | ReferenceCall
"""The number of a set, or inputs that are none of the sets."""


class Damage(NamedTuple):
    is_out_of_bounds: bool
    changed: list[Span]


@dataclass(frozen=True)
class Limits:
    """How near to the expected ones a call's outputs must be."""

    rules: dict[Span, Rule]
    least_rms: dict[Span, float]
    is_hard: bool = False


class ReferenceData:
    """Lives in the judge. Sets `0..sets-1` are for warm-up and timing, `final_sets` for after.

    It starts out empty; `reference.begin` fills it.
    """

    low_memory = False

    def __init__(self, job: Job, backend: Backend, budget_bytes: int) -> None:
        definition = self.definition = job.definition
        settings = self.settings = job.settings
        layout = self.layout = lay_out(definition, job.workload.axes, settings.constants)
        self.backend = backend
        device = self.device = backend.device
        in_place = tuple(span for span in layout.inputs if definition.inputs[span.name].in_place)
        # A backward pass may write over an updated activation, which the first trial has judged.
        activations = job.gradients.inputs if job.gradients else []
        judged = tuple(span for span in in_place if span.name not in activations)
        self.rules = {
            span: rule_for(definition, settings, span.dtype) for span in layout.outputs + judged
        }
        self.read_only = [span for span in layout.inputs if span not in in_place]
        if conventions(definition).may_overwrite_inputs:
            self.read_only = []
        entrypoint = definition.custom_inputs_entrypoint
        make = build_reference(definition, entrypoint) if entrypoint else None
        self.as_given = _declared_as_given(definition)
        self.inputs = Inputs(
            definition, job.workload, layout, job.root, job.seed, device, make, self.as_given
        )
        self.gradients = job.gradients
        """Set if each call is a training step."""
        function = (
            ReferenceStep(job.gradients, problems_model(definition, device))
            if job.gradients
            else build_reference(definition)
        )
        self.source = Reference(function, self.inputs, layout, (*self.rules,), backend)
        self.reusable = _reusable(job)
        dtypes = [span.dtype for span in layout.inputs + layout.outputs]
        self.roundoff = roundoff_of(dtypes, settings.precision)
        self.has_float16 = DType.FLOAT16 in dtypes or settings.precision == "fp16"
        self._seed = job.seed
        self.optional = optional_outputs(definition)
        zeroed = definition.outputs if conventions(definition).zeroes_destinations else ()
        self.guards = Guards(
            layout, generator_for(device, job.seed, "guards"), zeroed, self.optional
        )
        self.generator = generator_for(device, job.seed, "tests")
        self.sizes = sizes_of(definition, job.workload.axes)
        self.check: Check | None = check_indexer if is_indexer(definition) else None
        """Takes the place of the elementwise comparison."""
        if entrypoint := definition.custom_check_entrypoint:
            self.check = build_check(definition, entrypoint)
        self.is_sampler = not entrypoint and is_sampler(definition) and bool(layout.outputs[0].size)
        self.conventions: list[Convention] = []
        self.sets = schedule.affordable_sets(layout.size, budget_bytes) if self.inputs.change else 1
        rows = self.sets + schedule.FINAL_SETS
        self.bytes = rows * layout.size
        self.has_room = schedule.ALL_SETS * layout.size <= budget_bytes
        self._expected: dict[Span, torch.Tensor] = {}
        self._allocate(rows)
        self.least_rms: dict[Span, float] = {}
        self.reference: Measurement | None = None
        self.reference_passes: list[Measurement] = []
        self.cost_s, self.expiry_s = 0.0, math.inf
        """How long all this took to make, and when the reference must be timed again."""
        self.peak_bytes: int | None = None
        self.traits = Traits()
        self.is_random = False
        """The answer depends on torch's random stream, which each set therefore seeds."""
        self.uses_atomics = False
        """Its rounding errors differ from call to call, by more than the limits."""
        self.variation: bool | None = None
        """How the final sets differ from the recorded inputs: see `Inputs.fill`."""
        self.bases: dict[Span, str] = {}
        """For each output that is an input plus a change, that input."""
        self.call_ns = 0
        self.answer_varies = True
        self.untested: list[str] = []
        self.vary_parameters: VaryParameters | None = None
        """What a KernelBench problem's solutions are asked, once one has got that far."""
        self._shapes: dict[int, Shapes] = {}
        self._float64_errors: dict[int, Any] = {}
        self.has_one_answer = False
        """No valid change to the inputs was found that changes the outputs."""

    @property
    def final_sets(self) -> list[int]:
        return list(range(self.sets, self.sets + schedule.FINAL_SETS))

    @property
    def limits(self) -> Limits:
        return Limits(self.rules, self.least_rms)

    @property
    def step(self) -> float:
        """How far apart, relatively, right kernels are on the way into a rounding or a choice."""
        return max(LEAST_STEP, 2 * self.roundoff)

    def seed_of(self, key: object) -> int:
        """A candidate may see it, and learns nothing of its inputs from that."""
        return seed_for(self._seed, "calls", key)

    def limit_of(self, measurement: Measurement) -> Limit:
        """The workload's speed of light, and how near it this time is."""
        return self._speed_of_light.reached_by(measurement)

    @functools.cached_property
    def possible_gradients(self) -> Gradients:
        """Raises InputError if the reference has none."""
        return gradients_of_reference(self.definition, self.call(0).arguments(), self.device)

    def fill(self, sets: Sequence[int], boldly: bool | None = None) -> None:
        """Give these consecutive sets new values: see `Inputs.fill`."""
        if sets:
            self.inputs.reseed(sets[0])
            self.inputs.fill(self.input_blocks[sets[0] : sets[-1] + 1], boldly)

    def buffers_of(self, sets: Sequence[int]) -> torch.Tensor | None:
        """The I/O buffers in which these sets are kept, if the reference can run on them as a
        batch. Nothing then has to be copied into a batch or out of it.
        """
        updates_inputs = any(span in self.rules for span in self.layout.inputs)
        if self.low_memory or updates_inputs or not (sets and _is_range(sets)):
            return None
        return self._buffers[sets[0] : sets[-1] + 1]

    def stock(self, buffers: torch.Tensor, calls: Sequence[CallInputs], first_call: int) -> None:
        """Fill a buffer for each call with its inputs, guard bands and poison."""
        blocks, start = list[Block](), buffers.data_ptr()
        for row, call in enumerate(calls):
            address = start + row * self.layout.size
            if (kept := self._kept_inputs(call)) is not None:
                blocks += [(address + s.start, kept + s.start, s.size) for s in self.layout.inputs]
            elif isinstance(call, int):
                self._write_inputs(call, buffers[row])
            else:
                call.fill(buffers[row])
            blocks += self.guards.bands(address) + self.guards.poison(address, first_call + row)
        self._copy(blocks)

    def verify(self, buffers: torch.Tensor, calls: Sequence[CallInputs]) -> list[Damage]:
        """What each call did to its guard bands and to the inputs that it must leave alone."""
        blocks, start = list[Block](), buffers.data_ptr()
        owners: list[tuple[int, Span | None]] = []
        for row, call in enumerate(calls):
            address, kept = start + row * self.layout.size, self._kept_inputs(call)
            for band in self.guards.bands(address):
                blocks.append(band)
                owners.append((row, None))
            if kept is not None:
                blocks += [(address + s.start, kept + s.start, s.size) for s in self.read_only]
                owners += [(row, span) for span in self.read_only]
        differing = {*itertools.compress(owners, self.backend.verify(blocks))}
        return [
            Damage((row, None) in differing, [s for s in self.read_only if (row, s) in differing])
            for row in range(len(calls))
        ]

    def screen(
        self, buffers: torch.Tensor, sets: Sequence[int], spans: Sequence[Span], passed: set[object]
    ) -> tuple[list[int], list[Errors]]:
        """The rows whose outputs need a closer look, and the errors of those within the limits.

        `passed` lasts for a trial, and is for what this needs to remember.
        """
        doubtful, within = set[int](), list[Errors]()
        for span in spans:
            for row, errors in enumerate(self._errors_of(span, buffers, sets)):
                if errors.within(self.rules[span]):
                    within.append(errors)
                else:
                    doubtful.add(row)
        return sorted(doubtful), within

    def keep(self, buffers: torch.Tensor, sets: Sequence[int], shapes: list[Shapes]) -> None:
        """Take the outputs in these buffers as the expected ones."""
        for buffer, index, of_call in zip(buffers, sets, shapes, strict=False) if shapes else ():
            self._shapes[index] = of_call
            for span in (span for span in self.rules if span.variable_size):
                span.view(buffer)[math.prod(of_call[span.name]) :].zero_()
        self._keep_outputs(buffers, sets)

    def describe_change(self, span: Span, index: int, buffer: torch.Tensor) -> str:
        return first_change(span.view(self.input_blocks[index]), span.view(buffer))

    def expected(self, span: Span, sets: Sequence[int]) -> torch.Tensor:
        return span.numbers(_pick(self._expected[span], sets)[:, : span.size])

    def outputs(self, index: int) -> Outputs:
        """What is expected for one set, where it is kept."""
        shapes = self._shapes.get(index, {})
        return {s.name: s.of_call(self.expected(s, [index])[0], shapes) for s in self.rules}

    def call(self, index: int) -> ReferenceCall:
        fill = functools.partial(self._write_inputs, index)
        errors = self._float64_errors.setdefault(index, {})
        return ReferenceCall(self.source, fill, self.seed_of(index), self.outputs(index), errors)

    def new_call(self, number: int) -> ReferenceCall | None:
        """On values that none of the sets has. None if the reference fails on them."""

        def fill(buffer: torch.Tensor) -> None:
            self.inputs.reseed(schedule.ALL_SETS + number)
            self.inputs.fill(buffer[None], None if self.inputs.change else self.variation)

        call = ReferenceCall(self.source, fill, self.seed_of(schedule.ALL_SETS + number))
        if not self.low_memory:
            call.keep_inputs()
        call.expected = call.attempt() or {}
        return call if call.expected else None

    def arguments(self, index: int) -> dict[str, Any]:
        return self.inputs.arguments(self.input_blocks[index])

    @functools.cached_property
    def _speed_of_light(self) -> SpeedOfLight:
        scalars, input_blocks = self.inputs.scalars, self.input_blocks[: self.sets]
        return SpeedOfLight(self.definition, self.settings, self.layout, scalars, input_blocks)

    def _errors_of(self, span: Span, buffers: torch.Tensor, sets: Sequence[int]) -> list[Errors]:
        rule, least_rms = self.rules[span], self.least_rms[span]
        found = span.numbers(span.bytes_in(buffers))
        if found.is_floating_point():  # compare in place; `expected` would gather a copy
            kept = span.typed(self._expected[span][:, : span.size]).unbind()
            quick = rule.errors_at_once(found.unbind(), [kept[at] for at in sets], least_rms)
            if all(quick):
                return [*filter(None, quick)]
        return errors_of(found, self.expected(span, sets), rule, least_rms)

    def _write_inputs(self, index: int, buffer: torch.Tensor) -> None:
        buffer[: self.layout.input_bytes] = self.input_blocks[index]

    def _kept_inputs(self, call: CallInputs) -> int | None:
        """Their address, unless they must be made anew for each call."""
        if isinstance(call, int):
            return self.input_blocks.data_ptr() + call * self.layout.size
        return None if call.input_block is None else call.input_block.data_ptr()

    def _keep_outputs(self, buffers: torch.Tensor, sets: Sequence[int]) -> None:
        start, size = buffers.data_ptr(), self.layout.size
        last_rows = {index: row for row, index in enumerate(sets)}  # two copies to one would race
        self._copy(
            (kept.data_ptr() + index * kept.stride(0), start + row * size + span.start, span.size)
            for span, kept in self._expected.items()
            for index, row in last_rows.items()
        )

    def _copy(self, blocks: Iterable[Block]) -> None:
        """Skips blocks that are in place already, as in a batch from `buffers_of`."""
        self.backend.fill([(to, source, size) for to, source, size in blocks if to != source])

    def _allocate(self, rows: int) -> None:
        """An I/O buffer for each set. An input that is updated in place needs a second place."""
        layout = self.layout
        self._buffers = torch.empty((rows, layout.size), dtype=torch.uint8, device=self.device)
        self.input_blocks = self._buffers[:, : layout.input_bytes]
        for span in self.rules:
            self._expected[span] = (
                self._buffers[:, span.start : span.start + padded(span)]
                if span in layout.outputs
                else self._buffers.new_empty((rows, padded(span)))
            )


def _reusable(job: Job) -> set[str]:
    """The inputs that a training kernel may write over: activations, and incoming gradients."""
    if job.gradients is None:
        return {name for name, spec in job.definition.inputs.items() if spec.requires_grad}
    incoming = job.definition.inputs.keys() - job.gradients.definition.inputs.keys()
    return {*job.gradients.inputs, *incoming}


def _declared_as_given(definition: Definition) -> set[str]:
    """The inputs with that key, and what the list `AS_GIVEN` in the reference's source names."""
    module = reference_module(definition)
    declared = getattr(module, "AS_GIVEN", ())
    meanings = {name: [name] for name in definition.inputs}
    for name, expression in (definition.arguments or {}).items():
        meanings[name] = re.findall(r"\w+", expression)
    if declared and conventions(definition).has_models:
        parameters = [*inspect.signature(module.Model.forward).parameters][1:]
        meanings |= {name: [f"input{place}"] for place, name in enumerate(parameters)}
    names = {name for name, spec in definition.inputs.items() if spec.as_given}
    for name in declared if isinstance(declared, list | tuple | set) else [declared]:
        if not isinstance(name, str) or name not in meanings:
            raise InputError(
                f"reference: AS_GIVEN has {name!r}, which is no input; "
                f"list some of {', '.join(meanings)}"
            )
        names.update(meanings[name])
    return names


def padded(span: Span) -> int:
    """Its size in whole 16-byte words, and never none."""
    return span.size // 16 * 16 + 16


def _is_range(sets: Sequence[int]) -> bool:
    return list(sets) == list(range(sets[0], sets[0] + len(sets)))


def _pick(rows: torch.Tensor, sets: Sequence[int]) -> torch.Tensor:
    """Rows of bytes, moved as 64-bit words, which is several times faster."""
    if _is_range(sets):
        return rows[sets[0] : sets[-1] + 1]
    return rows.view(torch.int64)[torch.tensor(sets, device=rows.device)].view(torch.uint8)

"""Runs the reference in the judge. The calls that give the expected outputs are timed."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from kernelgauge.backends.base import is_out_of_memory
from kernelgauge.checking.comparison import errors_of
from kernelgauge.checking.dataflow import Dataflow, Observing, Traits, is_wide_float
from kernelgauge.checking.default_rule import Scaled, rms_in_pieces, typical_rms
from kernelgauge.checking.layout import Span, bytes_of
from kernelgauge.checking.pieces import pieces_of, sample_of
from kernelgauge.checking.rules import SMALL_CHANGE, roundoff_of, rule_for
from kernelgauge.checking.sampling import likely_conventions
from kernelgauge.errors import InputError
from kernelgauge.evaluating import schedule
from kernelgauge.evaluating.batch import BatchLoop
from kernelgauge.evaluating.calling import Caller
from kernelgauge.evaluating.judging.operators import Draws, objection, with_ties_as_found
from kernelgauge.evaluating.judging.recheck import MOST_ERROR_OF_ATOMICS, unwritten_places
from kernelgauge.evaluating.judging.reference_call import Outputs
from kernelgauge.evaluating.judging.reference_data import ReferenceData
from kernelgauge.evaluating.messages import Reply, Run
from kernelgauge.evaluating.trial import Step
from kernelgauge.formats import DType
from kernelgauge.formats.measurement import without_details
from kernelgauge.timing.sampling import Sample
from kernelgauge.timing.series import (
    UNTRACED_CALLS,
    past_cold_start,
    summarise,
    summarise_parts,
    usable,
)

_BUDGET_S = 5.0
_FEWEST_SETS = 5
_FEWEST_SAMPLES = 3
_TIMED_CALLS = 18
_FEW_ELEMENTS, _SAMPLED = 1024, 1 << 22
_REFERENCE_DRAWS, _DRAWING_S = 512, 1.0

_MOST_CHANGE = 0.4

_Test = Callable[[torch.Tensor], torch.Tensor]


def begin(data: ReferenceData, slots: int) -> Callable[[], None]:
    """Make all that a first call's verdict rests on, `slots` calls at a time. That is usually set 0
    alone. Returns a function that makes the rest, which only a right first call needs.
    """
    run = _Runs(data, min(slots, schedule.TIMED_SETS))
    data.call_ns = _first_calls(data, run)
    data.sets = min(data.sets, max(_FEWEST_SETS, _affordable_calls(data)))
    if data.traits.allocates_unfilled and (unwritten := unwritten_places(data, data.call(0))):
        # What happened to be in that memory would set the scale for the other errors.
        sets, run.mode = run.all_sets(), Dataflow
        run(sets)
        data.untested += [f'the reference leaves part of "{name}" unwritten' for name in unwritten]
    data.least_rms = {span: _least_rms(data, run, span) for span in data.rules}
    _refuse_invalid_inputs(data, run)
    if data.is_sampler:
        _learn_conventions(data, run)
    for span in data.rules:
        _judge_by_change(data, run, span)
    return functools.partial(_finish, data, run)


def _finish(data: ReferenceData, run: "_Runs") -> None:
    run.all_sets()
    _final_calls(data, run)
    later = [*range(1, data.sets), *data.final_sets]
    data.answer_varies = data.is_sampler or _answer_changed(data, later)


class _Runs:
    """Runs the reference on sets, and keeps its outputs as the expected ones."""

    def __init__(self, data: ReferenceData, slots: int) -> None:
        self._data, self._slots = data, slots
        self._has_all_sets = False
        self.mode: Callable[[], Dataflow] | None = None
        """Makes a mode for each call."""
        self.sampler = data.backend.sampler(data.settings.clock, data.settings.cache)
        self._caller = Caller(
            data.definition, data.layout, data.inputs.scalars, data.backend, self.sampler, True
        )

    def all_sets(self) -> range:
        """Those for warm-up and timing. Making them also times the reference."""
        if not self._has_all_sets:
            self._has_all_sets = True
            _timed_calls(self._data, self)
        return range(self._data.sets)

    def each_set(self) -> Iterator[int]:
        """As `all_sets`, which it makes only if set 0 does not settle the question."""
        yield 0
        yield from self.all_sets()[1:]

    def __call__(self, sets: Sequence[int], timed: bool = False) -> list[Sample]:
        data, samples = self._data, list[Sample]()
        is_final = [*sets] == data.final_sets
        step = Step(sets, timed=timed, gated=not self.mode, measures_memory=is_final)
        # Set 0 shows which inputs the reference overwrites, so it runs on a copy.
        kept = None if 0 in sets else data.buffers_of(sets)
        buffers = self._new_buffers(len(sets)) if kept is None else kept
        self._caller.copies_inputs_back = kept is None
        execute = functools.partial(self._execute, buffers.data_ptr())
        for outcome in BatchLoop(data, buffers).run([step], execute):
            assert isinstance(outcome.answer, Reply), "the reference's failures are raised"
            batch = sets[len(samples) : len(samples) + len(outcome.buffers)]
            samples += outcome.answer.samples
            data.keep(outcome.buffers, batch, outcome.answer.shapes)
            # What the reference itself overwrites is scratch space: a solution may do either.
            if batch[0] == 0:
                scratch = {span for damage in outcome.damage() for span in damage.changed}
                data.read_only = [span for span in data.read_only if span not in scratch]
        return samples

    def _new_buffers(self, calls: int) -> torch.Tensor:
        buffer = self._caller.buffer
        if self._data.low_memory:
            return buffer[None]
        return buffer.new_empty((max(1, min(calls, self._slots)), len(buffer)))

    def _execute(self, address: int, runs: list[Run]) -> list[Reply]:
        (run,), function = runs, self._within_mode if self.mode else self._data.source.function
        slots = self._caller.slots(address, run)
        manner = run.timed, run.gated, run.seeds, run.measures_memory
        samples = self._caller.run(function, False, slots, *manner)
        self._data.peak_bytes = self._caller.peak_bytes
        return [Reply(samples=samples, shapes=self._caller.take_shapes())]

    def _within_mode(self, *values: Any) -> Any:
        assert self.mode is not None, "other calls go straight to the function"
        arguments = dict(zip(self._data.definition.inputs, values, strict=True))
        return self.mode().run(self._data.source.function, arguments)


def _first_calls(data: ReferenceData, run: _Runs) -> int:
    """Two calls on set 0, which must agree. Returns what the quicker one cost."""
    data.fill([0])
    samples = run([0])
    first = {name: tensor.to(data.device, copy=True) for name, tensor in data.outputs(0).items()}
    samples += _observe(data, run)
    if data.check and (fault := objection(data, data.call(0), first)):
        raise InputError(f"reference: fails its own check ({fault}); fix one of them")
    if not (data.check or data.is_sampler) and _first_difference(data, first):
        del first
        _explain_difference(data, run)
    return min(sample.finished_ns - sample.called_ns for sample in samples)


def _observe(data: ReferenceData, run: _Runs) -> list[Sample]:
    """One call that finds the reference's traits, where it can run under a mode."""
    observing = Observing()
    run.mode = lambda: observing
    try:
        samples, data.traits = run([0]), observing.traits
    except Exception:
        if data.backend.is_broken():
            raise
        run.mode = None
        samples, data.traits = run([0]), Traits(selects=True, range_bound={*data.definition.inputs})
    run.mode = None
    if data.traits.may_use_tf32:
        data.roundoff = max(data.roundoff, roundoff_of([], "tf32"))
        data.rules = {
            s: rule_for(data.definition, data.settings, s.dtype, True) for s in data.rules
        }
    return samples


def _first_difference(data: ReferenceData, outputs: Outputs) -> Span | None:
    """Of those that would be rejected in the place of set 0's."""
    call = data.call(0)

    def first_against(expected: Outputs) -> Span | None:
        for span, rule in data.rules.items():
            first, second = outputs[span.name], expected[span.name].to(data.device)
            if first.shape != second.shape or not (
                _same_bits(first, second)
                or errors_of(first[None], second[None], rule)[0].within(rule)
            ):
                return span
        return None

    span = first_against(call.expected)
    tied = span and with_ties_as_found(data, call, outputs)
    return None if tied and not first_against(tied) else span


def _explain_difference(data: ReferenceData, run: _Runs) -> None:
    """Unwritten memory, torch's random stream and the order of atomics all leave a verdict."""
    call, generators = data.call(0), data.backend.generators()
    seeded = [torch.Generator(g.device).manual_seed(call.seed).get_state() for g in generators]
    mode = Dataflow if data.traits.allocates_unfilled else None
    first = call.run(mode() if mode else None)
    data.is_random = not all(map(torch.equal, seeded, (g.get_state() for g in generators)))
    run.mode = mode
    run([0])
    run.mode = None
    if (span := _first_difference(data, first)) is None:
        return
    rule, (exact, again) = data.rules[span], (call.in_float64() or {} for _ in range(2))
    found, truth = first[span.name], exact.get(span.name)
    if isinstance(rule, Scaled) and found.is_floating_point() and truth is not None:
        both = [found, again.get(span.name, found)]
        if all(tensor.shape == truth.shape for tensor in both):
            usual, wide = (errors_of(tensor[None], truth[None], rule)[0] for tensor in both)
            data.uses_atomics = usual.l2 <= MOST_ERROR_OF_ATOMICS and wide.l2 < 1e-3 * rule.l2
    if not data.uses_atomics:
        raise InputError(
            f'reference: gives two different "{span.name}" for the same inputs, so no '
            "comparison can judge a solution; make it deterministic, or give the "
            "definition a custom_check_entrypoint"
        )


def _judge_by_change(data: ReferenceData, run: _Runs, span: Span) -> None:
    """Tighten the limits of an output that is an input plus a small change, as after an optimiser's
    step. Otherwise a kernel that leaves the change out may be within them.
    """
    rule, roundoff = data.rules[span], roundoff_of([span.dtype], data.settings.precision)
    alike = [s.name for s in data.layout.inputs if (s.shape, s.dtype) == (span.shape, span.dtype)]
    if (
        not (isinstance(rule, Scaled) and 0 < 8 * roundoff < rule.l2 and span.size)
        or span.variable_size
    ):
        return
    for name in alike if is_wide_float(data.expected(span, [0])) else ():
        changes = []
        for index in itertools.islice(run.each_set(), _FEWEST_SETS):
            given, expected = data.arguments(index)[name][None], data.expected(span, [index])
            if data.low_memory:  # fetching all of it from the host takes seconds
                given, expected = (sample_of(t, _SAMPLED)[None] for t in (given, expected))
            changes += errors_of(given, expected, rule, data.least_rms[span])
            if not changes[-1].l2 < _MOST_CHANGE:
                break
        element, l2 = max(c.element for c in changes), max(c.l2 for c in changes)
        if 0 < l2 < _MOST_CHANGE and _follows(data, span, name):
            data.bases[span] = name  # on hard inputs the change may be a small one
            if l2 < SMALL_CHANGE:
                data.rules[span] = rule.for_change(name, element, l2, roundoff)
            return


def _follows(data: ReferenceData, span: Span, name: str) -> bool:
    """A norm's output is near its input by chance. It does not double when that does."""
    call = data.call(0)
    arguments = call.arguments()
    arguments[name] = 2 * arguments[name]
    doubled = arguments[name].clone()
    outputs = call.attempt(None, arguments)
    near = Scaled(math.inf, _MOST_CHANGE / 2)
    return bool(
        outputs and errors_of(outputs[span.name][None], doubled[None], near)[0].within(near)
    )


def _affordable_calls(data: ReferenceData) -> int:
    budget_s = min(_BUDGET_S, data.settings.timeout_seconds / 4)
    return int(budget_s * 1e9 / max(1, data.call_ns))


def _timed_calls(data: ReferenceData, run: _Runs) -> None:
    data.fill(range(1, data.sets))
    count, timed, affordable = data.sets - 1, 0, _affordable_calls(data)
    if data.settings.profile_baseline:
        timed = max(_TIMED_CALLS, schedule.requested_calls(data.settings))
        timed = max(_FEWEST_SAMPLES, min(timed, affordable))
        count = max(count, timed, min(timed + UNTRACED_CALLS, affordable))
    # Both are consecutive where there are enough sets, so they run without copies: `buffers_of`.
    timed_sets = [(1 + call) % data.sets for call in range(timed)]
    untraced_sets = [index % data.sets for index in range(data.sets - (count - timed), data.sets)]
    samples = run(timed_sets, timed=True)
    if not usable(samples):  # the clock lost its records and has fallen back
        samples = run(timed_sets, timed=True)
    untraced = past_cold_start(run(untraced_sets))
    if samples:
        sampler = run.sampler
        whole = summarise(samples, sampler.cache, sampler.warnings, untraced)
        passes = summarise_parts(samples, sampler.cache, untraced)
        data.reference, *data.reference_passes = map(without_details, [whole, *passes])


def _least_rms(data: ReferenceData, run: _Runs, span: Span) -> float:
    least = 1.0 if span.dtype is DType.FLOAT4_E2M1 else 0.0  # its steps stop shrinking there
    shape = torch.Size(span.shape)
    if span.variable_size:
        outputs = [data.outputs(index)[span.name] for index in run.all_sets()]
        is_few = min(tensor.numel() for tensor in outputs) <= _FEW_ELEMENTS
        return typical_rms(torch.cat([t.flatten() for t in outputs])[None]) if is_few else least
    if shape.numel() <= _FEW_ELEMENTS:
        return max(least, typical_rms(data.expected(span, run.all_sets())))
    if len(pieces_of(shape)) > 1:
        return max(least, rms_in_pieces(data.expected(span, [0])[0], data.device))
    return least


def _holds(data: ReferenceData, span: Span, sets: Iterable[int], test: _Test) -> bool:
    """Whether any expected value of these sets meets the test."""
    outputs = (data.expected(span, [index])[0] for index in sets)
    parts = (
        piece.of(output, data.device) for output in outputs for piece in pieces_of(output.shape)
    )
    return any(test(part.float()).any() for part in parts)


def _refuse_invalid_inputs(data: ReferenceData, run: _Runs) -> None:
    """Where the inputs are our own choice, any NaN from the reference shows that they are bad."""
    judged = [span for span in data.rules if span.size]
    if judged and not any(_holds(data, s, run.each_set(), lambda v: ~v.isnan()) for s in judged):
        raise InputError(
            "reference: gives nothing but NaN on these inputs, so they test nothing; record valid "
            "ones, or give the definition a custom_inputs_entrypoint"
        )
    if not (data.inputs.tables or data.inputs.is_stretched):
        return
    for span in data.rules:
        if _holds(data, span, run.each_set(), lambda values: values.isnan() | values.isposinf()):
            cause = "this scale and offset" if data.inputs.is_stretched else "these axes"
            raise InputError(
                f'reference: gives NaN or infinity in "{span.name}" on the inputs generated for '
                f"{cause}, so they are not valid; change {cause}, or record the inputs"
            )


def _learn_conventions(data: ReferenceData, run: _Runs) -> None:
    (span,), sets = data.layout.outputs, run.all_sets()
    draws, per_round = Draws(data), data.sets * math.prod(span.shape)
    affordable = int(_DRAWING_S * 1e9 / max(1, data.call_ns * data.sets))
    draws.add(sets, data.expected(span, sets))
    for _ in range(max(1, min(_REFERENCE_DRAWS // per_round, affordable))):
        run(sets)
        draws.add(sets, data.expected(span, sets))
    data.conventions = likely_conventions(draws.batches(), data.generator)
    is_repeatable = all((drawn == drawn[0]).all() for _, drawn in draws.batches())
    if not data.conventions and is_repeatable:  # such as a greedy choice
        data.is_sampler = False
    elif not data.conventions:
        raise InputError(
            "reference: its draws do not follow probs under top-k and top-p; "
            "fix it, or give the definition a custom_check_entrypoint"
        )


def _final_calls(data: ReferenceData, run: _Runs) -> None:
    """Vary the recorded inputs as little as changes the answer, and only in ways that work."""
    for boldly in (False, True) if data.inputs.recorded or data.inputs.tables else ():
        data.fill(data.final_sets, boldly)
        try:
            run(data.final_sets)
        except Exception as error:
            if data.backend.is_broken() or is_out_of_memory(error):
                raise
            break
        if _turned_non_finite(data):
            break
        if data.inputs.change or data.is_sampler or _answer_changed(data, data.final_sets):
            data.variation = boldly
            return
    data.fill(data.final_sets)
    run(data.final_sets)
    data.has_one_answer = not (data.inputs.change or data.is_sampler)


def _turned_non_finite(data: ReferenceData) -> bool:
    def finite(span: Span, sets: Sequence[int]) -> bool:
        return not _holds(data, span, sets, lambda values: ~values.isfinite())

    return any(finite(span, [0]) and not finite(span, data.final_sets) for span in data.rules)


def _answer_changed(data: ReferenceData, sets: Sequence[int]) -> bool:
    """Whether set 0's outputs would be rejected for one of these sets."""
    for span, rule in data.rules.items():
        for index in sets:
            both = [data.expected(span, [at]) for at in (0, index)]
            samples = [[sample_of(t, _SAMPLED)[None] for t in both]] if data.low_memory else []
            for stale, fresh in [*samples, both]:
                if not errors_of(stale.to(data.device), fresh, rule)[0].within(rule):
                    return True
    return False


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    both = bytes_of(first), bytes_of(second)
    return all(torch.equal(*map(piece.of, both)) for piece in pieces_of(both[0].shape))

"""Runs a case's reference, in the judge: the calls that give the expected outputs are timed."""

import math
from collections.abc import Callable, Sequence

import torch

from kernelgauge.building.builder import build_reference
from kernelgauge.building.returns import returned_values
from kernelgauge.checking.comparison import errors_of
from kernelgauge.checking.default_rule import rms_in_pieces, typical_rms
from kernelgauge.checking.float64 import run_in_float64
from kernelgauge.checking.layout import Span, bytes_of
from kernelgauge.checking.pieces import pieces_of
from kernelgauge.checking.sampling import likely_conventions
from kernelgauge.errors import InputError
from kernelgauge.evaluating.calling import Caller
from kernelgauge.evaluating.devices import is_broken
from kernelgauge.evaluating.judging import schedule
from kernelgauge.evaluating.judging.case import Case
from kernelgauge.evaluating.judging.operators import Draws, differs_by_ties, objection
from kernelgauge.formats import DType, Measurement
from kernelgauge.timing.measuring import sampler_for
from kernelgauge.timing.sampling import Sample
from kernelgauge.timing.series import UNTRACED_CALLS, past_cold_start, summarise, usable

_BUDGET_S = 5.0
_FEWEST_SETS = 5
_FEWEST_SAMPLES = 3
_TIMED_CALLS = 18
_FEW_ELEMENTS = 1024
_REFERENCE_DRAWS, _DRAWING_S = 512, 1.0

_Test = Callable[[torch.Tensor], torch.Tensor]


def complete(case: Case, slots: int) -> None:
    """Fill the case's sets and expected outputs, `slots` calls at a time."""
    run = _Runs(case, min(slots, schedule.TIMED_SETS))
    call_ns = _first_calls(case, run)
    budget_s = min(_BUDGET_S, case.settings.timeout_seconds / 4)
    _timed_calls(case, run, affordable=int(budget_s * 1e9 / max(1, call_ns)))
    case.least_rms = {span: _least_rms(case, span) for span in case.rules}
    _refuse_invalid_inputs(case)
    if case.is_sampler:
        _learn_conventions(case, run, call_ns)
    _final_calls(case, run)


def exact_output(case: Case, span: Span, index: int) -> torch.Tensor | None:
    """One output for one set, computed in float64; None if the reference can't run that way."""
    definition = case.definition
    try:
        arguments, result = run_in_float64(
            build_reference(definition), [*case.arguments(index).values()]
        )
        results = [*arguments, *returned_values(result, [*definition.outputs])]
        exact = results[[*definition.inputs, *definition.outputs].index(span.name)]
        exact = torch.as_tensor(exact, device=case.device, dtype=torch.float64)
    except Exception:
        if is_broken(case.device):
            raise
        return None
    return exact if exact.shape == span.shape and span.dtype is not DType.FLOAT4_E2M1 else None


class _Runs:
    def __init__(self, case: Case, slots: int) -> None:
        self._case, self._function = case, build_reference(case.definition)
        self.sampler = sampler_for(case.device.index, case.settings.clock, case.settings.cache)
        self._caller = Caller(
            case.definition, case.layout, case.inputs.scalars, case.device, self.sampler, True
        )
        shape = (slots, case.layout.size)
        self._frames = self._caller.frame[None] if case.is_lean else case.heads.new_empty(shape)

    def __call__(self, sets: Sequence[int], timed: bool = False) -> list[Sample]:
        samples = []
        slots, size = self._frames.shape
        for start in range(0, len(sets), slots):
            batch = sets[start : start + slots]
            frames = self._frames[: len(batch)]
            sent = self._case.stock(frames, batch, start)
            addresses = [frames.data_ptr() + slot * size for slot in range(len(batch))]
            samples += self._caller.run(self._function, False, addresses, timed)
            self._case.keep(frames, sent, batch)
        return samples


def _first_calls(case: Case, run: _Runs) -> int:
    """Two calls on set 0, which must agree. Returns what the second one cost."""
    case.fill([0])
    run([0])
    first = case.outputs(0)
    (again,) = run([0])
    if case.check and (fault := objection(case, 0, first)):
        raise InputError(f"reference: fails its own check ({fault}); fix one of them")
    for span, rule in {} if case.check or case.is_sampler else case.rules.items():
        second = case.expected(span, [0]).to(case.device)
        if not _same_bits(first[span.name], second[0]):
            (errors,) = errors_of(first[span.name][None], second, rule)
            if not (errors.within(rule) or differs_by_ties(case, 0, first)):
                raise InputError(
                    f'reference: gives two different "{span.name}" for the same inputs, so no '
                    "comparison can judge a solution; make it deterministic, or give the "
                    "definition a custom_check_entrypoint"
                )
    return again.finished_ns - again.called_ns


def _timed_calls(case: Case, run: _Runs, affordable: int) -> None:
    case.sets = min(case.sets, max(_FEWEST_SETS, affordable))
    case.fill(range(1, case.sets))
    count, timed = case.sets - 1, 0
    if case.settings.profile_baseline:
        timed = max(_TIMED_CALLS, schedule.requested_calls(case.settings))
        timed = max(_FEWEST_SAMPLES, min(timed, affordable))
        count = max(count, timed, min(timed + UNTRACED_CALLS, affordable))
    sets = [(call + 1) % case.sets for call in range(count)]
    samples = run(sets[:timed], timed=True)
    if not usable(samples):  # the clock lost its records and has fallen back
        samples = run(sets[:timed], timed=True)
    untraced = past_cold_start(run(sets[timed:]))
    if samples:
        sampler = run.sampler
        case.reference = _in_short(summarise(samples, sampler.cache, sampler.warnings, untraced))


def _least_rms(case: Case, span: Span) -> float:
    least = 1.0 if span.dtype is DType.FLOAT4_E2M1 else 0.0  # its steps stop shrinking there
    shape = torch.Size(span.shape)
    if shape.numel() <= _FEW_ELEMENTS:
        return max(least, typical_rms(case.expected(span, range(case.sets))))
    if len(pieces_of(shape)) > 1:
        return max(least, rms_in_pieces(case.expected(span, [0])[0], case.device))
    return least


def _holds(case: Case, span: Span, sets: Sequence[int], test: _Test) -> bool:
    """Whether any expected value of these sets meets the test."""
    outputs = (case.expected(span, [index])[0] for index in sets)
    parts = (piece.of(own, case.device) for own in outputs for piece in pieces_of(own.shape))
    return any(test(part.float()).any() for part in parts)


def _refuse_invalid_inputs(case: Case) -> None:
    """Where the inputs are our own choice, any NaN from the reference shows that they are bad."""
    judged = [span for span in case.rules if span.size]
    sets = range(case.sets)
    if judged and not any(_holds(case, s, sets, lambda values: ~values.isnan()) for s in judged):
        raise InputError(
            "reference: gives nothing but NaN on these inputs, so they test nothing; record valid "
            "ones, or give the definition a custom_inputs_entrypoint"
        )
    if not (case.inputs.tables or case.inputs.is_stretched):
        return
    for span in case.rules:
        if _holds(case, span, range(case.sets), lambda values: values.isnan() | values.isposinf()):
            cause = "this scale and offset" if case.inputs.is_stretched else "these axes"
            raise InputError(
                f'reference: gives NaN or infinity in "{span.name}" on the inputs generated for '
                f"{cause}, so they are not valid; change {cause}, or record the inputs"
            )


def _learn_conventions(case: Case, run: _Runs, call_ns: int) -> None:
    (span,), sets = case.layout.outputs, range(case.sets)
    draws, per_round = Draws(case), case.sets * math.prod(span.shape)
    affordable = int(_DRAWING_S * 1e9 / max(1, call_ns * case.sets))
    draws.add(sets, case.expected(span, sets))
    for _ in range(max(1, min(_REFERENCE_DRAWS // per_round, affordable))):
        run(sets)
        draws.add(sets, case.expected(span, sets))
    case.conventions = likely_conventions(draws.batches(), case.generator)
    is_repeatable = all((drawn == drawn[0]).all() for _, drawn in draws.batches())
    if not case.conventions and is_repeatable:  # such as a greedy choice
        case.is_sampler = False
    elif not case.conventions:
        raise InputError(
            "reference: its draws do not follow probs under top-k and top-p; "
            "fix it, or give the definition a custom_check_entrypoint"
        )


def _final_calls(case: Case, run: _Runs) -> None:
    """Vary the recorded inputs as little as changes the answer, and only in ways that work."""
    for boldly in (False, True) if case.inputs.recorded or case.inputs.tables else ():
        case.fill(case.final_sets, boldly)
        try:
            run(case.final_sets)
        except Exception:
            if is_broken(case.device):
                raise
            break
        if _turned_non_finite(case):
            break
        if case.inputs.change or case.is_sampler or _answer_changed(case):
            return
    case.fill(case.final_sets)
    run(case.final_sets)
    case.has_one_answer = not (case.inputs.change or case.is_sampler)


def _turned_non_finite(case: Case) -> bool:
    def finite(span: Span, sets: Sequence[int]) -> bool:
        return not _holds(case, span, sets, lambda values: ~values.isfinite())

    return any(finite(span, [0]) and not finite(span, case.final_sets) for span in case.rules)


def _answer_changed(case: Case) -> bool:
    """Whether set 0's outputs would be rejected for a final set."""
    for span, rule in case.rules.items():
        stale = case.expected(span, [0]).to(case.device)
        for index in case.final_sets:
            if not errors_of(stale, case.expected(span, [index]), rule)[0].within(rule):
                return True
    return False


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    both = bytes_of(first), bytes_of(second)
    return all(torch.equal(*map(piece.of, both)) for piece in pieces_of(both[0].shape))


def _in_short(measurement: Measurement) -> Measurement:
    """Every result repeats it, and an eager reference's kernels would be half of the line."""
    sides = {"device": measurement.device, "host": measurement.host}
    bare = {side: own and own.model_copy(update={"samples_ms": ()}) for side, own in sides.items()}
    return measurement.model_copy(update=bare | {"kernels": ()})

"""An output outside the limits may yet be right: the reference's answer is only one of those that
rounding allows. These rechecks run the reference again, and so only after a comparison has failed.
"""

import functools
import math
from dataclasses import dataclass, field, replace

import torch

from kernelgauge.checking.comparison import errors_of, lies_between
from kernelgauge.checking.dataflow import Dataflow
from kernelgauge.checking.default_rule import Scaled, integers, is_tail_of_noise, typical_rms
from kernelgauge.checking.explaining import explain
from kernelgauge.checking.layout import Span
from kernelgauge.checking.perturbing import AddingNoise, Nudging, NudgingCasts, TakingRunnersUp
from kernelgauge.checking.pieces import Piece, pieces_of, row_width
from kernelgauge.checking.rules import LEAST_STEP, Errors, Rule
from kernelgauge.evaluating.judging.operators import with_ties_as_found
from kernelgauge.evaluating.judging.reference_call import Outputs, ReferenceCall
from kernelgauge.evaluating.judging.reference_data import Limits, ReferenceData
from kernelgauge.formats import Cause

_UNRELATED = 0.9  # the L2 error of zeros is 1
# A float64 run this far from the usual one widens nothing: it may compute something else, as
# when the reference reinterprets bits. Only an output that matches it gains from it.
_MOST_OWN_ERROR = 0.05
MOST_ERROR_OF_ATOMICS = 0.2
_OTHER_FILL = 77
_ZERO_SHARE, _ZERO_ROOM, _FEW = 1 / 16, 8, 32
# Right kernels tip this share, at most, of the roundings that two units of roundoff could tip.
_TIPPED_SHARE, _LUCK = 1 / 8, 3
# On hard inputs the reference's own error is that of runs with this much noise, or its roundoff.
_LEAST_NOISE, _NOISY_RUNS, _NOISE_ROOM = 2.0**-11, 3, 4
_WRONG_INTEGERS = 0.05
_FLOAT16_ROOM = 65504 / 4
# A gradient jumps if noise moves an element by twice its limit. In L2 it may move by 30% at most.
_LEAST_TIPPING_NOISE, _LEAST_JUMP, _MOST_JUMPS, _JUMP_ROOM = 2.0**-16, 2, 0.3, 3

_TRUE_ZERO = 'the true "{}" is zero, so only the size of its rounding errors was checked'
_JUMPS = '"{}" jumps at near ties, so it was only held to what rounding errors do to the reference'


@dataclass
class Finding:
    """What one call's outputs are."""

    fault: str | None = None
    cause: Cause = "wrong_values"
    errors: list[Errors] = field(default_factory=list)
    is_undecided: bool = False
    """The reference is too unsteady on these hard inputs for any verdict."""
    untested: list[str] = field(default_factory=list)


def is_within(call: ReferenceCall, found: Outputs, limits: Limits) -> bool:
    """Whether no recheck is needed."""
    rules = [(span, rule) for span, rule in limits.rules.items() if span.name in found]
    return all(_errors(call, span, found, limits).within(rule) for span, rule in rules)


def compare(data: ReferenceData, call: ReferenceCall, found: Outputs, limits: Limits) -> Finding:
    finding, recheck = Finding(), _Recheck(data, call, limits)

    @functools.cache
    def with_ties() -> ReferenceCall | None:
        chosen = with_ties_as_found(data, call, found)
        return None if chosen is None else replace(call, expected=chosen)

    for span, rule in limits.rules.items():
        if (got := found.get(span.name)) is None:
            continue
        errors, shape = _errors(call, span, found, limits), call.expected[span.name].shape
        if errors.within(rule):
            finding.errors.append(errors)
        elif span.variable_size and recheck.selects_near_ties(span, got):
            continue
        elif got.shape != shape:
            finding.is_undecided = limits.is_hard and recheck.has_unsteady_shape(span)
            if not finding.is_undecided:
                both = f"expected shape {list(shape)}, found {list(got.shape)}"
                finding.fault, finding.cause = f'output "{span.name}": {both}', "wrong_shape"
            break
        elif (tied := with_ties()) and is_within(tied, found, limits):
            break
        elif words := recheck.fault_in(span, got, errors, finding):
            if tied and _errors(tied, span, found, limits).within(rule):
                # This output differs only by a valid choice among ties, so name the wrong one.
                span, words = _first_fault(tied, found, limits)
            what = "output" if span in data.layout.outputs else "in-place input"
            finding.fault = f'{what} "{span.name}"{words}'
            break
    return finding


def _first_fault(call: ReferenceCall, found: Outputs, limits: Limits) -> tuple[Span, str]:
    errors = {
        span: _errors(call, span, found, limits) for span in limits.rules if span.name in found
    }
    span = next(span for span in errors if not errors[span].within(limits.rules[span]))
    got, wanted = found[span.name], call.expected[span.name]
    if got.shape != wanted.shape:
        return span, f": expected shape {list(wanted.shape)}, found {list(got.shape)}"
    return span, explain(got, wanted, limits.rules[span], errors[span], limits.least_rms[span])


def _errors(call: ReferenceCall, span: Span, found: Outputs, limits: Limits) -> Errors:
    got, wanted = found[span.name][None], call.expected[span.name][None]
    if got.shape != wanted.shape:
        return Errors(element=math.inf, unmatched=1)
    return errors_of(got, wanted, limits.rules[span], limits.least_rms[span])[0]


def unwritten_places(data: ReferenceData, call: ReferenceCall) -> Outputs:
    """For each output, the elements that show what memory from `torch.empty` held."""
    runs = [call.attempt(Dataflow(fill)) for fill in (0, _OTHER_FILL)]
    places = {}
    for span, rule in data.rules.items() if all(runs) else ():
        zeroed, other = (run[span.name] for run in runs if run)
        if zeroed.shape == other.shape and zeroed.numel():
            is_moved = rule.excess(other[None], zeroed[None])[0] > 1
            places[span.name] = is_moved | (other.float() - zeroed.float() == _OTHER_FILL)
    return {name: mask for name, mask in places.items() if mask.any()}


@dataclass(frozen=True)
class _Part:
    """A piece of one output, as it was found and as it is wanted."""

    span: Span
    piece: Piece
    got: torch.Tensor
    wanted: torch.Tensor
    least_rms: float

    def of(self, outputs: Outputs | None) -> torch.Tensor | None:
        """The same piece of another run's outputs."""
        whole = (outputs or {}).get(self.span.name)
        return None if whole is None or whole.shape != self.piece.shape else self.piece.of(whole)

    def errors(self, rule: Rule, found: torch.Tensor | None = None) -> Errors:
        got = self.got if found is None else found
        return errors_of(got[None], self.wanted[None], rule, self.least_rms)[0]

    def is_within(self, rule: Scaled) -> bool:
        errors = self.errors(rule)
        return errors.within(rule) or is_tail_of_noise(
            self.got, self.wanted, rule, errors, self.least_rms
        )

    def nearest_among(self, others: list[torch.Tensor]) -> "_Part":
        """Wants whichever value between these answers is nearest to the one found."""
        if not others:
            return self
        got, answers = (
            _comparable(self.got),
            torch.stack([*map(_comparable, [self.wanted, *others])]),
        )
        nearest = got.clamp(answers.amin(0), answers.amax(0))
        nearest = nearest.where(nearest == nearest, answers[0])  # a NaN is nearest to nothing
        return replace(self, wanted=nearest.to(self.wanted.dtype))


_Failure = tuple[_Part, Scaled] | None


class _Recheck:
    def __init__(self, data: ReferenceData, call: ReferenceCall, limits: Limits) -> None:
        self._data, self._call, self._limits = data, call, limits
        self._step, self._noise = data.step, max(_LEAST_NOISE, data.roundoff)
        self._nudged: dict[float, list[Outputs | None]] = {}

    def fault_in(
        self, span: Span, got: torch.Tensor, errors: Errors, finding: Finding
    ) -> str | None:
        """Why an output is wrong, in the words that follow its name; None if it is not."""
        rule, least_rms = self._limits.rules[span], self._limits.least_rms[span]
        expected, pieces = self._call.expected[span.name], pieces_of(got.shape)
        if (unwritten := self._unwritten.get(span.name)) is not None:
            got, expected = (
                _zeroed(tensor.to(got.device), unwritten) for tensor in (got, expected)
            )
            (errors,) = errors_of(got[None], expected[None], rule, least_rms)
        for piece in () if errors.within(rule) else pieces:
            part = _Part(span, piece, piece.of(got), piece.of(expected, got.device), least_rms)
            if not isinstance(rule, Scaled):  # the verdict stands; only a place to show is wanted
                if piece is pieces[-1] or rule.excess(part.got[None], part.wanted[None]).any():
                    finding.errors.append(errors)
                    return explain(part.got, part.wanted, rule, errors, least_rms, piece)
            elif failure := self._failure(part, rule, finding):
                finding.errors.append(errors)
                part, wider = failure
                return explain(part.got, part.wanted, wider, part.errors(wider), least_rms, piece)
        if math.isfinite(errors.element):
            finding.errors.append(errors)
        return None

    def selects_near_ties(self, span: Span, got: torch.Tensor) -> bool:
        """Whether an output of variable size differs only by values that are near a threshold."""
        runs = self._nudged_by(self._step) if self._data.traits.rounds else []
        ends = [run[span.name] for run in runs if run]
        limits = self._limits.rules[span], self._limits.least_rms[span]
        return len(ends) == 2 and lies_between(got, ends, *limits)

    def has_unsteady_shape(self, span: Span) -> bool:
        shape = self._call.expected[span.name].shape
        return any(not run or run[span.name].shape != shape for run in self._noisy[0])

    def _failure(self, part: _Part, rule: Scaled, finding: Finding) -> _Failure:
        """The nearest right answer and the widest rule, if the part fails even against those."""
        if part.is_within(rule):
            return None
        excuse = self._for_floats if part.got.is_floating_point() else self._for_integers
        failure = excuse(part, rule, finding)
        if failure and self._limits.is_hard:
            return self._against_noise(part, *failure, finding)
        return failure

    def _for_integers(self, as_given: _Part, rule: Scaled, finding: Finding) -> _Failure:
        part = as_given
        # Where a scale is rounded too, a rare value is further off than one step.
        for step in (LEAST_STEP, 2 * self._step) if self._data.traits.rounds else ():
            others = _pieces(part, self._nudged_by(step))
            if len(others) == 2 and (step == LEAST_STEP or _tips_few_integers(as_given, *others)):
                part = part.nearest_among(others)
            if part.is_within(rule):
                return None
        if self._data.traits.rounds or self._data.traits.selects:
            for truth in _pieces(part, [self._exact]):  # a kernel may be more exact
                part = replace(
                    part, wanted=part.got.where(_comparable(part.got) == truth, part.wanted)
                )
        return None if part.is_within(rule) else (part, rule)

    def _for_floats(self, as_given: _Part, rule: Scaled, finding: Finding) -> _Failure:
        part, wider = as_given.nearest_among(_pieces(as_given, self._runners_up)), rule
        for step in sorted({LEAST_STEP, self._step}) if self._data.traits.rounds else ():
            others = _pieces(part, self._nudged_by(step))
            if len(others) == 2 and (step == LEAST_STEP or _tips_few_floats(as_given, *others)):
                # What follows a rounding, such as a product, mixes its errors in both directions.
                share = 1 if step == LEAST_STEP else 1 / 4
                moved = _largest([as_given.errors(rule, other) for other in others])
                wider = _widened(rule, share * moved[0], share * moved[1], _MOST_OWN_ERROR)
                part = part.nearest_among(others)
        if part is not as_given and part.is_within(wider):
            return None
        errors = part.errors(rule)
        if math.isfinite(errors.element) and errors.l2 < _UNRELATED:
            if (reference_errors := self._against_float64(as_given, rule)) is None:
                return None
            most = MOST_ERROR_OF_ATOMICS if self._data.uses_atomics else _MOST_OWN_ERROR
            wider = _widened(wider, *reference_errors, most)
            if part.errors(wider).within(wider):
                return None
        if _MOST_OWN_ERROR < errors.l2 < math.inf and self._is_true_zero(as_given):
            finding.untested.append(_TRUE_ZERO.format(part.span.name))
            return None
        if self._data.gradients and self._differs_by_jumps(as_given, rule, finding):
            return None
        # A rounding's residue, as in a compensated sum, changes its sign at a near tie.
        if (others := _pieces(part, self._recast)) and part.nearest_among(others).is_within(rule):
            return None
        return part, wider

    def _differs_by_jumps(self, part: _Part, rule: Scaled, finding: Finding) -> bool:
        """At a near tie in a maximum or a clamp, a rounding error sends a whole gradient elsewhere.

        So a gradient may be as far off as rounding errors make the reference's own jump.
        """
        traits = self._data.traits
        is_gradient = part.span.name.endswith(".grad")
        if not (is_gradient and (traits.rounds or traits.selects)) or self._limits.is_hard:
            return False
        if not (others := _pieces(part, self._tipped)):
            return False
        element, l2 = _largest([part.errors(rule, other) for other in others])
        if not (_LEAST_JUMP * rule.element < element < math.inf and l2 < _MOST_JUMPS):
            return False
        wider = replace(rule, element=_JUMP_ROOM * element, l2=rule.l2 + l2)
        if is_within := part.errors(wider).within(wider):
            finding.untested.append(_JUMPS.format(part.span.name))
        return is_within

    def _against_float64(self, part: _Part, rule: Scaled) -> tuple[float, float] | None:
        """The reference's own errors; None for an output that is near the truth."""
        known, key = self._call.float64_errors, (part.span, part.piece)
        if key not in known or known[key][1] > _MOST_OWN_ERROR:
            known[key] = (0.0, 0.0)
            if (truth := part.of(self._exact)) is not None:
                exact = replace(part, wanted=truth)
                known[key] = _largest([exact.errors(rule, part.wanted)])
                if exact.errors(rule).within(rule):
                    return None
        return known[key]

    def _is_true_zero(self, part: _Part) -> bool:
        """Whether the reference gives only rounding errors, and the solution none much larger."""
        size = _rms(part.wanted)
        truth = part.of(self._exact)
        if truth is None or _rms(truth) > _ZERO_SHARE * (size or _rms(part.got)):
            return False
        noise = _ZERO_ROOM * max(size, part.least_rms)
        # An exact zero may be luck, as after a ReLU, or come from overriding the reference's
        # casts, as in `x - x.half().float()`. Only in the first case does a little noise swamp it.
        if not (size and _rms(truth)):
            count = _NOISY_RUNS + _FEW // part.got.numel()
            runs = [self._call.attempt(AddingNoise(self._step, n)) for n in range(count)]
            noise = max(map(_rms, _pieces(part, runs)), default=0.0)
            if size > noise / 4:
                return False
        return _rms(part.got) <= noise

    def _against_noise(
        self, as_given: _Part, part: _Part, rule: Scaled, finding: Finding
    ) -> _Failure:
        """On hard inputs, a kernel may be as far off as rounding errors move the reference."""
        runs, peak = self._noisy
        if rule.change_of:
            runs = [self._with_noisy_change(part.span, rule.change_of, n) for n in range(len(runs))]
        others = _pieces(part, runs)
        overflows = self._data.has_float16 and peak > _FLOAT16_ROOM
        if overflows or len(others) < _NOISY_RUNS:
            finding.is_undecided = True
            return None
        if not part.got.is_floating_point():
            moved_share = max(_wrong_share(other, as_given.wanted) for other in others)
            allowed = _WRONG_INTEGERS + _NOISE_ROOM * moved_share
            return None if _wrong_share(part.got, part.wanted) <= allowed else (part, rule)
        moved = [as_given.errors(rule, other) for other in others]
        if (truth := part.of(self._exact)) is not None and truth.isfinite().all():
            moved.append(replace(part, wanted=truth).errors(rule, as_given.wanted))
        element, l2 = _largest(moved)
        # No rounding error explains a NaN where every run of the reference has a number.
        most = rule.l2 if rule.change_of else _MOST_OWN_ERROR
        if l2 > most and (math.isinf(l2) or math.isfinite(part.errors(rule).element)):
            finding.is_undecided = True
            return None
        wider = replace(
            rule, element=rule.element + _NOISE_ROOM * element, l2=rule.l2 + _NOISE_ROOM * l2
        )
        return None if part.errors(wider).within(wider) else (part, wider)

    def _with_noisy_change(self, span: Span, base: str, seed: int) -> Outputs | None:
        """Noise on the whole output would be larger than its change, so only that gets any."""
        arguments = self._call.arguments()
        given = arguments[base].clone()
        AddingNoise(self._noise, seed).start_from(arguments)
        noise = arguments[base] - given
        outputs = self._call.attempt(None, arguments)
        return outputs and {span.name: outputs[span.name] - noise}

    def _nudged_by(self, step: float) -> list[Outputs | None]:
        if step not in self._nudged:
            self._nudged[step] = [self._call.attempt(Nudging(sign * step)) for sign in (-1, 1)]
        return self._nudged[step]

    @functools.cached_property
    def _unwritten(self) -> Outputs:
        return (
            unwritten_places(self._data, self._call) if self._data.traits.allocates_unfilled else {}
        )

    @functools.cached_property
    def _runners_up(self) -> list[Outputs | None]:
        return (
            [self._call.attempt(TakingRunnersUp(self._step))] if self._data.traits.selects else []
        )

    @functools.cached_property
    def _recast(self) -> list[Outputs | None]:
        steps = (-LEAST_STEP, LEAST_STEP) if self._data.traits.narrows else ()
        return [self._call.attempt(NudgingCasts(step)) for step in steps]

    @functools.cached_property
    def _tipped(self) -> list[Outputs | None]:
        noise = max(_LEAST_TIPPING_NOISE, self._data.roundoff)
        return [self._call.attempt(AddingNoise(noise, seed)) for seed in range(_NOISY_RUNS)]

    @functools.cached_property
    def _exact(self) -> Outputs | None:
        # On a GPU the same seed gives other random numbers in another type.
        return None if self._data.is_random else self._call.in_float64()

    @functools.cached_property
    def _noisy(self) -> tuple[list[Outputs | None], float]:
        modes = [AddingNoise(self._noise, seed) for seed in range(_NOISY_RUNS)]
        return [self._call.attempt(mode) for mode in modes], max(mode.peak for mode in modes)


def _pieces(part: _Part, runs: list[Outputs | None]) -> list[torch.Tensor]:
    return [piece for piece in map(part.of, runs) if piece is not None]


def _tips_few_integers(part: _Part, low: torch.Tensor, high: torch.Tensor) -> bool:
    """Rounding errors tip few of the values that they could. A wrong scale or mode tips many."""
    room, used = _gaps(high, low), _gaps(part.got, part.wanted)
    return bool(used.sum() <= _TIPPED_SHARE / 2 * room.sum() + _LUCK * room.max())


def _tips_few_floats(part: _Part, low: torch.Tensor, high: torch.Tensor) -> bool:
    """By squares and by rows, since one tipped value may move a whole row of a product."""
    room, used = _gaps(high, low).square(), _gaps(part.got, part.wanted).square()
    rows = room.reshape(-1, row_width(room.shape)).sum(1)
    return bool(used.sum() <= _TIPPED_SHARE * rows.sum() + _LUCK * rows.max())


def _gaps(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (_comparable(first).double() - _comparable(second)).nan_to_num_(0, 0, 0).abs_()


def _widened(rule: Scaled, element: float, l2: float, most: float) -> Scaled:
    return rule.widened(element, l2) if l2 <= most and math.isfinite(element) else rule


def _largest(errors: list[Errors]) -> tuple[float, float]:
    return max(e.element for e in errors), max(e.l2 for e in errors)


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else integers(tensor)
    )


def _zeroed(tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return _comparable(tensor).masked_fill(places, 0).to(tensor.dtype)


def _wrong_share(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return int((integers(found) != integers(wanted)).sum()) / wanted.numel()


def _rms(tensor: torch.Tensor) -> float:
    return typical_rms(tensor[None])

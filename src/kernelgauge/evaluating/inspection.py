"""The judge's checks on a batch of calls: the frames that came back, and the samples."""

import math
from collections.abc import Sequence

import torch

from kernelgauge.checking.comparison import Errors, errors_of, is_tail_of_noise
from kernelgauge.checking.explaining import explain, first_change
from kernelgauge.checking.guards import differs, holds_poison
from kernelgauge.checking.layout import Span
from kernelgauge.checking.rules import Scaled, Tolerance
from kernelgauge.checking.sampling import fault_in
from kernelgauge.evaluating import reference
from kernelgauge.evaluating.case import Case
from kernelgauge.evaluating.operators import Draws, differs_by_ties, objection
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats import Correctness
from kernelgauge.timing.sampling import Sample

_CLOCK_SLACK_NS = 100_000
_UNRELATED = 0.9  # the L2 error of zeros is 1
# A float64 run this far from the usual one widens nothing: it may compute something else, as
# when the reference reinterprets bits. Only an output that matches it gains from it.
_MOST_OWN_ERROR = 0.05


class Inspector:
    """Raises a Rejection at the first fault, and keeps the largest errors seen until then."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._errors: list[Errors] = [Errors()]
        self.calls = 0
        self.omitted: set[str] = set()
        """The optional outputs that the first call left unwritten."""
        self.draws = Draws(case)

    def correctness(self) -> Correctness:
        def largest(field: str) -> float:
            values = [getattr(errors, field) for errors in self._errors]
            return math.nan if any(map(math.isnan, values)) else float(max(values))

        extra = {"max_scaled_error": largest("element"), "max_l2_error": largest("l2")}
        if any(isinstance(rule, Tolerance) for rule in self._case.rules.values()):
            extra = {"matched_ratio": 1 - largest("unmatched")}
        elif any(getattr(rule, "usual", None) for rule in self._case.rules.values()):
            extra["matched_ratio"] = 1 - largest("unmatched")
        if self._case.check or self._case.is_sampler:
            extra = {"draws": self.draws.count} if self._case.is_sampler else {}
        return Correctness(
            max_absolute_error=largest("absolute"),
            max_relative_error=largest("relative"),
            extra={key: value for key, value in extra.items() if math.isfinite(value)},
        )

    def inspect(self, frames: torch.Tensor, sent: torch.Tensor, sets: Sequence[int]) -> None:
        first_call, self.calls = self.calls + 1, self.calls + len(sets)
        self._check_memory(frames, sent, first_call)
        case = self._case
        found = {span: span.numbers(span.bytes_in(frames)) for span in case.rules}
        if first_call == 1:
            optional = [span for span in case.layout.outputs if span.name in case.optional]
            self.omitted = {s.name for s in optional if holds_poison(s.bytes_in(frames[0]))}
            if len(self.omitted) == len(case.rules):  # something must be left to judge
                self.omitted = set()
        found = {span: tensor for span, tensor in found.items() if span.name not in self.omitted}
        if case.is_sampler:
            self.draws.add(sets, found[case.layout.outputs[0]])
        elif case.check:
            for row, index in enumerate(sets):
                if fault := objection(case, index, _of_call(found, row)):
                    raise Rejection("wrong_values", fault + _which(first_call + row))
        else:
            self._compare(found, sets, first_call)

    def test_draws(self) -> None:
        case = self._case
        if fault := fault_in(self.draws.batches(), case.conventions, case.generator):
            raise Rejection("wrong_values", f'output "{case.layout.outputs[0].name}"{fault}')

    def _compare(
        self, found: dict[Span, torch.Tensor], sets: Sequence[int], first_call: int
    ) -> None:
        case, tied = self._case, set[int]()
        for span, got in found.items():
            rule, expected = case.rules[span], case.expected(span, sets)
            for row, errors in enumerate(errors_of(got, expected, rule, case.least_rms[span])):
                is_right = errors.within(rule)
                if row in tied or (
                    not is_right and differs_by_ties(case, sets[row], _of_call(found, row))
                ):
                    tied.add(row)
                    continue
                self._errors.append(errors)
                if not is_right:
                    self._appeal(span, sets[row], got[row], expected[row], first_call + row)

    def _check_memory(self, frames: torch.Tensor, sent: torch.Tensor, first_call: int) -> None:
        guards, read_only = self._case.guards, self._case.read_only
        flags = [guards.broken(frames), *(differs(span, sent, frames) for span in read_only)]
        for row, (broken, *changed) in enumerate(torch.stack(flags, dim=1).tolist()):
            call = _which(first_call + row)
            if broken:
                raise Rejection("out_of_bounds", guards.describe(frames[row]) + call)
            if any(changed):
                span = read_only[changed.index(True)]
                change = first_change(span.view(sent[row]), span.view(frames[row]))
                raise Rejection("changed_input", f'changed its input "{span.name}"{change}{call}')

    def _appeal(
        self, span: Span, index: int, found: torch.Tensor, expected: torch.Tensor, call: int
    ) -> None:
        """An output outside the limits may yet be as near the truth as the reference is."""
        case, errors = self._case, self._errors[-1]
        rule, least_rms = case.rules[span], case.least_rms[span]
        if isinstance(rule, Scaled) and is_tail_of_noise(found, expected, rule, errors, least_rms):
            return
        if isinstance(rule, Scaled) and errors.l2 < _UNRELATED and math.isfinite(errors.element):
            own = case.own_errors.get((span, index))
            if own is None or own[1] > _MOST_OWN_ERROR:
                exact = reference.exact_output(case, span, index)
                own = (0.0, 0.0)
                if exact is not None:
                    both, truth = torch.stack([expected, found]), exact.expand(2, *exact.shape)
                    of_reference, of_solution = errors_of(both, truth, rule, least_rms)
                    own = (of_reference.element, of_reference.l2)
                    if of_solution.within(rule):
                        return
                case.own_errors[span, index] = own
            rule = rule.widened(*own) if own[1] <= _MOST_OWN_ERROR else rule
        if not errors.within(rule):
            what = "output" if span in self._case.layout.outputs else "in-place input"
            words = explain(found, expected, rule, errors, least_rms)
            raise Rejection("wrong_values", f'{what} "{span.name}"{words}{_which(call)}')


def check_clock(samples: Sequence[Sample], calls: int, ordered_ns: int, answered_ns: int) -> None:
    """Hold a batch's samples against the judge's own clock, which is the same monotonic one."""
    previous_ns, sound = ordered_ns, len(samples) == calls
    for sample in samples:
        sound &= previous_ns <= sample.called_ns <= sample.returned_ns <= sample.finished_ns
        sound &= sample.called_ns < sample.finished_ns
        if sample.device_ns is not None:
            wall_ns = sample.finished_ns - previous_ns
            sound &= 0 < sample.device_ns <= wall_ns + wall_ns // 20 + _CLOCK_SLACK_NS
        previous_ns = sample.finished_ns
    if not sound or previous_ns > answered_ns:
        raise Rejection("tampering", "its process reported times that the judge's clock rules out")


def _of_call(found: dict[Span, torch.Tensor], row: int) -> dict[str, torch.Tensor]:
    return {span.name: tensor[row] for span, tensor in found.items()}


def _which(call: int) -> str:
    return f"; on call {call}, after {call - 1} right" if call > 1 else ""

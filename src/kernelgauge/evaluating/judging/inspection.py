"""The judge's checks on a batch of calls: the frames that came back, and the samples."""

import math
from collections.abc import Sequence

import torch

from kernelgauge.checking.comparison import errors_of
from kernelgauge.checking.deviation import Errors
from kernelgauge.checking.guards import POISONS, holds_poison
from kernelgauge.checking.layout import Span
from kernelgauge.checking.rules import Scaled, Tolerance
from kernelgauge.checking.sampling import fault_in
from kernelgauge.evaluating.judging.appeal import appeal
from kernelgauge.evaluating.judging.case import Case
from kernelgauge.evaluating.judging.lean_case import LeanCase
from kernelgauge.evaluating.judging.operators import Draws, differs_by_ties, objection
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats import Correctness
from kernelgauge.timing.sampling import Sample

_CLOCK_SLACK_NS = 100_000


class Inspector:
    """Raises a Rejection at the first fault, and keeps the largest errors seen until then."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._errors: list[Errors] = [Errors()]
        self._right: set[tuple[int, tuple[bytes, ...]]] = set()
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
            self.omitted = {
                s.name for s in optional if holds_poison(s.bytes_in(frames[0]), POISONS[1:])
            }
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
            self._compare(found, frames, sets, first_call)

    def test_draws(self) -> None:
        case = self._case
        if fault := fault_in(self.draws.batches(), case.conventions, case.generator):
            raise Rejection("wrong_values", f'output "{case.layout.outputs[0].name}"{fault}')

    def _compare(
        self,
        found: dict[Span, torch.Tensor],
        frames: torch.Tensor,
        sets: Sequence[int],
        first_call: int,
    ) -> None:
        case, tied = self._case, set[int]()
        if isinstance(case, LeanCase) and self._is_known_right(case, [*found], frames[0], sets[0]):
            return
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
                if not is_right and (words := appeal(case, span, sets[row], got[row], errors)):
                    what = "output" if span in case.layout.outputs else "in-place input"
                    reason = f'{what} "{span.name}"{words}{_which(first_call + row)}'
                    raise Rejection("wrong_values", reason)

    def _is_known_right(
        self, case: LeanCase, spans: Sequence[Span], frame: torch.Tensor, index: int
    ) -> bool:
        """Whether its batch's one call gave the reference's bits, or some that have passed."""
        fingerprints = tuple(case.fingerprint(span, frame) for span in spans)
        is_exact = fingerprints == tuple(case.kept[span, index] for span in spans)
        # Another ecosystem's rule may refuse even the reference's own NaN.
        is_exact &= all(isinstance(case.rules[span], Scaled) for span in spans)
        is_known = is_exact or (index, fingerprints) in self._right
        self._right.add((index, fingerprints))  # if the comparison fails, the trial ends
        return is_known

    def _check_memory(self, frames: torch.Tensor, sent: torch.Tensor, first_call: int) -> None:
        case, guards, read_only = self._case, self._case.guards, self._case.read_only
        flags = [guards.broken(frames), *(case.changed(span, sent, frames) for span in read_only)]
        for row, (broken, *changed) in enumerate(torch.stack(flags, dim=1).tolist()):
            call = _which(first_call + row)
            if broken:
                raise Rejection("out_of_bounds", guards.describe(frames[row]) + call)
            if any(changed):
                span = read_only[changed.index(True)]
                change = case.describe_change(span, sent[row], frames[row])
                raise Rejection("changed_input", f'changed its input "{span.name}"{change}{call}')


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

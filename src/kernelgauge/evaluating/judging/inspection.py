"""The judge's checks on a batch of calls: what became of its I/O buffers."""

import math
from collections.abc import Sequence

import torch

from kernelgauge.checking.explaining import first_change
from kernelgauge.checking.guards import POISONS, holds_poison
from kernelgauge.checking.layout import Span, bytes_of
from kernelgauge.checking.rules import Errors
from kernelgauge.checking.sampling import Batch, fault_in
from kernelgauge.evaluating.judging.operators import Draws, objection
from kernelgauge.evaluating.judging.recheck import Finding, compare
from kernelgauge.evaluating.judging.reference_call import Outputs, ReferenceCall
from kernelgauge.evaluating.judging.reference_data import Damage, ReferenceData
from kernelgauge.evaluating.messages import Shapes
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats import Correctness


class Inspector:
    """Raises a Rejection at the first fault, and keeps the largest errors seen until then."""

    def __init__(self, data: ReferenceData) -> None:
        self._data = data
        self._errors: list[Errors] = [Errors()]
        self._right: set[object] = set()
        self._rechecked: dict[int, Outputs] = {}
        """By set, the bytes of outputs that have passed a recheck, which is slow."""
        self.untested: list[str] = []
        self.calls = 0
        self.omitted: set[str] = set()
        """The optional outputs that the first call left unwritten."""
        self.overwritten: set[str] = set()
        """The inputs that a training kernel has used as its own buffers."""
        self.draws = Draws(data)

    def correctness(self) -> Correctness:
        def largest(field: str) -> float:
            values = [getattr(errors, field) for errors in self._errors]
            return math.nan if any(map(math.isnan, values)) else float(max(values))

        extra = {"max_scaled_error": largest("element"), "max_l2_error": largest("l2")}
        extra["matched_ratio"] = 1 - largest("unmatched")
        extra = {key: extra[key] for rule in self._data.rules.values() for key in rule.figures()}
        if self._data.check or self._data.is_sampler:
            extra = {"draws": self.draws.count} if self._data.is_sampler else {}
        return Correctness(
            max_absolute_error=largest("absolute"),
            max_relative_error=largest("relative"),
            extra={key: value for key, value in extra.items() if math.isfinite(value)},
        )

    def inspect(
        self, buffers: torch.Tensor, sets: Sequence[int], damage: list[Damage], shapes: list[Shapes]
    ) -> None:
        first_call, self.calls = self.calls + 1, self.calls + len(sets)
        self._refuse_damage(buffers, sets, damage, first_call)
        data = self._data
        if first_call == 1:
            optional = [span for span in data.layout.outputs if span.name in data.optional]
            self.omitted = {
                s.name for s in optional if holds_poison(s.bytes_in(buffers[0]), POISONS[1:])
            }
            if len(self.omitted) == len(data.rules):  # something must be left to judge
                self.omitted = set()
        if data.is_sampler:
            output = data.layout.outputs[0]
            self.draws.add(sets, output.numbers(output.bytes_in(buffers)))
            return
        for row in self._doubtful_rows(buffers, sets):
            try:
                call = data.call(sets[row])
                found = self._outputs_in(buffers[row], shapes[row : row + 1])
                self._judge_given(call, found, sets[row])
            except Rejection as rejection:
                raise Rejection(rejection.cause, f"{rejection}{_which(first_call + row)}") from None

    def inspect_other(
        self, buffer: torch.Tensor, call: ReferenceCall, damage: Damage, shapes: list[Shapes]
    ) -> Outputs:
        """Check the memory of a call on inputs outside the sets, and return its outputs."""
        self.calls += 1
        if damage.is_out_of_bounds:
            raise Rejection("out_of_bounds", self._data.guards.describe(buffer))
        for span in self._forbidden(damage.changed):
            self._refuse_change(span, buffer, call)
        return self._outputs_in(buffer, shapes)

    def judge(self, call: ReferenceCall, found: Outputs) -> Finding:
        """As on the given inputs."""
        data = self._data
        if data.check:
            return Finding(objection(data, call, found))
        return compare(data, call, found, data.limits)

    def test_draws(self, batches: Sequence[Batch] = ()) -> None:
        """Tests `batches`, or by default all the draws so far."""
        data = self._data
        if fault := fault_in(batches or self.draws.batches(), data.conventions, data.generator):
            raise Rejection("wrong_values", f'output "{data.layout.outputs[0].name}"{fault}')

    def _doubtful_rows(self, buffers: torch.Tensor, sets: Sequence[int]) -> list[int]:
        """Those of a batch that need a look of their own. The rest are within the limits."""
        data = self._data
        spans = [span for span in data.rules if span.name not in self.omitted]
        if data.check or any(span.variable_size for span in spans):
            return [*range(len(sets))]
        doubtful, errors = data.screen(buffers, sets, spans, self._right)
        self._errors += errors
        return doubtful

    def _judge_given(self, call: ReferenceCall, found: Outputs, index: int) -> None:
        data, passed = self._data, self._rechecked.get(index)
        if passed and all(torch.equal(bytes_of(found[n]), bits) for n, bits in passed.items()):
            return
        finding = self.judge(call, found)
        self._errors += finding.errors
        self.untested += finding.untested
        if finding.fault:
            raise Rejection(finding.cause, finding.fault)
        if data.has_room and not (data.check or any(span.variable_size for span in data.rules)):
            self._rechecked[index] = {name: bytes_of(t).clone() for name, t in found.items()}

    def _outputs_in(self, buffer: torch.Tensor, shapes: list[Shapes]) -> Outputs:
        spans = [span for span in self._data.rules if span.name not in self.omitted]
        of_call = shapes[0] if shapes else {}
        numbers = {span: span.numbers(span.bytes_in(buffer)) for span in spans}
        try:
            return {span.name: span.of_call(values, of_call) for span, values in numbers.items()}
        except (KeyError, RuntimeError):
            raise Rejection("tampering", "its process reported shapes that can't be") from None

    def _forbidden(self, changed: Sequence[Span]) -> list[Span]:
        self.overwritten |= {span.name for span in changed} & self._data.reusable
        return [span for span in changed if span.name not in self._data.reusable]

    def _refuse_change(self, span: Span, buffer: torch.Tensor, call: ReferenceCall) -> None:
        """Unless the reference makes one too: its in-place `relu` made none on positive inputs."""
        before, after = call.arguments()[span.name], call.arguments()
        call.attempt(None, after)
        if torch.equal(*(bytes_of(t.contiguous()) for t in (before, after[span.name]))):
            change = first_change(before, span.view(buffer))
            raise Rejection("changed_input", f'changed its input "{span.name}"{change}')

    def _refuse_damage(
        self, buffers: torch.Tensor, sets: Sequence[int], damage: list[Damage], first_call: int
    ) -> None:
        data = self._data
        for row, (is_broken, changed) in enumerate(damage):
            call = _which(first_call + row)
            if is_broken:
                raise Rejection("out_of_bounds", data.guards.describe(buffers[row]) + call)
            for span in self._forbidden(changed):
                change = data.describe_change(span, sets[row], buffers[row])
                raise Rejection("changed_input", f'changed its input "{span.name}"{change}{call}')


def _which(call: int) -> str:
    return f"; on call {call}, after {call - 1} right" if call > 1 else ""

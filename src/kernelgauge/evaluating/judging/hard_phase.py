"""A trial's last calls: on hard inputs, and with other values in a model's parameters."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from kernelgauge.backends.base import is_out_of_memory
from kernelgauge.checking.layout import Span
from kernelgauge.checking.rules import Rule
from kernelgauge.checking.variants import Variant, further, listed, milder
from kernelgauge.evaluating.judging import model_state
from kernelgauge.evaluating.judging.hard_inputs import PARAMETERS, Guard, HardCall, HardInputs
from kernelgauge.evaluating.judging.inspection import Inspector
from kernelgauge.evaluating.judging.recheck import Finding, compare, is_within
from kernelgauge.evaluating.judging.reference_call import Outputs, Reference, ReferenceCall
from kernelgauge.evaluating.judging.reference_data import ReferenceData
from kernelgauge.evaluating.messages import Order, Reply, VaryParameters
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats.definition import conventions

_ONE_ANSWER = "the answer was the same on every call, so a constant would pass"
_NO_VARIANTS = "no hard inputs could be judged, so only the given range of values was tested"
_UNSTEADY = "it differs on the hard inputs {}, where the reference is too unsteady for a verdict"
_OWN_PARAMETERS = (
    "the reference's own parameters were not varied, and their gradients were not checked; "
    "make them inputs, or give both models as classes"
)
_NO_MEMORY = "some hard inputs did not fit in memory"
_LEAST_MOVE = 1e-6
_HARDLY_MOVED, _VISIBLE_MOVE, _RESPONSE = 0.25, 0.05, 4


class Solution(Protocol):
    """A trial, as this phase uses it."""

    inspector: Inspector

    def ask(self, order: Order, meanwhile: Callable[[], object]) -> Reply: ...

    def call_each(
        self, calls: Sequence[ReferenceCall], is_live: bool
    ) -> Iterator[list[Outputs | Rejection]]: ...


class HardPhase:
    def __init__(
        self,
        data: ReferenceData,
        hard_inputs: Callable[[], HardInputs],
        guard: Guard,
        unsound: Collection[str],
    ) -> None:
        """`unsound` names the variants on which the reference has ended or hung a judge."""
        self._data, self._hard_inputs, self._guard = data, hard_inputs, guard
        self._unsound = unsound
        self._answer_varies = False
        self._undecided: list[str] = []
        self.judged: list[str] = []
        """The variants that got a verdict, the one that failed included."""
        self.untested: list[str] = []

    def run(self, solution: Solution) -> None:
        """Raises a Rejection that names the variant."""
        data = self._data
        self._answer_varies = data.answer_varies
        try:
            if data.settings.hard_inputs:
                self.untested += self._hard_inputs().untested
                variants = self._hard_inputs().variants
                for together in [variants] if data.has_room else [[v] for v in variants]:
                    self._try(solution, together)
            if conventions(data.definition).has_models:
                self._check_model(solution)
            elif data.traits.holds_parameters:
                self.untested.append(_OWN_PARAMETERS)
        except (RuntimeError, MemoryError) as error:
            if data.backend.is_broken() or not is_out_of_memory(error):
                raise
            self.untested.append(_NO_MEMORY)
        if self._undecided:
            self.untested.append(_UNSTEADY.format(listed(self._undecided)))
        if data.settings.hard_inputs and not self.judged:
            self.untested.append(_NO_VARIANTS)
        if not self._answer_varies:
            self.untested.append(_ONE_ANSWER)

    def _try(self, solution: Solution, variants: Sequence[Variant]) -> None:
        """These in one batch, and then those that follow from them in another."""
        calls = [*filter(None, map(self._call_on, variants))]
        moved = {
            hard.variant.name: self._hard_inputs().moved(hard)
            for hard in self._judge(solution, calls)
            if hard.variant.is_large
        }
        calls.clear()  # a large one must be gone before the next is made
        for variant in (variant for variant in variants if variant.is_large):
            if hard := self._follow_up(variant, moved.get(variant.name)):
                calls.append(hard)
        self._judge(solution, calls)

    def _follow_up(self, variant: Variant, moved: list[float] | None) -> HardCall | None:
        """A milder variant if a large one got no verdict, and a further one if it did little."""
        if moved is None:
            return self._call_on(milder(variant))
        hard = self._call_on(further(variant)) if min(moved) < _HARDLY_MOVED else None
        return (
            hard if hard and any(map(_responds, moved, self._hard_inputs().moved(hard))) else None
        )

    def _call_on(self, variant: Variant) -> HardCall | None:
        if variant.name in self._unsound:
            return None
        return self._hard_inputs().call_on(variant, self._guard)

    def _judge(
        self, solution: Solution, calls: Sequence[HardCall], is_live: bool = False
    ) -> list[HardCall]:
        """Returns those that got a verdict."""
        if calls and self._data.low_memory:  # the solution needs what the reference has just freed
            self._data.backend.release_memory()
        decided, in_order = list[HardCall](), iter(calls)
        for answers in solution.call_each([hard.call for hard in calls], is_live):
            batch = [(next(in_order), found) for found in answers]
            for (hard, found), is_right in zip(batch, _plainly_right(batch), strict=True):
                if is_right:
                    self._note_passed(hard)
                if is_right or self._has_verdict(solution.inspector, hard, found, is_live):
                    decided.append(hard)
        return decided

    def _note_passed(self, hard: HardCall) -> None:
        self.judged.append(hard.variant.name)
        if not self._answer_varies:
            self._answer_varies = max(self._hard_inputs().moved(hard)) > _LEAST_MOVE

    def _has_verdict(
        self, inspector: Inspector, hard: HardCall, found: Outputs | Rejection, is_live: bool
    ) -> bool:
        variant = hard.variant
        if isinstance(found, Rejection):
            if found.cause == "exception" and variant.may_be_refused:
                self.untested.append(f"it raises an error with {variant.words}")
                return False
            if found.cause == "out_of_memory" and (self._data.low_memory or is_live):
                raise MemoryError  # the judge holds more than before
            raise self._naming(variant, found)
        finding = self._finding(inspector, hard, found)
        if finding.fault and variant.may_be_refused and _has_nan(found):
            self.untested.append(f"it gives NaN with {variant.words}")
            return False
        if finding.fault:
            raise self._naming(variant, Rejection(finding.cause, finding.fault))
        if finding.is_undecided:
            self._undecided.append(variant.name)
        else:
            self._note_passed(hard)
        return not finding.is_undecided

    def _finding(self, inspector: Inspector, hard: HardCall, found: Outputs) -> Finding:
        """A user's own check or tolerance was made for the given inputs, and may be too strict
        here. So it can accept a call, but only the limits for hard inputs can reject one.
        """
        data, call = self._data, hard.call
        if is_within(call, found, hard.limits):
            return Finding()
        with self._guard(hard.variant):
            if data.check or data.settings.rule != "default":
                if not inspector.judge(call, found).fault:
                    return Finding()
                if inspector.judge(call, {n: t.clone() for n, t in call.expected.items()}).fault:
                    return Finding(is_undecided=True)
            return compare(data, call, found, hard.limits)

    def _naming(self, variant: Variant, rejection: Rejection) -> Rejection:
        self.judged.append(variant.name)
        reason = f"right on the given inputs, but not with {variant.words}: {rejection}"
        return Rejection(rejection.cause, reason)

    def _check_model(self, solution: Solution) -> None:
        data = self._data
        order = data.vary_parameters = data.vary_parameters or model_state.parameters_order(data)
        if not (order.constants or order.buffers):
            return
        # Most solutions take all of the constants, so both sides can build their models at once.
        live = functools.lru_cache(1)(functools.partial(self._live_reference, order))
        try:
            reply = solution.ask(Order(vary_parameters=order), lambda: live(*order.constants))
        except Rejection as rejection:
            if rejection.spoils_process and rejection.cause != "out_of_memory":
                raise self._naming(PARAMETERS, rejection) from None
            reply = Reply(updated=order.buffers)  # it can't be built twice
        if stale := [name for name in order.buffers if name not in reply.updated]:
            self.untested.append(f"only the reference updates the buffers {listed(stale)}")
        if written := [name for name in order.buffers if name not in stale]:
            self.untested.append(f"what it writes to the buffers {listed(written)} was not checked")
        varied = [name for name in order.constants if name in reply.varied]
        if not self._judge_parameters(solution, live(*varied)):
            varied = []
        if left := [name for name in order.constants if name not in varied]:
            self.untested.append(
                f"the parameters {listed(left)} could not be varied, and stayed constant"
            )

    def _live_reference(self, order: VaryParameters, *names: str) -> Reference | None:
        if not names or PARAMETERS.name in self._unsound:
            return None
        with self._guard(PARAMETERS):
            return model_state.live_reference(self._data, order, names)

    def _judge_parameters(self, solution: Solution, reference: Reference | None) -> bool:
        if reference is None:
            return False
        with self._guard(PARAMETERS):
            hard = self._hard_inputs().make(PARAMETERS, reference)
        return hard is not None and bool(self._judge(solution, [hard], is_live=True))


def _plainly_right(batch: Sequence[tuple[HardCall, Outputs | Rejection]]) -> list[bool]:
    """Which calls are within their limits, as far as one look at the whole batch can tell."""
    is_right = [not isinstance(found, Rejection) for _, found in batch]
    alike: dict[tuple[Span, Rule, float], dict[int, tuple[Tensor, Tensor]]] = {}
    for place, (hard, found) in enumerate(batch):
        for span, rule in hard.limits.rules.items():
            if not isinstance(found, Rejection) and span.name in found:
                group = alike.setdefault((span, rule, hard.limits.least_rms[span]), {})
                group[place] = found[span.name], hard.call.expected[span.name]
    for (_, rule, least_rms), group in alike.items():
        got, wanted = zip(*group.values(), strict=True)
        for place, errors in zip(group, rule.errors_at_once(got, wanted, least_rms), strict=True):
            is_right[place] &= errors is not None and errors.within(rule)
    return is_right


def _responds(before: float, after: float) -> bool:
    """Whether an output that hardly moved with an input does so when that is larger still."""
    return before < _HARDLY_MOVED and after > max(_VISIBLE_MOVE, _RESPONSE * before)


def _has_nan(found: Outputs) -> bool:
    return any(bool((tensor != tensor).any()) for tensor in found.values())

"""The judge's side of the comparisons that are not element by element."""

import re
from collections.abc import Iterable

import torch

from kernelgauge.building.builder import build_reference
from kernelgauge.building.returns import returned_values
from kernelgauge.building.tracebacks import describe
from kernelgauge.checking.comparison import errors_of
from kernelgauge.checking.rules import roundoff_of
from kernelgauge.checking.sampling import Batch
from kernelgauge.checking.top_k_ties import with_choice_of
from kernelgauge.errors import InputError
from kernelgauge.evaluating.devices import is_broken, is_out_of_memory
from kernelgauge.evaluating.judging.case import Case
from kernelgauge.formats import DType

Outputs = dict[str, torch.Tensor]


def objection(case: Case, index: int, found: Outputs) -> str | None:
    """What the case's own check has against one call's outputs. One that is left out is right."""
    assert case.check is not None, "only a case with a check is asked"
    found = case.outputs(index) | found if case.optional else found
    try:
        answer = case.check(case.arguments(index), found, case.outputs(index))
    except Exception as error:
        if is_broken(case.device) or is_out_of_memory(error):
            raise
        return f"the definition's check raised {describe(error)}"
    if answer is None or isinstance(answer, str):
        return answer or None
    if isinstance(answer, bool) or (
        getattr(answer, "shape", None) == () and "bool" in str(getattr(answer, "dtype", ""))
    ):
        return None if answer else "the definition's check rejects it"
    raise InputError(
        f"reference: {case.definition.custom_check_entrypoint} returned a {type(answer).__name__}; "
        "return None or True to accept, and False or a message to reject"
    )


def differs_by_ties(case: Case, index: int, found: Outputs) -> bool:
    """Whether outputs are right but for a choice among tied scores, or an order left open."""
    definition, spans = case.definition, case.layout.inputs + case.layout.outputs
    is_packed = any(span.dtype is DType.FLOAT4_E2M1 for span in case.rules)
    if is_packed or case.is_lean or not re.search("topk|sort", definition.reference):
        return False
    inputs = case.arguments(index)

    def run() -> Outputs:
        copies = {name: v.clone() if torch.is_tensor(v) else v for name, v in inputs.items()}
        values = returned_values(
            build_reference(definition)(*copies.values()), [*definition.outputs]
        )
        named = copies | dict(zip(definition.outputs, values, strict=True))
        return {name: torch.as_tensor(named[name]).to(like) for name, like in found.items()}

    roundoff = roundoff_of([span.dtype for span in spans], case.settings.precision)
    expected = with_choice_of(found, case.outputs(index), run, [*inputs.values()], roundoff)
    if expected is None:
        return False
    for span, rule in case.rules.items():
        if span.name in found:
            both = (found[span.name][None], expected[span.name][None])
            if not errors_of(*both, rule, case.least_rms.get(span, 0.0))[0].within(rule):
                return False
    return True


class Draws:
    """The tokens that a sampler has drawn, by the set of inputs that it had."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._tokens: dict[int, list[torch.Tensor]] = {}
        self.count = 0

    def add(self, sets: Iterable[int], tokens: torch.Tensor) -> None:
        for index, drawn in zip(sets, tokens.reshape(len(tokens), -1).clone(), strict=True):
            self._tokens.setdefault(index, []).append(drawn)
        self.count += tokens.numel()

    def batches(self) -> list[Batch]:
        case = self._case
        return [(case.sizes | case.arguments(i), torch.stack(t)) for i, t in self._tokens.items()]

"""The judge's side of the comparisons that are not element by element."""

from collections.abc import Iterable

import torch

from kernelgauge.building.builder import build_reference
from kernelgauge.building.python import describe
from kernelgauge.checking.comparison import errors_of
from kernelgauge.checking.rules import Scaled, roundoff_of
from kernelgauge.checking.sampling import Batch
from kernelgauge.checking.selections import selections_in
from kernelgauge.evaluating.case import Case
from kernelgauge.evaluating.devices import is_broken, is_out_of_memory

Outputs = dict[str, torch.Tensor]


def objection(case: Case, index: int, found: Outputs) -> str | None:
    """What the case's own check has against one call's outputs."""
    assert case.check is not None, "only a case with a check is asked"
    try:
        answer = case.check(case.arguments(index), found, case.outputs(index))
        if isinstance(answer, str):
            return answer or None
        return None if answer is None or bool(answer) else "the definition's check rejects it"
    except Exception as error:
        if is_broken(case.device) or is_out_of_memory(error):
            raise
        return f"the definition's check raised {describe(error)}"


def differs_by_ties(case: Case, index: int, found: Outputs) -> bool:
    """Whether outputs are right but for a choice among tied scores, or an order left open."""
    expected, definition = case.outputs(index), case.definition
    indices = [name for name in found if expected[name].dtype in (torch.int32, torch.int64)]
    if not indices or not all(isinstance(rule, Scaled) for rule in case.rules.values()):
        return False
    dtypes = [span.dtype for span in case.layout.inputs + case.layout.outputs]
    roundoff = roundoff_of(dtypes, case.settings.precision)
    arguments = [*case.arguments(index).values()]
    for selection in selections_in(build_reference(definition), arguments, roundoff):
        for name in [name for name in indices if selection.is_source_of(expected[name])]:
            if not selection.accepts(found[name], expected[name]):
                return False
            found = selection.aligned(found, found[name])
            expected = selection.aligned(expected, expected[name])
            del found[name]
            indices.remove(name)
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

"""The judge's side of the comparisons that are not element by element."""

from collections.abc import Iterable

import torch

from kernelgauge.backends.base import is_out_of_memory
from kernelgauge.building.tracebacks import describe
from kernelgauge.checking.sampling import Batch
from kernelgauge.checking.top_k_ties import with_choice_of
from kernelgauge.errors import InputError
from kernelgauge.evaluating.judging.reference_call import Outputs, ReferenceCall
from kernelgauge.evaluating.judging.reference_data import ReferenceData
from kernelgauge.formats import DType


def objection(data: ReferenceData, call: ReferenceCall, found: Outputs) -> str | None:
    """What the definition's check has against a call's outputs. An omitted output is right."""
    assert data.check is not None, "only a definition with a check is asked"
    found = _copies(data, call.expected) | found if data.optional else found
    try:
        answer = data.check(call.arguments(), found, _copies(data, call.expected))
    except Exception as error:
        if data.backend.is_broken() or is_out_of_memory(error):
            raise
        return f"the definition's check raised {describe(error)}"
    if answer is None or isinstance(answer, str):
        return answer or None
    if isinstance(answer, bool) or (
        getattr(answer, "shape", None) == () and "bool" in str(getattr(answer, "dtype", ""))
    ):
        return None if answer else "the definition's check rejects it"
    raise InputError(
        f"reference: {data.definition.custom_check_entrypoint} returned a {type(answer).__name__}; "
        "return None or True to accept, and False or a message to reject"
    )


def with_ties_as_found(data: ReferenceData, call: ReferenceCall, found: Outputs) -> Outputs | None:
    """The reference's answer with the solution's choice among tied scores, or of an open order."""
    is_packed = any(span.dtype is DType.FLOAT4_E2M1 for span in data.rules)
    has_indices = any(not tensor.is_floating_point() for tensor in found.values())
    if is_packed or not data.traits.selects or (data.low_memory and not has_indices):
        return None
    chosen = with_choice_of(
        found,
        _copies(data, call.expected),
        call.arguments,
        lambda arguments: call.attempt(None, arguments),
        data.roundoff,
        tries_orders=not data.low_memory,
    )
    return None if chosen is None else dict(chosen)


def _copies(data: ReferenceData, outputs: Outputs) -> Outputs:
    return {name: tensor.to(data.device, copy=True) for name, tensor in outputs.items()}


class Draws:
    """The tokens that a sampler has drawn, by the set of inputs that it had."""

    def __init__(self, data: ReferenceData) -> None:
        self._data = data
        self._tokens: dict[int, list[torch.Tensor]] = {}
        self.count = 0

    def add(self, sets: Iterable[int], tokens: torch.Tensor) -> None:
        for index, drawn in zip(sets, tokens.reshape(len(tokens), -1).clone(), strict=True):
            self._tokens.setdefault(index, []).append(drawn)
        self.count += tokens.numel()

    def batches(self) -> list[Batch]:
        data = self._data
        return [(data.sizes | data.arguments(i), torch.stack(t)) for i, t in self._tokens.items()]

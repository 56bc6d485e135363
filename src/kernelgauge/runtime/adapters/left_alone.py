"""Calls that an adapter leaves to its library. The active runtime counts them by reason."""

import os
from typing import Any, NamedTuple

from kernelgauge.runtime.switch import MISS, switch, thread
from kernelgauge.torch_internals import constant_when_compiled

_BATCH_INVARIANCE = ("VLLM_BATCH_INVARIANT", "SGLANG_ENABLE_DETERMINISTIC_INFERENCE")


class LeftAlone(NamedTuple):
    """Takes an operator's place as a route's key, for a call that no definition describes."""

    family: str
    caller: str
    reason: str

    @property
    def name(self) -> str:
        """What it is counted under: a pattern for the family's definitions."""
        return f"{self.family}_*"


def leave(family: str, caller: str, reason: str) -> Any:
    """Returns MISS. Within torch.compile the call counts once, when it is compiled."""
    if switch.unread:
        switch.read_environment()
    _count(family, caller, reason)
    return MISS


@constant_when_compiled
def _count(family: str, caller: str, reason: str) -> None:
    if not (switch.off or thread.busy):
        switch.routes[LeftAlone(family, caller, reason)](())


def engine_wants_batch_invariance() -> bool:
    """Whether vLLM or SGLang promises the same bits at any batch size.

    Each size may have another winner, so a kernel would break that promise.
    """
    values = (os.environ.get(variable, "").lower() for variable in _BATCH_INVARIANCE)
    return any(value not in ("", "0", "false", "no", "n") for value in values)

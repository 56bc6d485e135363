"""The RMSNorm and gated-MLP modules of Hugging Face's Llama-family models.

The MLP keeps calling its three projections, so hooks, LoRA, quantised and sharded layers work as
before, and each is a separate `linear`. Only the gate between them is dispatched here.
"""

import functools
from typing import Any

from kernelgauge.runtime.adapters.base import (
    Function,
    Patch,
    try_cached,
    try_dispatch_rows,
    why_not_dense,
)
from kernelgauge.runtime.adapters.left_alone import leave
from kernelgauge.runtime.adapters.torch_functional import try_dispatch_rmsnorm
from kernelgauge.runtime.switch import MISS, UNCACHED, switch
from kernelgauge.torch_internals import has_forward_hooks

FAMILY = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "granite": "Granite",
    "smollm3": "SmolLM3",
}
"""Models whose two modules have Llama's code. Gemma's norm, for one, computes otherwise."""


def _norm(original: Function) -> Function:
    @functools.wraps(original)
    def forward(self: Any, hidden_states: Any, *more: Any, **rest: Any) -> Any:
        weight, eps = getattr(self, "weight", None), getattr(self, "variance_epsilon", None)
        if more or rest:
            result = leave("rmsnorm", "transformers", "an unknown option")
        else:
            result = try_dispatch_rmsnorm("transformers", hidden_states, weight, eps)
        return original(self, hidden_states, *more, **rest) if result is MISS else result

    return forward


def _mlp(original: Function) -> Function:
    @functools.wraps(original)
    def forward(self: Any, x: Any, *more: Any, **rest: Any) -> Any:
        if reason := "an unknown option" if more or rest else _why_not_gated(self):
            leave("gated_silu", "transformers", reason)
        if reason or switch.off:
            return original(self, x, *more, **rest)
        gate, up = self.gate_proj(x), self.up_proj(x)
        gated = _try_dispatch_gate(gate, up)
        return self.down_proj(self.act_fn(gate) * up if gated is MISS else gated)

    return forward


def _why_not_gated(mlp: Any) -> str | None:
    act = getattr(mlp, "act_fn", None)
    if type(act).__name__ not in ("SiLU", "SiLUActivation"):
        return "another activation"
    return "a hook on the activation" if has_forward_hooks(act) else None


def _try_dispatch_gate(gate: Any, up: Any) -> Any:
    if (result := try_cached("gated_silu", gate, up)) is not UNCACHED:
        return result
    if reason := why_not_dense(gate, up):
        return leave("gated_silu", "transformers", reason)
    if gate.shape != up.shape or not up.numel():
        return leave("gated_silu", "transformers", "another shape")
    if not up.is_contiguous():
        return leave("gated_silu", "transformers", "not contiguous")
    width = gate.shape[-1]
    operator = ("gated_silu", "transformers", gate.dtype, width)
    return try_dispatch_rows("gated_silu", operator, width, gate, up, flatten_other=True)


PATCHES = [
    Patch(f"transformers.models.{model}.modeling_{model}", f"{prefix}{name}.forward", family, wrap)
    for model, prefix in FAMILY.items()
    for name, family, wrap in (("RMSNorm", "rmsnorm_", _norm), ("MLP", "gated_silu_", _mlp))
]

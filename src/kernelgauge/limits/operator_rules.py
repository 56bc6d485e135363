"""For each kind of torch operator: what it needs of its inputs, and what it computes.

A rule looks at one call as it happens, and returns its step back. Steps run last to first. Each
passes the need for its results on to its inputs, and returns the operations that those results
took. A step keeps no tensor of the reference's but indices and masks.
"""

from collections.abc import Callable
from typing import Any

import torch

from kernelgauge.limits.computing_rules import (
    MOVES,
    along,
    attention,
    opaque,
    pointwise,
    product,
    recurrent,
    unknown,
)
from kernelgauge.limits.moving_rules import constant, gather, joined, picked, rearranged, scatter
from kernelgauge.limits.operator_call import Call, Step, Uncountable

_NAMES: dict[Callable[[Call], Step], str] = {
    constant: """fill zero empty_like zeros_like ones_like full_like new_empty new_empty_strided
        new_zeros new_ones new_full rand_like randn_like randint_like normal uniform""",
    pointwise: " ".join(MOVES),
    along: """sum mean prod amax amin max min argmax argmin any all var std var_mean std_mean
        linalg_vector_norm logsumexp _softmax _safe_softmax _log_softmax cumsum cumprod sort
        topk""",
    product: "mm bmm mv dot addmm baddbmm addmv _addmm_activation _int_mm _scaled_mm",
    gather: "index _unsafe_index index_select embedding gather take masked_select",
    scatter: """index_put _index_put_impl index_copy index_fill index_add index_reduce scatter
        scatter_add scatter_reduce""",
    picked: "nll_loss_forward nll_loss2d_forward trace",
    joined: "cat stack",
    rearranged: "repeat flip roll constant_pad_nd",
    recurrent: "_cudnn_rnn mkldnn_rnn_layer",
    unknown: """grid_sampler_2d grid_sampler_3d cudnn_grid_sampler searchsorted bucketize
        _embedding_bag _embedding_bag_forward_only _trilinear _cdist_forward _euclidean_dist addbmm
        _grouped_mm _scaled_grouped_mm _scaled_mm_v2 _weight_int4pack_mm _weight_int8pack_mm
        _native_multi_head_attention _transformer_encoder_layer_fwd _flash_attention_forward
        _efficient_attention_forward""",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
_MAKE_MASKS = {"where", "masked_fill", "tril", "triu", "diag_embed", "eye"}


def rule_for(operator: Any, name: str) -> Callable[[Call], Step]:
    if operator.namespace != "aten":
        raise Uncountable(f"the reference calls `{operator}`, which is not one of torch's own")
    if name.startswith("_scaled_dot_product"):
        return attention
    if name not in _RULES and name.lstrip("_").startswith("linalg"):
        return unknown
    return _RULES.get(name, pointwise if torch.Tag.pointwise in operator.tags else opaque)


def yields_mask(call: Call) -> bool:
    """Whether its results have zeros by design. Those of a mask last until the next product."""
    if call.name in _MAKE_MASKS:
        return True
    ends_them = rule_for(call.operator, call.name) in (product, attention, constant)
    return not ends_them and any(map(call.is_masked, call.inputs))

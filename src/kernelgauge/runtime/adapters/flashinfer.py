"""FlashInfer's fused add RMSNorm and attention wrappers. Its private names are used only here.

`plan` always reaches the library, since any later `run` may fall back. An option that is not known
to leave the result alone makes the call fall back, and so does an attribute that has been renamed.
"""

import functools
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelgauge.runtime.adapters.base import Function, Patch, try_dispatch, why_not_dense
from kernelgauge.runtime.adapters.left_alone import leave
from kernelgauge.runtime.adapters.options import Arguments, Neutral, is_among, reader
from kernelgauge.runtime.switch import MISS, switch, thread

_CALLER = "flashinfer"
_PLAN, _INIT = "_kernelgauge_plan", "_kernelgauge_init"
"""What the adapter keeps on a wrapper. Either may hold the reason to leave its runs alone."""

_TABLES = {
    "qo_indptr": ("qo_indptr",),
    "kv_indptr": ("indptr", "paged_kv_indptr", "kv_indptr"),
    "kv_indices": ("indices", "paged_kv_indices", "kv_indices"),
    "kv_last_page_len": ("last_page_len", "paged_kv_last_page_len"),
    "kv_len_arr": ("kv_len_arr",),
}
_TABLE_NAMES = {name for names in _TABLES.values() for name in names}
_UNDERSTOOD_IN_INIT = {
    *("self", "float_workspace_buffer", "use_tensor_cores", "max_total_num_rows", "fp8q_backend"),
    # Their attributes are read at each run.
    *("backend", "kv_layout", "use_cuda_graph", "batch_invariant", "variant_owns_mask"),
    *("jit_args", "jit_kwargs", "custom_mask_buf", "mask_indptr_buf"),
    # The buffers of a wrapper for CUDA graphs.
    *(name + ending for name in _TABLE_NAMES for ending in ("", "_buf", "_buffer")),
}
_UNDERSTOOD_IN_PLAN = {
    *_TABLE_NAMES,
    *("self", "num_heads", "num_qo_heads", "num_kv_heads", "page_size", "causal", "sm_scale"),
    *("head_dim", "head_dim_qk", "head_dim_vo", "head_dim_ckv", "head_dim_kpe"),
    *("data_type", "q_data_type", "kv_data_type", "o_data_type", "output_dtype"),
    *("seq_lens", "seq_lens_q", "metadata", "query_layout", "kv_cache_layout"),
    *("non_blocking", "enable_pdl", "rope_scale", "rope_theta"),
}
_UNDERSTOOD_IN_RUN = {
    *("self", "q", "k", "v", "paged_kv_cache", "out", "lse", "return_lse", "enable_pdl"),
    *("q_nope", "q_pe", "ckv_cache", "kpe_cache", "query", "kv_cache"),
}
_NEUTRAL: Neutral = {
    "pos_encoding_mode": ("NONE",),
    "window_left": (None, -1),
    "window_right": (0,),
    "logits_soft_cap": (None, 0),
    "q_len_per_req": (None, 1),
    "lse_base": ("log2",),
    "lse_layout": ("NH",),
    "lse_mode": ("none", "base2"),
    "fixed_split_size": (None, -1),  # a fixed split is how vLLM asks for batch invariance
    **dict.fromkeys(("q_scale", "k_scale", "v_scale"), (None, 1)),
    **dict.fromkeys(("custom_mask", "packed_custom_mask", "block_tables"), (None,)),
    **dict.fromkeys(("sinks", "kv_cache_sf"), (None,)),
    **dict.fromkeys(("disable_split_kv", "is_causal", "has_sinks"), (None, False)),
    **dict.fromkeys(("use_token_head_sf", "v_sf_swizzled", "return_lse_base_on_e"), (None, False)),
}


class _Setting(NamedTuple):
    option: str
    """A wrapper that takes this option must have the attribute."""
    neutral: tuple[object, ...] | None = None
    """None if any value will do."""


# These are read at each run, because `forward` and the engines set them after the plan.
_SETTINGS = {
    "_backend": _Setting("backend", ("auto", "fa2", "fa3")),
    "_batch_invariant": _Setting("batch_invariant", (None, False)),
    # Engines write such a wrapper's page tables in place, and SGLang plans it by itself.
    "_use_cuda_graph": _Setting("use_cuda_graph", (False,)),
    "_kv_layout": _Setting("kv_layout", ("NHD",)),
    "_jit_module": _Setting("jit_args", (None,)),
    "_variant_owns_mask": _Setting("variant_owns_mask", (False,)),
    "_custom_mask_buf": _Setting("custom_mask", (None,)),  # it can outlive the plan that gave it
    "_window_left": _Setting("window_left", (-1,)),
    "_logits_soft_cap": _Setting("logits_soft_cap", (None, 0)),
    "_pos_encoding_mode": _Setting("pos_encoding_mode", ("NONE",)),
    "_sinks": _Setting("sinks", (None,)),
    "_sm_scale": _Setting("sm_scale"),
    "_causal": _Setting("causal"),
    "_cached_o_data_type": _Setting("o_data_type"),
    "_use_tensor_cores": _Setting("use_tensor_cores"),
}


def _add_norm(original: Function) -> Function:
    family, tensors = "fused_add_rmsnorm", ("input", "residual", "weight")
    read = reader(original, {*tensors, "eps", "enable_pdl"}, {})
    default_eps = getattr(inspect.signature(original).parameters.get("eps"), "default", None)

    def fused(given: Arguments | str) -> Any:
        if isinstance(given, str):
            return leave(family, _CALLER, given)
        x, residual, weight = (given.get(name, MISS) for name in tensors)
        eps = given.get("eps", default_eps)
        if reason := why_not_dense(x, residual, weight) if isinstance(eps, float) else "no eps":
            return leave(family, _CALLER, reason)
        if x.dim() != 2:
            return leave(family, _CALLER, "another shape")
        result = try_dispatch((family, _CALLER, x.dtype, x.shape[1], eps), (x, residual, weight))
        if result is not MISS and result is not None:  # the public definition only returns the norm
            residual.add_(x)
            x.copy_(result)
        return result

    @functools.wraps(original)
    def fused_add_rmsnorm(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if fused(read(*args, **kwargs)) is MISS else None

    return fused_add_rmsnorm


def _constructing(original: Function) -> Function:
    read = reader(original, _UNDERSTOOD_IN_INIT, {})

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        given = read(self, *args, **kwargs)
        vars(self)[_INIT] = given if isinstance(given, str) else None

    return init


@functools.cache
def _options_of(kind: type, *methods: str) -> frozenset[str]:
    functions = [vars(base).get(method) for base in kind.__mro__[:-1] for method in methods]
    signatures = [inspect.signature(function) for function in functions if callable(function)]
    return frozenset(name for signature in signatures for name in signature.parameters)


def _why_not_ordinary(wrapper: Any) -> str | None:
    """What makes this wrapper compute something else than a definition, if anything does."""
    state: Arguments = vars(wrapper)
    kind: type = type(wrapper)
    if state.get(_INIT):
        return str(state[_INIT])
    if _INIT not in state and not _options_of(kind, "__init__") <= _UNDERSTOOD_IN_INIT:
        return "made before the adapter was on, with options that it does not know"
    options = _options_of(kind, "__init__", "plan", "_plan_impl", "forward")
    for attribute, (option, neutral) in _SETTINGS.items():
        if attribute not in state:
            if option in options:
                return f"no attribute {attribute}"
        elif neutral and not is_among(state[attribute], neutral):
            return f"the option {option}"
    return None


@dataclass(frozen=True)
class _Plan:
    tables: dict[str, torch.Tensor]
    """The definition's index inputs, in its order."""
    queries: int
    one_query_each: bool
    page_size: int
    given: Arguments
    library_plan: object
    """A server may plan without calling `plan`. That replaces this, and our tables are stale."""


def _planning(original: Function) -> Function:
    read = reader(original, _UNDERSTOOD_IN_PLAN, _NEUTRAL)

    @functools.wraps(original)
    def plan(self: Any, *args: Any, **kwargs: Any) -> Any:
        vars(self).pop(_PLAN, None)
        result = original(self, *args, **kwargs)
        if not (switch.off or thread.busy):
            given = _why_not_ordinary(self) or read(self, *args, **kwargs)
            try:
                vars(self)[_PLAN] = given if isinstance(given, str) else _plan_of(self, given)
            except (AttributeError, LookupError, RuntimeError, TypeError) as error:
                vars(self)[_PLAN] = f"a plan that can't be read ({type(error).__name__})"
        return result

    return plan


def _plan_of(wrapper: Any, given: Arguments) -> _Plan | str:
    if "metadata" in given:
        listed = {n: v for n, v in vars(given.pop("metadata")).items() if v is not None}
        if listed.keys() - _TABLE_NAMES:
            return "the option metadata, in another form than csr"
        given |= listed
    if vars(wrapper).get("_plan_info") is None:  # as with cuDNN, which "auto" may choose
        return "the option backend" if "_plan_info" in vars(wrapper) else "no attribute _plan_info"
    tables = {ours: given[n] for ours, names in _TABLES.items() for n in names if n in given}
    host = {name: table.cpu() for name, table in tables.items() if name != "kv_indices"}
    page_size, pages = given.get("page_size", 1), host["kv_indptr"].diff()
    keys, in_full_pages = pages, (pages - 1).clamp(min=0) * page_size
    if "kv_len_arr" in tables:
        del tables["kv_len_arr"]
        tables["kv_last_page_len"] = host["kv_last_page_len"] = host["kv_len_arr"] - in_full_pages
    if "kv_indices" in tables:
        keys, last = in_full_pages + host["kv_last_page_len"], host["kv_last_page_len"][pages > 0]
        if not bool(((last >= 1) & (last <= page_size)).all()):
            return "a last page of another length than 1 to page_size"
        tables["kv_indices"] = tables["kv_indices"][: int(host["kv_indptr"][-1])]
        if page_size == 1:
            del tables["kv_last_page_len"]
    queries = host["qo_indptr"].diff() if "qo_indptr" in host else torch.ones_like(pages)
    for option, lengths in (("seq_lens", keys), ("seq_lens_q", queries)):
        if option in given and given[option].flatten().tolist() != lengths.tolist():
            return f"{option} that differ from the tables"
    return _Plan(
        # The library reads pages from the caller's own tensors, which may change before a run.
        # Offsets are fixed by the plan, and a copy aligns them.
        tables={
            name: table.to(wrapper.device, torch.int32, copy=name.endswith("indptr"))
            for name, table in tables.items()
        },
        queries=int(queries.sum()),
        one_query_each=bool((queries == 1).all()),
        page_size=page_size,
        given=given,
        library_plan=wrapper._plan_info,
    )


class _Attention(NamedTuple):
    family: str
    sizes: tuple[int, ...]
    tensors: Sequence[torch.Tensor]
    tables: dict[str, torch.Tensor]


def _gqa(wrapper: Any, plan: _Plan, given: Arguments) -> _Attention | str:
    q, cache = given.get("q", MISS), given.get("paged_kv_cache", (given.get("k"), given.get("v")))
    is_pair, is_paged = isinstance(cache, tuple), "kv_indices" in plan.tables
    if reason := why_not_dense(q, *(cache if is_pair else [cache])):
        return reason
    if not is_pair and cache.dim() > 1:
        cache = cache.unbind(1)
    if is_paged and plan.page_size == 1:  # such a cache may lack the page's axis, as SGLang's does
        cache = [t.unsqueeze(1) if t.dim() == 3 else t for t in cache]
    if q.dim() != 3 or len(cache) != 2:
        return "another shape"
    if any(t.dim() != 3 + is_paged or t.shape[-1] != q.shape[2] for t in cache):
        return "another shape"
    family = "gqa_paged_prefill_causal" if is_paged else "gqa_ragged_prefill_causal"
    if "qo_indptr" not in plan.tables:
        family = "gqa_paged_decode"
    elif not getattr(wrapper, "_causal", False):
        return "not causal"
    sizes = (q.shape[1], cache[0].shape[-2], q.shape[2], plan.page_size)
    return _Attention(family, sizes, (q, *cache), plan.tables)


def _mla(wrapper: Any, plan: _Plan, given: Arguments) -> _Attention | str:
    tensors: list[Any] = []
    for whole, parts in (("query", ("q_nope", "q_pe")), ("kv_cache", ("ckv_cache", "kpe_cache"))):
        pair = given.get(whole, tuple(given.get(name) for name in parts))
        if isinstance(pair, torch.Tensor) and pair.dim() == 3:
            pair = pair.tensor_split([plan.given.get("head_dim_ckv", 0)], dim=2)
        if not isinstance(pair, tuple) or len(pair) != 2:
            return f"the option {whole}"
        tensors += pair
    if reason := why_not_dense(*tensors):
        return reason
    if any(tensor.dim() != 3 for tensor in tensors):
        return "another shape"
    family, tables = "mla_paged_prefill_causal", plan.tables
    if plan.one_query_each:
        family, tables = "mla_paged_decode", {n: t for n, t in tables.items() if n != "qo_indptr"}
    elif not getattr(wrapper, "_causal", False):
        return "not causal"
    sizes = (*tensors[0].shape[1:], tensors[1].shape[2], plan.page_size)
    return _Attention(family, sizes, tensors, tables)


def _attend(wrapper: Any, given: Arguments | str, describe: Function) -> Any:
    """The result, MISS, or the reason to leave the call alone."""
    state = vars(wrapper)
    plan = _why_not_ordinary(wrapper) or state.get(_PLAN, "planned before the adapter was on")
    if isinstance(plan, str):
        return plan
    if state.get("_plan_info") is not plan.library_plan:
        return "planned without a call of plan"
    if isinstance(given, str):
        return given
    if isinstance(described := describe(wrapper, plan, given), str):
        return described
    family, sizes, tensors, tables = described
    q = tensors[0]
    if state.get("_cached_o_data_type", plan.given.get("output_dtype", q.dtype)) is not q.dtype:
        return "another dtype"
    if len(q) != plan.queries:
        return "another shape"
    if q.is_cuda and torch.cuda.is_current_stream_capturing():  # replays follow later plans
        return "under graph capture"
    if (scale := state.get("_sm_scale", MISS)) is None:
        scale = 1 / math.sqrt(q.shape[2])
    if scale is MISS or isinstance(scale, torch.Tensor):
        return "an sm_scale that is no number"
    outputs: tuple[Any, ...] = ()
    if "out" in given or "lse" in given:
        out = given["out"] if "out" in given else q.new_empty(q.shape)
        lse = given["lse"] if "lse" in given else q.new_empty(q.shape[:2], dtype=torch.float32)
        outputs = (out, lse)
    backend = (state.get("_backend", "auto"), bool(state.get("_use_tensor_cores")))
    args = (*tensors, *tables.values(), float(scale), *outputs)
    result = try_dispatch((family, _CALLER, q.dtype, *sizes, *backend), args)
    if result is MISS:
        return MISS
    return (outputs or result) if given.get("return_lse") else (outputs or result)[0]


def _running(family: str, describe: Function, original: Any) -> Any:
    if isinstance(original, functools.partialmethod):  # run_return_lse
        patched = _running(family, describe, original.func)
        return functools.partialmethod(patched, **original.keywords)
    read = reader(original, _UNDERSTOOD_IN_RUN, _NEUTRAL)

    @functools.wraps(original)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if switch.off:
            result = MISS
        elif torch.compiler.is_compiling():
            result = leave(family, _CALLER, "within torch.compile")
        elif isinstance(result := _attend(self, read(self, *args, **kwargs), describe), str):
            result = leave(family, _CALLER, result)
        return original(self, *args, **kwargs) if result is MISS else result

    return run


PATCHES = [
    Patch("flashinfer", path, "fused_add_rmsnorm_", _add_norm)
    for path in ("fused_add_rmsnorm", "norm.fused_add_rmsnorm")
] + [
    Patch("flashinfer", f"{wrapper}.{method}", f"{family}_", wrap)
    for wrapper, family, describe in (
        ("decode.BatchDecodeWithPagedKVCacheWrapper", "gqa_paged_decode", _gqa),
        ("prefill.BatchPrefillWithPagedKVCacheWrapper", "gqa_paged_prefill", _gqa),
        ("prefill.BatchPrefillWithRaggedKVCacheWrapper", "gqa_ragged_prefill", _gqa),
        ("mla.BatchMLAPagedAttentionWrapper", "mla_paged", _mla),
    )
    for methods, wrap in (
        (("__init__",), _constructing),
        (("plan", "begin_forward"), _planning),
        (("run", "run_return_lse"), functools.partial(_running, family, describe)),
    )
    for method in methods
]

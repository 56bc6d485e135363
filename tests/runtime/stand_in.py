"""As much of FlashInfer as the adapters touch, on the CPU. The same tests run on the real one."""

import functools
import math
import sys
from types import SimpleNamespace

import torch


def fused_add_rmsnorm(input, residual, weight, eps=1e-6, enable_pdl=None):
    total = input.float() + residual.float()
    residual.copy_(total)
    input.copy_(torch.rms_norm(total, weight.shape, weight.float(), eps))


class _Wrapper:
    def __init__(self, float_workspace_buffer, kv_layout="NHD", use_cuda_graph=False, backend="auto", *, batch_invariant=False):  # fmt: skip
        self.device, self._kv_layout = float_workspace_buffer.device, kv_layout
        self._use_cuda_graph, self._backend = use_cuda_graph, backend
        self._batch_invariant = object() if batch_invariant else None

    def _plan(self, queries, keys, pages, lengths, causal, sm_scale):
        self._plan_info = (queries.tolist(), keys.tolist(), pages, lengths.tolist())
        self._causal, self._sm_scale = causal, sm_scale

    def _paged(self, queries, keys, pages, last, page_size, *options):
        self._plan(queries, keys, pages, (keys.diff() - 1) * page_size + last, *options)

    def _run(self, q, k, v, out, lse, return_lse, v_scale=None):
        queries, keys, pages, lengths = self._plan_info
        out = q.new_empty(*q.shape[:2], v.shape[-1]) if out is None else out
        lse = torch.empty(q.shape[:2]) if lse is None else lse
        for row, length in enumerate(lengths):
            span = slice(keys[row], keys[row + 1])
            key, value = (
                (t[span] if pages is None else t[pages[span]].flatten(0, 1))
                .repeat_interleave(q.shape[1] // t.shape[-2], 1)
                .double()
                for t in (k, v)
            )
            for at in range(queries[row], queries[row + 1]):
                seen = length - (queries[row + 1] - 1 - at) * self._causal
                weights = (
                    (key[:seen] * q[at]).sum(-1) * (self._sm_scale or q.shape[2] ** -0.5)
                ).exp()
                out[at] = (
                    (weights[..., None] * value[:seen]).sum(0)
                    / weights.sum(0)[:, None]
                    * (v_scale or 1)
                )
                lse[at] = weights.sum(0).log() / math.log(2)
        return (out, lse) if return_lse else out


def _paged_run(self, q, paged_kv_cache, *args, q_scale=None, k_scale=None, v_scale=None, out=None, lse=None, return_lse=False, window_left=None, sinks=None):  # fmt: skip
    k, v = paged_kv_cache if isinstance(paged_kv_cache, tuple) else paged_kv_cache.unbind(1)
    k, v = (t[:, None] if t.dim() == 3 else t for t in (k, v))
    return self._run(q * (q_scale or 1), k * (k_scale or 1), v, out, lse, return_lse, v_scale)


class BatchDecodeWithPagedKVCacheWrapper(_Wrapper):
    def plan(self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size, *older, **options):  # fmt: skip
        """As from FlashInfer 0.6.18 on, the signature shows no option and no default."""
        self._window_left, scale = options.get("window_left", -1), options.get("sm_scale")
        queries = torch.arange(len(indptr))
        self._paged(queries, indptr, indices, last_page_len, page_size, False, scale)

    def forward(self, q, paged_kv_cache, window_left=-1, sm_scale=None):
        self._window_left, self._sm_scale = window_left, sm_scale
        return self.run(q, paged_kv_cache)

    __init__ = _Wrapper.__init__
    run, begin_forward = _paged_run, plan
    run_return_lse = functools.partialmethod(run, return_lse=True)


class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    def plan(self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads, num_kv_heads, head_dim_qk, page_size, causal=False, sm_scale=None, q_data_type="float16", kv_data_type=None, seq_lens=None, fixed_split_size=None):  # fmt: skip
        self._paged(
            qo_indptr,
            paged_kv_indptr,
            paged_kv_indices,
            paged_kv_last_page_len,
            page_size,
            causal,
            sm_scale,
        )

    run = _paged_run


class BatchPrefillWithRaggedKVCacheWrapper(_Wrapper):
    def plan(self, qo_indptr, kv_indptr, num_qo_heads, num_kv_heads, head_dim_qk, causal=False, sm_scale=None, q_data_type="float16", kv_data_type=None):  # fmt: skip
        self._plan(qo_indptr, kv_indptr, None, kv_indptr.diff(), causal, sm_scale)

    def run(self, q, k, v, *args, out=None, lse=None, return_lse=False):
        return self._run(q, k, v, out, lse, return_lse)


class BatchMLAPagedAttentionWrapper(_Wrapper):
    def plan(self, qo_indptr=None, kv_indptr=None, kv_indices=None, kv_len_arr=None, num_heads=None, head_dim_ckv=None, head_dim_kpe=None, page_size=None, causal=None, sm_scale=None, q_data_type=None, kv_data_type=None, *, metadata=None, lse_mode="none"):  # fmt: skip
        tables = (qo_indptr, kv_indptr, kv_indices, kv_len_arr)
        self._plan(*([*vars(metadata).values()][:4] if metadata else tables), causal, sm_scale)

    def run(self, q_nope=None, q_pe=None, ckv_cache=None, kpe_cache=None, out=None, lse=None, return_lse=False, *, query=None, kv_cache=None):  # fmt: skip
        q_nope, q_pe = query or (q_nope, q_pe)
        ckv_cache, kpe_cache = kv_cache or (ckv_cache, kpe_cache)
        q, k = torch.cat([q_nope, q_pe], -1), torch.cat([ckv_cache, kpe_cache], -1)
        return self._run(q, k[:, :, None], ckv_cache[:, :, None], out, lse, return_lse)


decode = prefill = mla = sys.modules[__name__]
norm = SimpleNamespace(fused_add_rmsnorm=fused_add_rmsnorm)

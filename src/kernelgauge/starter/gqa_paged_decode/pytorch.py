"""All sequences at once, padded to the longest. Finding that length waits for the GPU."""

import math

import torch


def run(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    sm_scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, heads, width = q.shape
    lengths = kv_indptr.diff()
    steps = torch.arange(int(lengths.max()), device=q.device)
    padding = steps >= lengths[:, None]
    pages = kv_indices[(kv_indptr[:-1, None] + steps).masked_fill(padding, 0)].long()
    keys, values = k_cache[pages, 0].float(), v_cache[pages, 0].float()
    grouped = q.float().view(batch, k_cache.shape[2], -1, width)
    scores = torch.einsum("bhgd,bthd->bhgt", grouped, keys) * sm_scale
    scores.masked_fill_(padding[:, None, None], -math.inf)
    output = torch.einsum("bhgt,bthd->bhgd", scores.softmax(-1).nan_to_num(), values)
    lse = scores.logsumexp(-1).view(batch, heads) / math.log(2)
    return output.reshape(q.shape).to(q.dtype), lse

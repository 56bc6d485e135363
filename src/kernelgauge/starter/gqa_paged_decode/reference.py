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
    grouped = q.float().view(batch, k_cache.shape[2], -1, width)
    output = torch.zeros_like(q)
    lse = torch.full((batch, heads), -math.inf, device=q.device)
    offsets = kv_indptr.tolist()
    for row in range(batch):
        pages = kv_indices[offsets[row] : offsets[row + 1]].long()
        if len(pages):
            keys, values = k_cache[pages, 0].float(), v_cache[pages, 0].float()
            scores = torch.einsum("hgd,thd->hgt", grouped[row], keys) * sm_scale
            output[row] = torch.einsum("hgt,thd->hgd", scores.softmax(-1), values).flatten(0, 1)
            lse[row] = scores.logsumexp(-1).flatten() / math.log(2)
    return output, lse

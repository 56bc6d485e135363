"""All rows at once. The largest probability over exponential noise is a fair draw."""

import torch


def run(probs: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    size = probs.shape[1]
    k = top_k.where((top_k > 0) & (top_k < size), size)
    likeliest, indices = probs.topk(int(k.max()))
    likeliest *= torch.arange(likeliest.shape[1], device=probs.device) < k[:, None]
    sums = likeliest.cumsum(1)
    likeliest *= sums - likeliest <= top_p.clamp(min=0)[:, None] * sums[:, -1:]
    drawn = (likeliest / torch.empty_like(likeliest).exponential_()).argmax(1, keepdim=True)
    return indices.gather(1, drawn)[:, 0]

import torch


def run(probs: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    tokens = []
    for row, k, p in zip(probs, top_k.tolist(), top_p.tolist(), strict=True):
        likeliest, indices = row.topk(k if 0 < k < len(row) else len(row))
        before = likeliest.cumsum(0) - likeliest
        kept = likeliest * (before <= max(p, 0) * likeliest.sum())
        tokens.append(indices[torch.multinomial(kept, 1)])
    return torch.cat(tokens)

"""What an integer input means, known by the name that attention and MoE libraries give it."""

import re
from typing import Literal

Role = Literal[
    "offsets",
    "pages",
    "last_page",
    "lengths",
    "tokens",
    "slots",
    "positions",
    "experts",
    "top_k",
    "longest",
]

_NAMES: dict[Role, str] = {
    "offsets": r"indptr$|^cu_seqlens",
    "pages": r"(kv|page|block)s?_(indices|index|ids|tables?)$",
    "last_page": r"last_page_lens?$",
    "lengths": r"^(seq|kv|context|cache_seq)_?lens?(_arr)?$",
    "tokens": r"^sparse_indices$",
    "slots": r"state.*_indices$",
    "positions": r"^position(s|_ids)$",
    "experts": r"^(topk_ids|expert_ids|selected_experts)$",
    "top_k": r"^top_k$",
    "longest": r"^max_(seq_?len|q_len|kv_len)(_q|_k|_kv)?$",
}


def role_of(name: str) -> Role | None:
    return next((role for role, names in _NAMES.items() if re.search(names, name)), None)

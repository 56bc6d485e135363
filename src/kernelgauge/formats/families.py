"""The kinds of operator that get inputs or a comparison of their own."""

import re
from typing import Literal

Family = Literal["sampling", "moe", "fp8_moe", "indexer", "sparse_attention", "ssm", "delta_rule"]

# By the definition's name, as FlashInfer-Bench knows them, and failing that by its op_type.
_NAMES: dict[Family, str] = {
    "sampling": "sampling_from_probs",
    "fp8_moe": "moe_fp8_block_scale",
    "indexer": "^dsa_topk_indexer",
    "sparse_attention": "^dsa_sparse_attention",
}
_OP_TYPES: dict[Family, str] = {
    "sampling": "^sampling$",
    "moe": "^moe$",
    "ssm": "mamba|ssm",
    "delta_rule": "^(gdn|kda)$",
}


def family_of(name: str, op_type: str) -> Family | None:
    for text, patterns in ((name, _NAMES), (op_type, _OP_TYPES)):
        for family, pattern in patterns.items():
            if re.search(pattern, text):
                return family
    return None

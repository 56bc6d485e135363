"""The starter dataset's operators, with the shapes of Llama 3.1 8B."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Operator:
    """Tensors are written as "dtype axis axis ..."; a dtype alone is a Python scalar."""

    folder: str
    """Beside this file. It has the reference, and the sources of each solution."""
    name: str
    op_type: str
    constants: Mapping[str, int]
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    small: Sequence[int]
    large: Sequence[int]
    """Sizes of the batch axis: `small` for any machine, `large` for a GPU."""


_TOKENS = "bfloat16 batch_size hidden_size"
_HEADS = "bfloat16 batch_size num_qo_heads head_dim"
_CACHE = "bfloat16 num_pages page_size num_kv_heads head_dim"
OPERATORS = (
    Operator(
        "rmsnorm",
        "rmsnorm_h4096",
        "rmsnorm",
        {"hidden_size": 4096},
        {"hidden_states": _TOKENS, "weight": "bfloat16 hidden_size"},
        {"output": _TOKENS},
        small=(1, 64),
        large=(8192,),
    ),
    Operator(
        "fused_add_rmsnorm",
        "fused_add_rmsnorm_h4096",
        "rmsnorm",
        {"hidden_size": 4096},
        {"hidden_states": _TOKENS, "residual": _TOKENS, "weight": "bfloat16 hidden_size"},
        {"output": _TOKENS},
        small=(1, 64),
        large=(8192,),
    ),
    Operator(
        "silu_and_mul",
        "silu_and_mul_i14336",
        "activation",
        {"gate_up_size": 28672, "intermediate_size": 14336},
        {"gate_up": "bfloat16 batch_size gate_up_size"},
        {"output": "bfloat16 batch_size intermediate_size"},
        small=(1, 16),
        large=(2048,),
    ),
    Operator(
        "gemm",
        "gemm_n1024_k4096",
        "gemm",
        {"N": 1024, "K": 4096},
        {"A": "float16 M K", "B": "float16 N K"},
        {"C": "float16 M N"},
        small=(4,),
        large=(256, 8192),
    ),
    Operator(
        "fp8_gemm",
        "gemm_fp8_n1024_k4096",
        "gemm",
        {"N": 1024, "K": 4096},
        {
            "A": "float8_e4m3fn M K",
            "A_scale": "float32 M",
            "B": "float8_e4m3fn N K",
            "B_scale": "float32 N",
        },
        {"C": "bfloat16 M N"},
        small=(4,),
        large=(8192,),
    ),
    Operator(
        "sampling",
        "top_k_top_p_sampling_from_probs_v128256",
        "sampling",
        {"vocab_size": 128256},
        {
            "probs": "float32 batch_size vocab_size",
            "top_k": "int32 batch_size",
            "top_p": "float32 batch_size",
        },
        {"samples": "int64 batch_size"},
        small=(1,),
        large=(64,),
    ),
    Operator(
        "gqa_paged_decode",
        "gqa_paged_decode_h32_kv8_d128_ps1",
        "gqa_paged",
        {"num_qo_heads": 32, "num_kv_heads": 8, "head_dim": 128, "page_size": 1},
        {
            "q": _HEADS,
            "k_cache": _CACHE,
            "v_cache": _CACHE,
            "kv_indptr": "int32 len_indptr",
            "kv_indices": "int32 num_kv_indices",
            "sm_scale": "float32",
        },
        {"output": _HEADS, "lse": "float32 batch_size num_qo_heads"},
        small=(2,),
        large=(32,),
    ),
)

"""Puts the starter dataset together, with the shapes of Llama 3.1 8B."""

import ast
import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy
import safetensors.numpy

from kernelgauge.dataset.blobs import write_blob
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.dataset.writing import write_definition, write_solution
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, Solution, Trace, Workload

SLOW_TO_BUILD = ("silu_and_mul_cuda_torch",)
"""The first torch extension on a machine takes longer than all of the demo."""

_Sizes = Mapping[str, int]
_MAIN = {"py": "main.py", "cpp": "main.cpp", "cu": "kernel.cu"}
_LANGUAGES = {"triton_kernel": "triton", "cpp": "cpp"} | dict.fromkeys(
    ("cuda", "cuda_torch", "cublas"), "cuda"
)


@dataclass(frozen=True)
class _Operator:
    """Tensors are written as "dtype axis axis ..."; a dtype alone is a Python scalar."""

    folder: str
    name: str
    op_type: str
    constants: _Sizes
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    small: Sequence[int]
    large: Sequence[int]
    """Sizes of the batch axis: `small` for any machine, `large` for a GPU."""


_TOKENS = "bfloat16 batch_size hidden_size"
_HEADS = "bfloat16 batch_size num_qo_heads head_dim"
_CACHE = "bfloat16 num_pages page_size num_kv_heads head_dim"
_OPERATORS = (
    _Operator(
        "rmsnorm",
        "rmsnorm_h4096",
        "rmsnorm",
        {"hidden_size": 4096},
        {"hidden_states": _TOKENS, "weight": "bfloat16 hidden_size"},
        {"output": _TOKENS},
        small=(1, 64),
        large=(8192,),
    ),
    _Operator(
        "fused_add_rmsnorm",
        "fused_add_rmsnorm_h4096",
        "rmsnorm",
        {"hidden_size": 4096},
        {"hidden_states": _TOKENS, "residual": _TOKENS, "weight": "bfloat16 hidden_size"},
        {"output": _TOKENS},
        small=(1, 64),
        large=(8192,),
    ),
    _Operator(
        "silu_and_mul",
        "silu_and_mul_i14336",
        "activation",
        {"gate_up_size": 28672, "intermediate_size": 14336},
        {"gate_up": "bfloat16 batch_size gate_up_size"},
        {"output": "bfloat16 batch_size intermediate_size"},
        small=(1, 16),
        large=(2048,),
    ),
    _Operator(
        "gemm",
        "gemm_n1024_k4096",
        "gemm",
        {"N": 1024, "K": 4096},
        {"A": "float16 M K", "B": "float16 N K"},
        {"C": "float16 M N"},
        small=(4,),
        large=(256, 8192),
    ),
    _Operator(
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
    _Operator(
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
    _Operator(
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


def write_starter(root: Path, large: bool) -> None:
    """Write the dataset into a new or empty folder; `large` adds the sizes that need a GPU."""
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise InputError(f'{root}: is not empty; name a new folder, or use "kernelgauge run" on it')
    for operator in _OPERATORS:
        folder = files(__package__) / operator.folder
        by_kind: dict[str, dict[str, str]] = {}
        for file in sorted(folder.iterdir(), key=lambda file: file.name):
            kind, _, suffix = file.name.partition(".")
            if suffix in _MAIN:
                by_kind.setdefault(kind, {})[_MAIN[suffix]] = file.read_text(encoding="utf-8")
        reference, about = (by_kind.pop(kind)["main.py"] for kind in ("reference", "__init__"))
        definition = _definition(operator, reference, about)
        write_definition(root, definition)
        for kind, sources in by_kind.items():
            write_solution(root, definition, _solution(operator, kind, sources))
        sizes = [*operator.small, *operator.large] if large else operator.small
        TraceSet(root, {definition.name: definition}).add_workload_traces(
            Trace(definition=definition.name, workload=_workload(root, definition, size))
            for size in sizes
        )


def _definition(operator: _Operator, reference: str, about: str) -> Definition:
    axes: dict[str, object] = {}
    tensors: dict[str, dict[str, object]] = {"inputs": {}, "outputs": {}}
    for group, specs in (("inputs", operator.inputs), ("outputs", operator.outputs)):
        for name, spec in specs.items():
            dtype, *shape = spec.split()
            tensors[group][name] = {"shape": shape or None, "dtype": dtype}
            for axis in shape:
                size = operator.constants.get(axis)
                axes[axis] = {"type": "var"} if size is None else {"type": "const", "value": size}
    return Definition.model_validate(
        {
            "name": operator.name,
            "op_type": operator.op_type,
            "description": _summary(about),
            "tags": ["model:llama-3.1-8b"],
            "axes": axes,
            "reference": reference,
            **tensors,
        }
    )


def _solution(operator: _Operator, kind: str, sources: dict[str, str]) -> Solution:
    entry, language = next(iter(sources)), _LANGUAGES.get(kind, "python")
    spec = {
        "language": language,
        "target_hardware": {"python": ["cuda", "cpu"], "cpp": ["cpu"]}.get(language, ["cuda"]),
        "entry_point": f"{entry}::run",
        "destination_passing_style": language != "python" and kind != "cuda_torch",
        "binding": "torch" if kind == "cuda_torch" else None,
        "dependencies": ["cublas"] * (kind == "cublas"),
    }
    return Solution.model_validate(
        {
            "name": f"{operator.folder}_{kind.removesuffix('_kernel')}",
            "definition": operator.name,
            "author": "baseline" if kind == "pytorch" else "kernelgauge",
            "description": _summary(sources[entry]),
            "spec": spec,
            "sources": [{"path": path, "content": text} for path, text in sources.items()],
        }
    )


def _workload(root: Path, definition: Definition, batch: int) -> Workload:
    uuid, axes = f"{definition.name}-{batch}", {definition.var_axes[0]: batch}
    inputs: dict[str, object] = {name: {"type": "random"} for name in definition.inputs}
    if "kv_indptr" in inputs:
        tables = _page_tables(batch)
        path = write_blob(root, definition, uuid, safetensors.numpy.save(tables))
        used = len(tables["kv_indices"])
        axes |= {"num_pages": 2 * used, "len_indptr": batch + 1, "num_kv_indices": used}
        inputs |= {n: {"type": "safetensors", "path": path, "tensor_key": n} for n in tables}
        inputs["sm_scale"] = {"type": "scalar", "value": definition.const_axes["head_dim"] ** -0.5}
    return Workload.model_validate({"uuid": uuid, "axes": axes, "inputs": inputs})


def _page_tables(batch: int) -> dict[str, "numpy.typing.NDArray[numpy.int32]"]:
    """Sequences of uneven length, scattered over a cache that is half full."""
    chooser = random.Random(batch)
    lengths = [chooser.randint(16, min(1024, 64 * batch)) for _ in range(batch)]
    pages = chooser.sample(range(2 * sum(lengths)), sum(lengths))
    return {
        "kv_indptr": numpy.array([0, *itertools.accumulate(lengths)], dtype=numpy.int32),
        "kv_indices": numpy.array(pages, dtype=numpy.int32),
    }


def _summary(source: str) -> str | None:
    if source.startswith("//"):
        comment = itertools.takewhile(lambda line: line.startswith("//"), source.splitlines())
        return " ".join(line.removeprefix("// ") for line in comment)
    return ast.get_docstring(ast.parse(source))

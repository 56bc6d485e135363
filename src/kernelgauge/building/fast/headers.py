"""Which headers each half includes, and whether its macros then mean what they ordinarily do."""

import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelgauge.building.fast.flags import Flags
from kernelgauge.building.fast.steps import INCLUDE, Steps, made, our_headers
from kernelgauge.building.fast.tokens import OPENS_CONDITION, Declined, Token, is_guard

EXTENSION = ("torch/extension.h", "torch/torch.h")
WITH_TENSORS = (*EXTENSION, "torch/types.h", "torch/all.h")
"""These include all of torch/types.h, so it can be precompiled for them."""
LIGHT, CUDA_HOST = "kernelgauge_light.h", "kernelgauge_cuda.h"

# Torch's .cuh files and ATen/native add device functions, and so are not among these.
BINDING = re.compile(r"(torch|c10|pybind11|tvm/ffi|dlpack|ATen(?!/native))/[\w/]+\.h")
DEVICE_ONLY = re.compile(
    r"(cooperative_groups|cub|cuda)/[\w/.]+"
    r"|(cooperative_groups|mma|cuda_pipeline\w*|cuda_awbarrier\w*|curand_kernel|sm_\d+_\w+"
    r"|device_launch_parameters|device_functions|device_atomic_functions)\.h"
)
ON_BOTH_SIDES = re.compile(
    r"[a-z_]+|(assert|float|inttypes|limits|math|stdbool|stddef|stdint|stdio|stdlib|string|time"
    r"|unistd|sys/time|omp|cuda|cuda_runtime|cuda_runtime_api|cuda_fp\d+|cuda_bf16|cudaTypedefs"
    r"|cuda_profiler_api|math_constants|vector_types|vector_functions|driver_types|cuComplex"
    r"|cublas|cublas_v2|cublasLt|cudnn|cufft|curand|cusparse|cusolverDn)\.h"
)
_CPP_LIBRARY = re.compile(r"(?!c(assert|float|limits|math|std|string|time))[a-z_]+")

_NUMBER_FORMATS = {"cuda_fp16.h": "[hH]alf", "cuda_bf16.h": "[bB][fF]loat16", "cuda_fp8.h": "_fp8"}
_TORCH_NUMBERS = r"\b(Half|BFloat16)\b"
_INDIRECT = {
    **dict.fromkeys(("cassert", "cfloat", "climits", "cstdint", "cstdio", "cstring"), ""),
    **dict.fromkeys(("limits", "type_traits", "utility"), r"\bstd\b"),
    "algorithm": r"^(?=.*\bstd\b).*\b(min|max|minmax|clamp|copy|fill|sort|(low|upp)er_bound)\b",
    **{name: rf"^(?=.*\bstd\b).*\b{name}\b" for name in ("array", "tuple", "complex")},
    "functional": r"^(?=.*\bstd\b).*\b(plus|minus|multiplies|less|greater)\b",
    **_NUMBER_FORMATS,
    **{f"c10/util/{name}.h": _TORCH_NUMBERS for name in ("Half", "BFloat16", "BFloat16-math")},
    "ATen/core/TensorAccessor.h": "PackedTensorAccessor",
    "ATen/AccumulateType.h": r"\bacc_type\b",
    "ATen/OpMathType.h": r"\bopmath_type\b",
}
"""Headers that device code gets through the binding's, each with the names that need it."""
# These differ between the compilers by design.
_QUALIFIERS = {"__host__", "__device__", "__forceinline__", "__noinline__", "__align__"}
_EXPECTED = _QUALIFIERS | {"__CUDA_ARCH__", "PYBIND11_MODULE"}


class Survey(NamedTuple):
    """What including some headers brings."""

    macros: dict[str, int]
    """A checksum of each one's definition."""
    indirect: list[str]


def survey(headers: Iterable[str], flags: Flags, on_device: bool, steps: Steps) -> Survey:
    text = includes(sorted(set(headers), key=lambda name: (name != CUDA_HOST, name)))

    def make(folder: Path) -> None:
        (folder / "headers").write_text(text)
        asking = ["-Xcompiler", "-dM,-H"] if on_device else ["-dM", "-H"]
        command = [*flags.for_headers(on_device), f"-I{INCLUDE}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
        files = steps.run([*command, "-w", "-E", *asking, "headers", "-o", "macros"], folder)
        defined = re.findall(rb"^#define (\w+)(.*)", (folder / "macros").read_bytes(), re.MULTILINE)
        macros = {name.decode(): zlib.crc32(meaning) for name, meaning in defined}
        indirect = [name for name in _INDIRECT if f"/{name}\n" in files]
        (folder / "macros").unlink()
        (folder / "survey.json").write_text(json.dumps([macros, indirect]))

    compilers = [flags.host_compiler.release, flags.nvcc and flags.nvcc.version, on_device]
    folder = made("headers", [text, flags.standard, compilers, [*_INDIRECT], our_headers()], make)
    return Survey(*json.loads((folder / "survey.json").read_bytes()))


def includes(headers: Iterable[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in headers)


def headers_in(tokens: Iterable[Token]) -> list[str]:
    return list(dict.fromkeys(token.header for token in tokens if token.header))


def binding_headers(tokens: Sequence[Token]) -> list[str]:
    """Raises Declined if what they declare may depend on the code around them."""
    found: list[str] = []
    conditions: list[bool] = []
    macro = None
    for at, token in enumerate(tokens):
        if token.directive in OPENS_CONDITION:
            conditions.append(not is_guard(tokens, at + 1))
        elif token.directive == "endif":
            del conditions[-1:]
        elif token.directive in ("define", "undef") and not is_guard(tokens, at):
            macro = macro or token.words[1:2]
        elif BINDING.fullmatch(token.header) and token.header not in found:
            if any(conditions):
                raise Declined(f"{token.header} is included under a condition")
            if macro:
                raise Declined(f"the macro {macro[0].text} is set before {token.header}")
            found.append(token.header)
    return found


def for_device(tokens: Sequence[Token], words: Collection[str], real: Survey) -> list[Token]:
    """With the binding's headers replaced by those few of their own that the code needs."""
    names = " ".join(sorted(set(words)))
    needed = [name for name in real.indirect if re.search(_INDIRECT[name], names)]
    text = includes(needed)
    if any(map(BINDING.fullmatch, needed)):
        text += "namespace torch { using namespace at; }\n"
    kept = (t for t in tokens if "std" in words or not _CPP_LIBRARY.fullmatch(t.header))
    return _in_place_of_binding(kept, text)


def number_formats(words: Collection[str], real: Callable[[], Survey]) -> list[str]:
    """The headers of 16-bit and 8-bit floats that torch includes for nvcc alone."""
    names = " ".join(set(words))
    wanted = [name for name, sign in _NUMBER_FORMATS.items() if re.search(sign, names)]
    return [name for name in wanted if name in real().indirect]


def always_on_device(real: Survey) -> list[str]:
    return [name for name in real.indirect if not _INDIRECT[name]]


def _in_place_of_binding(tokens: Iterable[Token], text: str) -> list[Token]:
    """The text goes where the binding's first header is, so that it sees the same macros."""
    changed = []
    for token in tokens:
        if not BINDING.fullmatch(token.header):
            changed.append(token)
        elif text:
            changed.append(token.replaced(f"\n{text}"))
            text = ""
    return changed


def differing_macros(words: Iterable[str], real: Survey, ours: Survey) -> set[str]:
    named = set(words) - _EXPECTED
    return {name for name in named if real.macros.get(name) != ours.macros.get(name)}

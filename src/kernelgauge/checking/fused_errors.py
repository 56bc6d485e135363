"""The default rule's errors on a GPU, by two launches and one read-back for a whole batch.

Torch's operators take twenty launches, and move twelve times the bytes. They remain for other
types and layouts, and wherever NVRTC is missing.
"""

import array
import functools
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import torch

from kernelgauge.checking.pieces import row_width
from kernelgauge.checking.rules import EPSILON
from kernelgauge.timing.driver import Kernel, check, cuda, on_gpu

_WORD_BYTES, _SEGMENT_WORDS = 8, 512
_WARP, _WARPS_IN_BLOCK, _MOST_BLOCKS = 32, 8, 2048
_TOTALS = 6
_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def suits_kernel(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    """Both lists have one tensor per call."""
    first = found[0]
    if not (first.is_cuda and first.dtype in _TYPES and first.numel()):
        return False
    form, row_bytes = _form(first), row_width(first.shape) * first.itemsize
    return (
        row_bytes >= _WARP * _WORD_BYTES // 2  # or most of each warp would be idle
        and row_bytes % _WORD_BYTES == 0
        and all(_form(t) == form and _is_dense_and_aligned(t) for t in (*found, *expected))
        and _module(first.device.index, first.dtype) is not None
    )


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.get_device()


def _is_dense_and_aligned(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_neg() or tensor.data_ptr() % _WORD_BYTES)


def fused_errors(
    found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], least: float
) -> list[list[float]]:
    """For each call: the first four fields of Errors, and the largest expected size.

    The tensors must suit the kernel. No rms counts as less than `least`.
    """
    first, calls = found[0], len(found)
    gpu, count, width = first.device.index, first.numel(), row_width(first.shape)
    rows, row_words = count // width, width * first.itemsize // _WORD_BYTES
    warps = rows * -(-row_words // _SEGMENT_WORDS)
    blocks = min(-(-warps // _WARPS_IN_BLOCK), -(-_MOST_BLOCKS // calls))
    addresses = [t.data_ptr() for both in zip(found, expected, strict=True) for t in both]
    places = torch.frombuffer(array.array("q", addresses), dtype=torch.int64)
    places = places.to(first.device, non_blocking=True)
    sums = first.new_zeros(calls * (_TOTALS + rows), dtype=torch.float64)
    arguments = (
        *(places.data_ptr(), sums.data_ptr(), sums.data_ptr() + calls * _TOTALS * sums.itemsize),
        *(rows, row_words, _SEGMENT_WORDS, blocks),
    )
    module = _module(gpu, first.dtype)
    stream = cuda().CUstream(torch.cuda.current_stream(gpu).cuda_stream)
    grid = {"blocks": calls * blocks, "threads": _WARP * _WARPS_IN_BLOCK}
    with on_gpu(gpu):
        Kernel(module, "fused_errors", *arguments, EPSILON, 0, **grid)(stream)
        Kernel(module, "fused_errors", *arguments, float(least), 1, **grid)(stream)
    totals, least_norm = sums[: calls * _TOTALS].view(calls, _TOTALS), least * math.sqrt(count)
    return [
        [gap, relative, element, math.sqrt(gap_squares) / max(math.sqrt(squares), least_norm), peak]
        if math.isfinite(squares)
        else [math.nan] * 5
        for squares, gap_squares, peak, gap, relative, element in totals.tolist()
    ]


def compiled(dtype: torch.dtype, architecture: str) -> bytes | None:
    """None if NVRTC is missing, or too old for this GPU."""
    source = files(__package__).joinpath("fused_errors.cu").read_bytes()
    options = [f"-arch={architecture}", f"-DBITS={8 * dtype.itemsize}"]
    options.append(f"-DIS_BRAIN={int(dtype is torch.bfloat16)}")
    try:
        from cuda.bindings import nvrtc

        _, program = nvrtc.nvrtcCreateProgram(source, b"fused_errors.cu", 0, [], [])
    except (ImportError, RuntimeError):
        return None
    (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
    image = b" " * (0 if failure else nvrtc.nvrtcGetCUBINSize(program)[1])
    if image:
        nvrtc.nvrtcGetCUBIN(program, image)
    nvrtc.nvrtcDestroyProgram(program)
    return image or None


@functools.cache
def _module(gpu: int, dtype: torch.dtype) -> Any:
    image = compiled(dtype, "sm_{}{}".format(*torch.cuda.get_device_capability(gpu)))
    with on_gpu(gpu):
        return image and check(cuda().cuModuleLoadData(image))

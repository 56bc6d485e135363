"""Compares two recorded arrays or numbers, by the judge's default rule."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from kernelgauge.checking.comparison import errors_of
from kernelgauge.checking.default_rule import default_rule
from kernelgauge.checking.explaining import explain
from kernelgauge.checking.rules import roundoff_of
from kernelgauge.formats import DType
from kernelgauge.formats.record import Precision
from kernelgauge.pytest_plugin.cells import Contents
from kernelgauge.pytest_plugin.records import Value

_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_NEAREST = {"float8_e4m3fnuz": "float8_e4m3fn", "float8_e5m2fnuz": "float8_e5m2"}
_KNOWN = {dtype.value: dtype for dtype in DType}


class Side(NamedTuple):
    value: Value
    load: Callable[[str], bytearray]
    is_partial: bool
    """The call wrote only some elements: those of the value's mask, or without one, none."""


def difference(
    old: Side, new: Side, leaves: Iterable[Value | Contents], precision: Precision | None
) -> str | None:
    """The words that follow the value's name, or None if it is the same within rounding.

    `leaves` are all of the call's values. The narrowest floats among them set the limits, for
    Python's floats too, which may hold what an array computed.
    """
    with torch.device("cpu"), torch.no_grad():
        expected, found = _tensor(old), _tensor(new)
        if old.is_partial and new.is_partial:
            # What neither run wrote may be garbage, and must not set the scale either.
            written = (_mask(old) | _mask(new)).view(-1, 1)
            expected, found = (_masked(each, written) for each in (expected, found))
        dtypes = [_dtype(leaf.dtype) for leaf in (*leaves, new.value) if leaf.dtype]
        rule = default_rule(roundoff_of(dtypes, precision), _dtype(new.value.dtype))
        (errors,) = errors_of(found[None], expected[None], rule)
        if errors.within(rule):
            return None
        words = explain(found, expected, rule, errors, 0.0)
    return words.replace("--precision", "--gauge-precision")


def rms(value: Value, load: Callable[[str], bytearray]) -> float:
    return float(_tensor(Side(value, load, False)).double().square().mean().sqrt())


def _dtype(name: str | None) -> DType:
    name = _PARTS.get(name or "") or _NEAREST.get(name or "") or name
    return _KNOWN.get(name or "", DType.UINT8)


def _tensor(side: Side) -> torch.Tensor:
    """Complex numbers as pairs, and types that torch can't compute with as their bytes."""
    value, shape = side.value, side.value.shape or ()
    if value.digest is None:
        return torch.tensor(float(value.text), dtype=torch.float64)
    data = torch.frombuffer(side.load(value.digest), dtype=torch.uint8)
    name = value.dtype or ""
    if name in _PARTS:
        return data.view(getattr(torch, _PARTS[name])).view(*shape, 2)
    if name in (*_KNOWN, *_NEAREST, "uint16", "uint32", "uint64") and hasattr(torch, name):
        return data.view(getattr(torch, name)).view(shape)
    return data.view(*shape, -1)


def _mask(side: Side) -> torch.Tensor:
    if side.value.written is None:
        return torch.tensor(False)
    return torch.frombuffer(side.load(side.value.written), dtype=torch.bool)


def _masked(tensor: torch.Tensor, written: torch.Tensor) -> torch.Tensor:
    """With zeros for the rest. Done on bytes, which works for every type."""
    data = tensor.reshape(-1).view(torch.uint8).view(len(written), -1) * written
    return data.view(-1).view(tensor.dtype).view(tensor.shape)

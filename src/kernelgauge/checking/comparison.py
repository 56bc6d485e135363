"""The one comparison. Tensors come stacked, a call per row, so that many calls cost one pass."""

import math
from dataclasses import astuple, dataclass, replace

import torch

from kernelgauge.checking import pieces
from kernelgauge.checking.row_errors import row_errors, suits_kernel
from kernelgauge.checking.rules import USUAL_SHARE, Rule, Scaled, Tolerance

# A mask's value is at least this large, and this many times larger than any other.
_LEAST_MASK, _MASK_GAP = 9e3, 64
_LEAST_SQUARABLE = 1e-15  # in float32
_EPSILON = 1e-8  # in FlashInfer-Bench's relative error
_ONLY_ZEROS = "an output of zeros only"
# Outliers are noise if they are this rare, this near the others' rms and this near the limit.
_OUTLIER_SHARE, _OUTLIER_RMS, _OUTLIER_CAP = 1e-5, 20, 3
_COARSE = 0.1  # limits from here up are for quantised values, whose errors are bounded

_Columns = list[torch.Tensor]
"""For each call: the first four fields of Errors, and the largest expected size."""


@dataclass(frozen=True)
class Errors:
    """How far one call's output is from the expected one."""

    absolute: float = 0.0
    relative: float = 0.0
    element: float = 0.0
    """The largest error as a share of `|expected| + rms`; infinite for an inexact integer."""
    l2: float = 0.0
    unmatched: float = 0.0
    """The share of elements outside a Tolerance, or outside the usual limit."""
    objection: str | None = None
    """What a Tolerance rejects whatever the share."""

    def within(self, rule: Rule) -> bool:
        if isinstance(rule, Scaled):
            is_near = self.element <= rule.element and self.l2 <= rule.l2
            return is_near and 1 - self.unmatched >= USUAL_SHARE
        return self.objection is None and 1 - self.unmatched >= rule.matched_ratio


def typical_rms(expected: torch.Tensor) -> float:
    """The median over calls of an output's rms. One call's may be near zero by chance."""
    if not expected.is_floating_point() or not expected.numel():
        return 0.0
    values = _rows(expected).flatten(1)
    counted = _ordinary(values)
    squares = values.where(counted, 0).double().square().sum(1) / counted.sum(1).clamp(min=1)
    return math.sqrt(float(squares.median()))


def rms_in_pieces(expected: torch.Tensor, device: torch.device) -> float:
    """Of one call's very large output, whose pieces are each measured against the whole."""
    parts = [typical_rms(p.of(expected, device)[None]) for p in pieces.pieces_of(expected.shape)]
    return math.hypot(*parts) / math.sqrt(len(parts))


def errors_of(
    found: torch.Tensor, expected: torch.Tensor, rule: Rule, least_rms: float = 0.0
) -> list[Errors]:
    elements = expected[0].numel()
    if not elements:
        return [Errors()] * len(expected)
    if len(pieces.pieces_of(found.shape[1:])) > 1:
        return [_in_pieces(*call, rule, least_rms) for call in zip(found, expected, strict=True)]
    step, expected = max(1, pieces.ELEMENTS_AT_ONCE // elements), expected.to(found.device)
    errors = []
    for got, wanted in zip(found.split(step), expected.split(step), strict=True):
        if isinstance(rule, Tolerance):
            errors += _by_tolerance(got, wanted, rule)
        elif not wanted.is_floating_point():
            errors += _exactly(got, wanted)
        else:
            scaled = _scaled(got, wanted, least_rms) or _scaled_with_care(got, wanted, least_rms)
            if rule.usual is not None:
                gaps, scale, _ = _gaps_and_scale(got, wanted, least_rms)
                counts = (gaps > rule.usual * scale).flatten(1).sum(1).tolist()
                scaled = [
                    replace(e, unmatched=n / elements) for e, n in zip(scaled, counts, strict=True)
                ]
            errors += scaled
    return errors


def element_errors(
    found: torch.Tensor, expected: torch.Tensor, rule: Rule, least_rms: float = 0.0
) -> torch.Tensor:
    """Each element's error as a multiple of its limit, so that above 1 is wrong."""
    if isinstance(rule, Tolerance):
        got, wanted = _as_floats(found, expected, rule)
        wrong = _outside(got, wanted, rule)
        if rule.name != "kernelbench":
            wrong |= ~got.isfinite()
        return (2 + (got - wanted).abs().nan_to_num(math.inf, math.inf)).where(wrong, 0)
    if not expected.is_floating_point():
        return 2.0 * (_integers(found) != _integers(expected))
    gaps, scale, _ = _gaps_and_scale(found, expected, least_rms)
    return (gaps / scale / rule.element).view(expected.shape)


def is_tail_of_noise(
    found: torch.Tensor, expected: torch.Tensor, rule: Scaled, errors: Errors, least_rms: float
) -> bool:
    """Whether one call's few elements over the limit are only the largest of its even errors."""
    if not (errors.l2 <= rule.l2 and errors.element <= _OUTLIER_CAP * rule.element):
        return False
    if rule.element >= _COARSE:
        return False
    excess = element_errors(found[None], expected[None], rule, least_rms).flatten()
    is_outlier = excess > 1
    noise = float(excess.masked_fill_(is_outlier, 0).square_().mean().sqrt()) * rule.element
    is_rare = int(is_outlier.sum()) <= max(2, _OUTLIER_SHARE * len(excess))
    return is_rare and errors.element <= _OUTLIER_RMS * noise


def _in_pieces(found: torch.Tensor, expected: torch.Tensor, rule: Rule, least_rms: float) -> Errors:
    cut = pieces.pieces_of(found.shape)
    parts = [errors_of(p.of(found)[None], p.of(expected)[None], rule, least_rms)[0] for p in cut]
    objections = [part.objection for part in parts if part.objection]
    if _ONLY_ZEROS in objections and found.any():
        objections = [words for words in objections if words != _ONLY_ZEROS]
    largest = torch.tensor([astuple(part)[:4] for part in parts], dtype=torch.float64).amax(0)
    counts = [round(e.unmatched * (p.end - p.start)) for e, p in zip(parts, cut, strict=True)]
    unmatched = sum(counts) / found.numel()
    return replace(
        Errors(*largest.tolist()), unmatched=unmatched, objection=next(iter(objections), None)
    )


def _scaled(found: torch.Tensor, expected: torch.Tensor, least_rms: float) -> list[Errors] | None:
    """The usual case, in few passes over memory. None for extreme or non-finite values."""
    columns_of = _columns_by_kernel if suits_kernel(found, expected) else _columns_by_torch
    rows = torch.stack(columns_of(found, expected, _least_scale(found, least_rms)), dim=1).tolist()
    if all(math.isfinite(sum(row)) and _LEAST_SQUARABLE < row[4] < _LEAST_MASK for row in rows):
        return [Errors(*row[:4]) for row in rows]
    return None


def _columns_by_torch(found: torch.Tensor, expected: torch.Tensor, least: float) -> _Columns:
    wanted = _rows(expected, copy=True)
    got = found.reshape(wanted.shape)
    gaps = (wanted - (got if got.itemsize > 1 else got.float())).abs_()
    floors, norms = _floors(torch.linalg.vector_norm(wanted, dim=2), wanted.shape[2], least)
    sizes = wanted.abs_()
    scale, peaks = sizes + floors[..., None], _largest(sizes)
    return [
        _largest(gaps),
        _largest(torch.div(gaps, sizes.add_(_EPSILON), out=sizes)),
        _largest(torch.div(gaps, scale, out=scale)),
        torch.linalg.vector_norm(torch.linalg.vector_norm(gaps, dim=2), dim=1) / norms,
        peaks,
    ]


def _columns_by_kernel(found: torch.Tensor, expected: torch.Tensor, least: float) -> _Columns:
    rows = row_errors(found, expected, _EPSILON)
    floors, norms = _floors(rows.norms, pieces.row_width(found.shape[1:]), least)
    return [
        _largest(rows.gaps),
        _largest(rows.shares),
        _largest(row_errors(found, expected, floors).shares),
        torch.linalg.vector_norm(rows.gap_norms, dim=1) / norms,
        _largest(rows.peaks),
    ]


def _floors(row_norms: torch.Tensor, width: int, least: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The rms that each row's errors are measured against, and the norm for each call's."""
    root_count = math.sqrt(row_norms.shape[1] * width)
    rms = (torch.linalg.vector_norm(row_norms, dim=1) / root_count).clamp_(min=least)
    return torch.maximum(row_norms / math.sqrt(width), rms[:, None]), rms * root_count


def _scaled_with_care(
    found: torch.Tensor, expected: torch.Tensor, least_rms: float
) -> list[Errors]:
    gaps, scale, norms = _gaps_and_scale(found, expected, least_rms)
    sizes = _rows(expected).abs().nan_to_num(math.inf, math.inf)
    ordinary_gaps = gaps.where(_ordinary(sizes) | gaps.isinf(), 0).flatten(1)
    columns = [
        _largest(gaps),
        _largest((gaps / (sizes + _EPSILON)).nan_to_num(math.inf, math.inf)),
        _largest(gaps / scale),
        torch.linalg.vector_norm(ordinary_gaps, dim=1, dtype=torch.float64) / norms,
    ]
    return [Errors(*row) for row in torch.stack(columns, dim=1).tolist()]


def _gaps_and_scale(
    found: torch.Tensor, expected: torch.Tensor, least_rms: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Absolute errors, what each is measured against, and each call's norm.

    A NaN or an infinity in the wrong place is an infinite error, and in the right place none.
    """
    got, wanted = _rows(found), _rows(expected)
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    gaps = (got - wanted).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
    counted = _ordinary(wanted)
    row_norms = torch.linalg.vector_norm(
        wanted.where(counted, 0), dim=2, keepdim=True, dtype=torch.float64
    )
    row_counts = counted.sum(2, keepdim=True).double()
    counts = row_counts.sum(1, keepdim=True).clamp(min=1)
    rms = torch.linalg.vector_norm(row_norms, dim=1, keepdim=True) / counts.sqrt()
    floor = rms.clamp_(min=_least_scale(found, least_rms))
    row_rms = torch.maximum(row_norms / row_counts.clamp(min=1).sqrt(), floor)
    scale = wanted.abs().nan_to_num_(0, 0).add_(row_rms.to(wanted.dtype))
    return gaps, scale, (floor * counts.sqrt()).flatten()


def _ordinary(values: torch.Tensor) -> torch.Tensor:
    """Which values set the scale: those that are finite and no stand-in for infinity.

    A mask such as -1e9 would make any error in the rest look small.
    """
    sizes = values.abs().reshape(len(values), -1)
    finite = sizes.isfinite()
    sizes.nan_to_num_(0, 0)
    peak = sizes.amax(1, keepdim=True)
    top = sizes > peak / 2
    rest = sizes.masked_fill(top, 0).amax(1, keepdim=True)
    is_mask = (peak >= _LEAST_MASK) & (rest > 0) & (rest < peak / _MASK_GAP)
    return (finite & ~(top & is_mask)).view(values.shape)


def _least_scale(found: torch.Tensor, least_rms: float) -> float:
    """Below its smallest normal number, a type's rounding error stops shrinking."""
    return max(least_rms, torch.finfo(found.dtype).smallest_normal)


def _exactly(found: torch.Tensor, expected: torch.Tensor) -> list[Errors]:
    got, wanted = _integers(found), _integers(expected)
    if torch.equal(got, wanted):
        return [Errors()] * len(wanted)
    gaps = (got.double() - wanted.double()).abs()
    columns = [_largest(gaps), _largest(gaps / (wanted.double().abs() + _EPSILON))]
    columns.append(_largest((got != wanted).double()))
    rows = torch.stack(columns, dim=1).tolist()
    return [Errors(gap, share, math.inf if wrong else 0.0) for gap, share, wrong in rows]


def _by_tolerance(found: torch.Tensor, expected: torch.Tensor, rule: Tolerance) -> list[Errors]:
    got, wanted = (t.reshape(len(t), -1) for t in _as_floats(found, expected, rule))
    gaps = (got - wanted).abs().masked_fill(got == wanted, 0)
    sizes = wanted.abs().clamp(min=rule.atol) if rule.name == "sol" else wanted.abs() + _EPSILON
    objections = {}
    if rule.name != "kernelbench":
        objections["NaN and infinity"] = ~got.isfinite().all(1)
    if rule.name == "sol":
        objections["NaN and infinity"] |= ~wanted.isfinite().all(1)
        objections[_ONLY_ZEROS] = ~got.any(1) & wanted.any(1)
    if rule.cap is not None:
        objections[f"an error above its cap of {rule.cap:g}"] = _largest(gaps) > rule.cap
    columns = [_largest(gaps), _largest(gaps / sizes), _outside(got, wanted, rule).sum(1)]
    rows = torch.stack([c.double() for c in (*columns, *objections.values())], dim=1).tolist()
    return [
        Errors(
            absolute,
            relative,
            unmatched=outside / got.shape[1],
            objection=next((text for text, on in zip(objections, flags, strict=True) if on), None),
        )
        for absolute, relative, outside, *flags in rows
    ]


def _as_floats(
    found: torch.Tensor, expected: torch.Tensor, rule: Tolerance
) -> tuple[torch.Tensor, torch.Tensor]:
    got, wanted = found.float(), expected.float()
    if not rule.allow_negative_inf:
        return got, wanted
    shared = got.isneginf() & wanted.isneginf()
    return got.masked_fill(shared, 0), wanted.masked_fill(shared, 0)


def _outside(got: torch.Tensor, wanted: torch.Tensor, rule: Tolerance) -> torch.Tensor:
    if rule.name == "kernelbench":  # its allclose takes the candidate second
        return ~torch.isclose(wanted, got, rtol=rule.rtol, atol=rule.atol)
    gaps = (got - wanted).abs()
    if rule.name == "sol":
        return ~(gaps <= rule.atol + rule.rtol * wanted.abs())
    return (gaps > rule.atol) & (gaps / (wanted.abs() + _EPSILON) > rule.rtol)


def _rows(stacked: torch.Tensor, copy: bool = False) -> torch.Tensor:
    """As [call, row, column], in float32 or wider."""
    width = pieces.row_width(stacked.shape[1:])
    dtype = torch.float64 if stacked.dtype is torch.float64 else torch.float32
    return stacked.to(dtype, copy=copy).reshape(len(stacked), -1, width)


def _integers(tensor: torch.Tensor) -> torch.Tensor:
    """Booleans as bytes, so that poison is not read as true."""
    return tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor


def _largest(stacked: torch.Tensor) -> torch.Tensor:
    return stacked.reshape(len(stacked), -1).amax(1)

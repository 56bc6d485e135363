"""The default rule: integers must be equal, and floats near, relative to `|expected| + rms`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_low

import torch

from kernelgauge.checking import pieces
from kernelgauge.checking.fused_errors import fused_errors, suits_kernel
from kernelgauge.checking.rules import (
    EPSILON,
    UNIT_ROUNDOFF,
    Errors,
    Rule,
    largest,
    roundoff_of,
    task_roundoff,
)
from kernelgauge.formats import Definition, DType, Settings
from kernelgauge.formats.definition import family
from kernelgauge.formats.dtypes import QUANTISED

USUAL_SHARE = 0.95
MOST_WIDENING = 0.25
"""No error of the reference's own widens the limit on an element by more than this."""
_STEPS = {DType.FLOAT8_E4M3FN: 2.0**-3, DType.FLOAT8_E5M2: 2.0**-2, DType.FLOAT4_E2M1: 2.0**-1}
_FLOAT32_BITS = 24
_HINTS = ((10, "tf32"), (7, "bf16"))
# A mask's value is at least this large, and this many times larger than any other.
_LEAST_MASK, _MASK_GAP = 9e3, 64
_SAMPLED = 4096
_LEAST_SQUARABLE = 1e-15  # in float32
# Outliers are noise if they are this rare, this near the others' rms and this near the limit.
_OUTLIER_SHARE, _OUTLIER_RMS, _OUTLIER_CAP = 1e-5, 20, 3
_COARSE = 0.1  # limits from here up are for quantised values, whose errors are bounded


@dataclass(frozen=True)
class Scaled(Rule):
    """The default rule. Errors are measured against `|expected| + rms`."""

    element: float
    l2: float
    usual: float | None = None
    """A tighter limit for `USUAL_SHARE` of the elements. `element` then caps the rest."""
    change_of: str | None = None
    """The input that the output is a small change of, if the limits are a share of that change."""

    @classmethod
    def for_task(
        cls, definition: Definition, settings: Settings, dtype: DType, may_use_tf32: bool
    ) -> "Scaled":
        is_quantised = any(spec.dtype in QUANTISED for spec in definition.inputs.values())
        is_experts = is_quantised and family(definition) == "moe"
        if settings.precision == "fp8" or is_experts or family(definition) == "fp8_moe":
            return cls(element=0.5, l2=0.05, usual=0.1)  # an intermediate is rounded to FP8
        roundoff = task_roundoff(definition, settings)
        if is_quantised:  # tensor cores sum such products in fewer bits than float32 has
            roundoff = max(roundoff, UNIT_ROUNDOFF[DType.BFLOAT16])
        return default_rule(max(roundoff, roundoff_of([], "tf32" if may_use_tf32 else None)), dtype)

    def errors(self, found: torch.Tensor, expected: torch.Tensor, least_rms: float) -> list[Errors]:
        if not expected.is_floating_point():
            return _exactly(found, expected)
        given = found, expected, least_rms
        errors = _scaled(*given) or _scaled_with_care(*given)
        if self.usual is None:
            return errors
        gaps, scale, _ = _gaps_and_scale(*given)
        counts, size = (gaps > self.usual * scale).flatten(1).sum(1).tolist(), expected[0].numel()
        return [replace(e, unmatched=n / size) for e, n in zip(errors, counts, strict=True)]

    def errors_at_once(
        self, found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], least_rms: float
    ) -> list[Errors | None]:
        # A piece that starts inside a row may lack the alignment that the fused kernel needs.
        has_whole_rows = pieces.row_width(found[0].shape) <= pieces.ELEMENTS_AT_ONCE
        if not (self.usual is None and has_whole_rows and suits_kernel(found, expected)):
            return super().errors_at_once(found, expected, least_rms)
        by_piece = []
        for piece in pieces.pieces_of(found[0].shape):
            got, wanted = [*map(piece.of, found)], [*map(piece.of, expected)]
            rows = fused_errors(got, wanted, _least_scale(found[0], least_rms))
            by_piece.append(map(_errors_unless_extreme, rows, wanted))
        return [*map(_max_over_pieces, *by_piece)]

    def excess(
        self, found: torch.Tensor, expected: torch.Tensor, least_rms: float = 0.0
    ) -> torch.Tensor:
        if not expected.is_floating_point():
            return 2.0 * (integers(found) != integers(expected))
        gaps, scale, _ = _gaps_and_scale(found, expected, least_rms)
        return (gaps / scale / self.element).view(expected.shape)

    def accepts(self, errors: Errors) -> bool:
        is_near = errors.element <= self.element and errors.l2 <= self.l2
        return is_near and 1 - errors.unmatched >= USUAL_SHARE

    def notes(self, errors: Errors, dtype: torch.dtype, wrong: int) -> list[str]:
        if not dtype.is_floating_point:
            return []
        notes = []
        if self.usual is not None and 1 - errors.unmatched < USUAL_SHARE:
            notes.append(f"{errors.unmatched:.1%} of values are off by more than {self.usual:.0%}")
        elif not wrong:
            notes.append(f"relative L2 error {errors.l2:.2g} is over the limit of {self.l2:.2g}")
        if self.change_of:
            notes.append(f'it is judged by its small change from "{self.change_of}"')
        elif dtype is torch.float32:
            notes += _precision_reached(errors, self)
        return notes

    def figures(self) -> tuple[str, ...]:
        return ("max_scaled_error", "max_l2_error", *(super().figures() if self.usual else ()))

    def widened(self, element: float, l2: float) -> "Scaled":
        """Two results that are each this far from the truth can be twice as far apart."""
        wider = self.element + min(2 * element, MOST_WIDENING)
        return replace(self, element=wider, l2=self.l2 + 2 * l2)

    def for_change(self, name: str, element: float, l2: float, roundoff: float) -> "Scaled":
        """For an output that is this far from the input `name`: a share of that, and rounding."""
        element = min(self.element, element / 4 + 32 * roundoff)
        l2 = min(self.l2, l2 / 10 + 8 * roundoff)
        if (element, l2) == (self.element, self.l2):
            return self
        return replace(self, element=element, l2=l2, change_of=name)


def default_rule(roundoff: float, dtype: DType) -> Scaled:
    rule = Scaled(element=max(8 * roundoff, 1e-4), l2=max(3 * roundoff, 2e-5))
    if roundoff == UNIT_ROUNDOFF[DType.FLOAT64]:
        rule = Scaled(element=1e-9, l2=2e-10)
    if step := _STEPS.get(dtype):
        # A value near a rounding boundary may land one step away, but few values do.
        rule = Scaled(max(rule.element, step), max(rule.l2, step / 4))
    return rule


def typical_rms(expected: torch.Tensor) -> float:
    """The median over calls of an output's rms. One call's may be near zero by chance."""
    if not expected.is_floating_point() or not expected.numel():
        return 0.0
    values = _rows(expected).flatten(1)
    norms = torch.linalg.vector_norm(values, dim=1, dtype=torch.float64).tolist()
    if float(values.abs().max()) < _LEAST_MASK:  # so all are ordinary
        return float(median_low(norms)) / math.sqrt(values.shape[1])
    counted = _ordinary(values)
    squares = values.where(counted, 0).double().square().sum(1) / counted.sum(1).clamp(min=1)
    return math.sqrt(float(squares.median()))


def rms_in_pieces(expected: torch.Tensor, device: torch.device) -> float:
    """Of one call's very large output, whose pieces are each measured against the whole."""
    parts = [typical_rms(p.of(expected, device)[None]) for p in pieces.pieces_of(expected.shape)]
    return math.hypot(*parts) / math.sqrt(len(parts))


def is_tail_of_noise(
    found: torch.Tensor, expected: torch.Tensor, rule: Scaled, errors: Errors, least_rms: float
) -> bool:
    """Whether one call's few elements over the limit are only the largest of its even errors."""
    if not (errors.l2 <= rule.l2 and errors.element <= _OUTLIER_CAP * rule.element):
        return False
    if rule.element >= _COARSE:
        return False
    excess = rule.excess(found[None], expected[None], least_rms).flatten()
    is_outlier = excess > 1
    noise = float(excess.masked_fill_(is_outlier, 0).square_().mean().sqrt()) * rule.element
    is_rare = int(is_outlier.sum()) <= max(2, _OUTLIER_SHARE * len(excess))
    return is_rare and errors.element <= _OUTLIER_RMS * noise


def _precision_reached(errors: Errors, rule: Scaled) -> list[str]:
    """Errors that are small and spread evenly are those of a narrower type."""
    if not 0 < errors.l2 < 0.02 or errors.element > 20 * errors.l2:
        return []
    bits = math.floor(-math.log2(errors.l2)) - 1  # rounding errs by about half its bound
    flag = next((flag for least, flag in _HINTS if bits >= least and rule.l2 < 2.0**-least), None)
    hint = f" (--precision {flag} accepts that)" if flag else ""
    return [f"reaches about {bits} bits of float32's {_FLOAT32_BITS}{hint}"]


def _exactly(found: torch.Tensor, expected: torch.Tensor) -> list[Errors]:
    got, wanted = integers(found), integers(expected)
    if torch.equal(got, wanted):
        return [Errors()] * len(wanted)
    gaps = (got.double() - wanted.double()).abs()
    columns = [largest(gaps), largest(gaps / (wanted.double().abs() + EPSILON))]
    columns.append(largest((got != wanted).double()))
    rows = torch.stack(columns, dim=1).tolist()
    return [Errors(gap, share, math.inf if wrong else 0.0) for gap, share, wrong in rows]


def integers(tensor: torch.Tensor) -> torch.Tensor:
    """Booleans as bytes, so that poison is not read as true."""
    return tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor


def _scaled(found: torch.Tensor, expected: torch.Tensor, least_rms: float) -> list[Errors] | None:
    """The usual case, in few passes over memory. None for extreme or non-finite values."""
    got, wanted, least = found.unbind(), expected.unbind(), _least_scale(found, least_rms)
    is_fused = suits_kernel(got, wanted)
    rows = fused_errors(got, wanted, least) if is_fused else _by_torch(found, expected, least)
    errors = [*filter(None, map(_errors_unless_extreme, rows, wanted))]
    return errors if len(errors) == len(rows) else None


def _errors_unless_extreme(figures: list[float], expected: torch.Tensor) -> Errors | None:
    absolute, relative, element, l2, peak = figures
    if not (math.isfinite(sum(figures)) and peak > _LEAST_SQUARABLE):
        return None
    if peak >= _LEAST_MASK and _may_be_mask(peak, expected):
        return None
    return Errors(absolute, relative, element, l2)


def _max_over_pieces(*parts: Errors | None) -> Errors | None:
    """One call's largest errors, or None if any of its pieces needs the slower comparison."""
    figures = [(e.absolute, e.relative, e.element, e.l2) for e in parts if e]
    return Errors(*map(max, zip(*figures, strict=True))) if len(figures) == len(parts) else None


def _may_be_mask(peak: float, values: torch.Tensor) -> bool:
    """A mask leaves a gap below it, and a sample nearly always shows that there is none."""
    sizes = pieces.sample_of(values, _SAMPLED).double().abs()
    return not ((sizes <= peak / 2) & (sizes >= peak / _MASK_GAP)).any()


def _by_torch(found: torch.Tensor, expected: torch.Tensor, least: float) -> list[list[float]]:
    """As `fused_errors`."""
    wanted = _rows(expected, copy=True)
    got, (_, rows, width) = found.reshape(wanted.shape), wanted.shape
    gaps = (wanted - (got if got.itemsize > 1 else got.float())).abs_()
    row_norms, root_count = torch.linalg.vector_norm(wanted, dim=2), math.sqrt(rows * width)
    rms = (torch.linalg.vector_norm(row_norms, dim=1) / root_count).clamp_(min=least)
    floors, sizes = torch.maximum(row_norms / math.sqrt(width), rms[:, None]), wanted.abs_()
    scale, peaks = sizes + floors[..., None], largest(sizes)
    gap_norms = torch.linalg.vector_norm(torch.linalg.vector_norm(gaps, dim=2), dim=1)
    columns = [
        largest(gaps),
        largest(torch.div(gaps, sizes.add_(EPSILON), out=sizes)),
        largest(torch.div(gaps, scale, out=scale)),
        gap_norms / (rms * root_count),
        peaks,
    ]
    return torch.stack(columns, dim=1).tolist()


def _scaled_with_care(
    found: torch.Tensor, expected: torch.Tensor, least_rms: float
) -> list[Errors]:
    gaps, scale, norms = _gaps_and_scale(found, expected, least_rms)
    sizes = _rows(expected).abs().nan_to_num(math.inf, math.inf)
    ordinary_gaps = gaps.where(_ordinary(sizes) | gaps.isinf(), 0).flatten(1)
    columns = [
        largest(gaps),
        largest((gaps / (sizes + EPSILON)).nan_to_num(math.inf, math.inf)),
        largest(gaps / scale),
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


def _rows(stacked: torch.Tensor, copy: bool = False) -> torch.Tensor:
    """As [call, row, column], in float32 or wider."""
    width = pieces.row_width(stacked.shape[1:])
    dtype = torch.float64 if stacked.dtype is torch.float64 else torch.float32
    return stacked.to(dtype, copy=copy).reshape(len(stacked), -1, width)

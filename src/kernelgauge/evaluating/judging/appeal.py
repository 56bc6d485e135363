"""An output outside the limits may yet be as near the truth as the reference is."""

import functools
import math
from collections.abc import Callable

import torch

from kernelgauge.checking.comparison import element_errors, errors_of
from kernelgauge.checking.default_rule import is_tail_of_noise
from kernelgauge.checking.deviation import Errors
from kernelgauge.checking.explaining import explain
from kernelgauge.checking.layout import Span
from kernelgauge.checking.pieces import Piece, pieces_of
from kernelgauge.checking.rules import Scaled
from kernelgauge.evaluating.judging import reference
from kernelgauge.evaluating.judging.case import Case

_UNRELATED = 0.9  # the L2 error of zeros is 1
# A float64 run this far from the usual one widens nothing: it may compute something else, as
# when the reference reinterprets bits. Only an output that matches it gains from it.
_MOST_OWN_ERROR = 0.05


def appeal(case: Case, span: Span, index: int, found: torch.Tensor, errors: Errors) -> str | None:
    """Why one call's output is wrong, in the words that follow its name; None if it is not."""
    rule, least_rms, expected = case.rules[span], case.least_rms[span], case.expected(span, [index])
    exact = functools.cache(lambda: reference.exact_output(case, span, index))
    pieces = pieces_of(found.shape)
    for piece in pieces:
        got, wanted = piece.of(found), piece.of(expected[0], found.device)
        if not isinstance(rule, Scaled):  # the verdict stands; only a place to show is wanted
            if piece is pieces[-1] or element_errors(got[None], wanted[None], rule).any():
                return explain(got, wanted, rule, errors, least_rms, piece)
            continue
        if len(pieces) > 1:
            (errors,) = errors_of(got[None], wanted[None], rule, least_rms)
        if errors.within(rule) or is_tail_of_noise(got, wanted, rule, errors, least_rms):
            continue
        wider: Scaled | None = rule
        if errors.l2 < _UNRELATED and math.isfinite(errors.element):
            wider = _against_float64(case, (span, index, piece), rule, (wanted, got), exact)
        if wider and not errors.within(wider):
            return explain(got, wanted, wider, errors, least_rms, piece)
    return None


def _against_float64(
    case: Case,
    key: tuple[Span, int, Piece],
    rule: Scaled,
    both: tuple[torch.Tensor, torch.Tensor],
    exact: Callable[[], torch.Tensor | None],
) -> Scaled | None:
    """The rule, widened by the reference's own error; None for an output that is near the truth."""
    span, _, piece = key
    own = case.own_errors.get(key)
    if own is None or own[1] > _MOST_OWN_ERROR:
        own = (0.0, 0.0)
        if (whole := exact()) is not None:
            truth = piece.of(whole).expand(2, *both[0].shape)
            theirs, ours = errors_of(torch.stack(both), truth, rule, case.least_rms[span])
            own = (theirs.element, theirs.l2)
            if ours.within(rule):
                return None
        case.own_errors[key] = own
    return rule.widened(*own) if own[1] <= _MOST_OWN_ERROR else rule

"""Judges a top-k or top-p sampler by its draws.

Every draw must be a token that the filters keep. Each is then turned into its place in the kept
tokens' cumulative distribution, spread at random over its own probability. For a right sampler
those places are uniform and independent, whatever the probabilities, so all draws can be pooled.
Chernoff's bound on each count, and a union bound over the counts, give the false-alarm rate.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelgauge.formats import Definition
from kernelgauge.formats.dtypes import is_integer

FALSE_ALARMS = 1e-7
"""For one look at a right sampler's draws. An evaluation takes three, with the reference's."""

_TAILS = [2.0**-power for power in range(2, 9)]
_MARKS = [*_TAILS, 0.375, 0.5, 0.625, *(1 - tail for tail in _TAILS)]
_SUM_ERROR = 1e-3  # of a sampler's own running sum, at the top-p boundary
_REFUTED = math.log(1e9)
_ORDERS = ("likeliest", "first")


class Convention(NamedTuple):
    """Libraries differ on both of these, so the reference's own draws decide."""

    top_k_first: bool
    """Top-p applies to what top-k has kept, renormalised."""
    keeps_crossing: bool
    """Top-p keeps the token that takes the sum past p."""


CONVENTIONS = [Convention(first, crossing) for first in (True, False) for crossing in (True, False)]

Batch = tuple[Mapping[str, Any], torch.Tensor]
"""One set's axes and inputs by name, and the tokens drawn on it as [call, row]."""


def is_sampler(definition: Definition) -> bool:
    """Whether it draws one token for each row of `probs`, by nothing but top-k and top-p."""
    probs, outputs = definition.inputs.get("probs"), list(definition.outputs.values())
    return (
        (definition.op_type == "sampling" or "sampling_from_probs" in definition.name)
        and definition.inputs.keys() <= {"probs", "top_k", "top_p"}
        and probs is not None
        and bool(probs.shape)
        and len(outputs) == 1
        and is_integer(outputs[0].dtype)
        and (outputs[0].shape or [])[:1] == (probs.shape or [])[:-1][:1]
    )


@dataclass
class _Evidence:
    """What draws show under one convention. Tensors are [call, row] or stacks of that."""

    stray: str | None
    """The first draw that the filters rule out."""
    places: torch.Tensor
    doubt: torch.Tensor
    """The share of a row's probability that ties and rounding at its boundary leave open."""
    repeats: torch.Tensor
    """For pairs of calls: whether both drew one token, and the least and most chance of that."""
    log_masses: tuple[float, float]
    """The least and the most that the kept probability can be, as a sum of logs over the draws."""


def likely_conventions(batches: Sequence[Batch], generator: torch.Generator) -> list[Convention]:
    """Those under which the reference may have made these draws."""
    evidence = _gather(batches, CONVENTIONS, generator)
    possible = {own: found for own, found in evidence.items() if not _objection(found)}
    narrowest = min((found.log_masses[1] for found in possible.values()), default=0.0)
    return [own for own, found in possible.items() if found.log_masses[0] - narrowest < _REFUTED]


def fault_in(
    batches: Sequence[Batch], conventions: Sequence[Convention], generator: torch.Generator
) -> str | None:
    """The words that follow the output's name, if these draws fit none of the conventions."""
    faults = [_objection(found) for found in _gather(batches, conventions, generator).values()]
    return faults[0] if all(faults) else None


def _gather(
    batches: Sequence[Batch], conventions: Sequence[Convention], generator: torch.Generator
) -> dict[Convention, _Evidence]:
    parts: dict[Convention, list[_Evidence]] = {own: [] for own in conventions}
    for values, tokens in batches:
        rows = _Rows(values)
        for own in conventions:
            parts[own].append(rows.weigh(tokens.long(), own, generator))
    return {
        own: _Evidence(
            next(filter(None, (part.stray for part in found)), None),
            torch.cat([part.places for part in found], dim=1),
            torch.cat([part.doubt for part in found]),
            torch.cat([part.repeats for part in found], dim=1),
            (sum(p.log_masses[0] for p in found), sum(p.log_masses[1] for p in found)),
        )
        for own, found in parts.items()
    }


class _Rows:
    """One set's probabilities, likeliest first, and its filters."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        given = values["probs"]
        self._probs = given.reshape(-1, given.shape[-1]).float()
        rows, size = self._probs.shape
        self._sorted, order = self._probs.sort(dim=1, descending=True)
        self._negated = -self._sorted
        self._ranks = torch.empty_like(order).scatter_(
            1, order, torch.arange(size, device=order.device).expand(rows, size)
        )
        self._sums = self._sorted.cumsum(1, dtype=torch.float64)
        self._error = max(_SUM_ERROR, 2 * torch.finfo(given.dtype).eps)
        k, self._p = (
            torch.as_tensor(values.get(name, off), device=order.device).reshape(-1, 1).double()
            for name, off in (("top_k", 0), ("top_p", 1))
        )
        self._k = k.where((k > 0) & (k < size), size).long().expand(rows, 1)

    def weigh(
        self, tokens: torch.Tensor, convention: Convention, generator: torch.Generator
    ) -> _Evidence:
        fewest = self._kept(self._k, -self._error, convention)
        most = self._with_ties(self._kept(self._with_ties(self._k), self._error, convention))
        least_mass, mass = self._mass(fewest), self._mass(most)
        doubt = (1 - least_mass / mass).clamp(min=0)
        drawn = tokens.T.clamp(0, self._probs.shape[1] - 1)
        ranks, chances = self._ranks.gather(1, drawn), self._probs.gather(1, drawn).double()
        strays = ((ranks >= most) | (drawn != tokens.T)).nonzero()
        stray = None
        if len(strays):
            row, call = strays[0].tolist()
            stray = f" at [{row}]: drew {int(tokens[call, row])}, "
            stray += (
                f"which ranks {int(ranks[row, call]) + 1} where the filters keep {int(most[row])}"
                if drawn[row, call] == tokens[call, row]
                else "which is no token"
            )
        kept = self._probs.where(self._ranks < most, 0)
        ends = [self._sums.gather(1, ranks), kept.cumsum(1, dtype=torch.float64).gather(1, drawn)]
        spread = torch.rand(drawn.shape, device=drawn.device, generator=generator)
        places = torch.stack([((end - spread * chances) / mass).T for end in ends])
        pairs = len(tokens) // 2
        same = (tokens[:pairs] == tokens[pairs : 2 * pairs]).double()
        chance = kept.double().square().sum(1, keepdim=True) / mass.square()
        bounds = [(chance + side * 2 * doubt).clamp(0, 1).T.expand_as(same) for side in (-1, 1)]
        logs = [len(tokens) * float(own.log().sum()) for own in (least_mass, mass)]
        repeats = torch.stack([same, *bounds])
        return _Evidence(stray, places, doubt.T.expand(tokens.shape), repeats, (logs[0], logs[1]))

    def _kept(self, k: torch.Tensor, error: float, convention: Convention) -> torch.Tensor:
        whole = self._mass(k) if convention.top_k_first else self._sums[:, -1:]
        within = torch.searchsorted(self._sums, (self._p + error) * whole, right=True)
        count: torch.Tensor = (within + convention.keeps_crossing).clamp(min=1)
        return torch.minimum(k, count.where(self._p < 1, k))

    def _with_ties(self, count: torch.Tensor) -> torch.Tensor:
        """Of the tokens that can be drawn at all."""
        last = self._negated.gather(1, count - 1).clamp(max=-1e-45)
        return torch.searchsorted(self._negated, last, right=True).clamp(min=1)

    def _mass(self, count: torch.Tensor) -> torch.Tensor:
        return torch.gather(self._sums, 1, count - 1)


def _objection(found: _Evidence) -> str | None:
    if found.stray:
        return found.stray
    calls, rows = found.doubt.shape
    marks = torch.tensor(_MARKS, device=found.places.device, dtype=torch.float64)[:, None]
    shares = (found.places[:, None] < marks[..., None]).double().mean(2)  # [order, mark, row]
    doubt = found.doubt.mean(0)
    limit = math.log(2 * (len(_ORDERS) * len(_MARKS) * (rows + 1) + 1) / FALSE_ALARMS)
    pooled = (shares.mean(2, keepdim=True), doubt.mean(), calls * rows)
    for share, slack, draws in (pooled, (shares, doubt, calls)):
        surprise = draws * _divergence(share, marks - slack, marks + slack)
        if surprise.max() > limit:
            order, mark, row = (surprise == surprise.max()).nonzero()[0].tolist()
            place = f" at [{row}]: " if draws < calls * rows else ": "
            return (
                f"{place}{float(share[order, mark, row]):.1%} of {draws} draws fell in the "
                f"{_ORDERS[order]} {_MARKS[mark]:.1%} of the kept probability"
            )
    if pairs := found.repeats[0].numel():
        same, low, high = found.repeats.flatten(1).mean(1)
        if pairs * _divergence(same, low, high) > limit:
            return (
                f": two calls on the same inputs drew one token {float(same):.1%} of the time, "
                f"where chance gives {float(low + high) / 2:.1%}"
            )
    return None


def _divergence(share: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """Kullback and Leibler's, from the nearest chance that is allowed."""
    chance = torch.minimum(torch.maximum(share, low), high).clamp(1e-12, 1 - 1e-12)
    return torch.xlogy(share, share / chance) + torch.xlogy(1 - share, (1 - share) / (1 - chance))

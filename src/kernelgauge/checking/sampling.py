"""Judges a top-k or top-p sampler by its draws.

Every draw must be a token that the filters keep. Each is then turned into its place in the kept
tokens' cumulative distribution, spread at random over its own probability. For a right sampler
those places are uniform and independent, whatever the probabilities, so all draws can be pooled.
Chernoff's bound on each count, and a union bound over the counts, give the false-alarm rate.

The draws below each of 17 places are counted, with the tokens in order of likelihood and of number:
over all rows, for each row, and by how many tokens are kept.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelgauge.formats import Definition
from kernelgauge.formats.definition import family
from kernelgauge.formats.dtypes import is_integer

FALSE_ALARMS = 1e-7
"""For one look at a right sampler's draws. An evaluation takes three, with the reference's, and
one for each held call."""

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
        family(definition) == "sampling"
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
    sizes: torch.Tensor
    """The base-2 logarithm of how many tokens are kept."""
    repeats: torch.Tensor
    """For pairs of calls: whether both drew one token, and the least and most chance of that."""
    log_masses: tuple[float, float]
    """The least and the most that the kept probability can be, as a sum of logs over the draws."""


def likely_conventions(batches: Sequence[Batch], generator: torch.Generator) -> list[Convention]:
    """Those under which the reference may have made these draws."""
    evidence = _gather(batches, CONVENTIONS, generator)
    possible = {c: found for c, found in evidence.items() if not _objection(found)}
    narrowest = min((found.log_masses[1] for found in possible.values()), default=0.0)
    return [c for c, found in possible.items() if found.log_masses[0] - narrowest < _REFUTED]


def fault_in(
    batches: Sequence[Batch], conventions: Sequence[Convention], generator: torch.Generator
) -> str | None:
    """The words that follow the output's name, if these draws fit none of the conventions."""
    faults = [_objection(found) for found in _gather(batches, conventions, generator).values()]
    return faults[0] if all(faults) else None


def _gather(
    batches: Sequence[Batch], conventions: Sequence[Convention], generator: torch.Generator
) -> dict[Convention, _Evidence]:
    parts: dict[Convention, list[_Evidence]] = {convention: [] for convention in conventions}
    for values, tokens in batches:
        rows = _Rows(values)
        for convention in conventions:
            parts[convention].append(rows.weigh(tokens.long(), convention, generator))
    return {
        convention: _Evidence(
            next(filter(None, (part.stray for part in found)), None),
            torch.cat([part.places for part in found], dim=1),
            torch.cat([part.doubt for part in found]),
            torch.cat([part.sizes for part in found]),
            torch.cat([part.repeats for part in found], dim=1),
            (sum(p.log_masses[0] for p in found), sum(p.log_masses[1] for p in found)),
        )
        for convention, found in parts.items()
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
        logs = [len(tokens) * float(total.log().sum()) for total in (least_mass, mass)]
        repeats = torch.stack([same, *bounds])
        doubts, sizes = (column.T.expand(tokens.shape) for column in (doubt, most.log2().long()))
        return _Evidence(stray, places, doubts, sizes, repeats, (logs[0], logs[1]))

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
    tests = len(_ORDERS) * (len(_MARKS) * (1 + rows + int(found.sizes.max()) + 1) + 1) + 1
    limit = math.log(2 * tests / FALSE_ALARMS)
    by_row = torch.arange(rows, device=found.sizes.device).expand(calls, rows)
    groupings: list[tuple[torch.Tensor, Callable[[int], str]]] = [
        (torch.zeros_like(by_row), lambda group: ": "),
        (by_row, lambda row: f" at [{row}]: "),
        (found.sizes, lambda size: f": where {2**size} to {2 ** (size + 1) - 1} tokens are kept, "),
    ]
    faults = (_unevenness(found, groups, name, limit) for groups, name in groupings)
    return next(filter(None, faults), None) or _dependence(found, limit)


def _unevenness(
    found: _Evidence, groups: torch.Tensor, name: Callable[[int], str], limit: float
) -> str | None:
    """The groups depend on the inputs alone, never on what was drawn."""
    marks = found.places.new_tensor(_MARKS)[:, None]
    members = groups.flatten()
    draws = members.bincount().clamp(min=1)

    def mean(values: torch.Tensor) -> torch.Tensor:
        sums = found.places.new_zeros((*values.shape[:-1], len(draws)))
        return sums.index_add_(-1, members, values.double()) / draws

    shares = mean(found.places.flatten(1)[:, None] < marks)  # [order, mark, group]
    slack = mean(found.doubt.flatten())
    surprise = members.bincount() * _divergence(shares, marks - slack, marks + slack)
    if not surprise.max() > limit:
        return None
    order, mark, group = (surprise == surprise.max()).nonzero()[0].tolist()
    return (
        f"{name(group)}{float(shares[order, mark, group]):.1%} of {int(draws[group])} draws fell "
        f"in the {_ORDERS[order]} {_MARKS[mark]:.1%} of the kept probability"
    )


def _dependence(found: _Evidence, limit: float) -> str | None:
    half = found.doubt.shape[1] // 2
    early = found.places < 0.5
    slack = 2 * found.doubt[:, : 2 * half].mean()
    tests = {"two calls on the same inputs drew one token": found.repeats}
    for order, sides in zip(_ORDERS, early, strict=True):
        alike = (sides[:, : 2 * half : 2] == sides[:, 1 : 2 * half : 2]).double()
        bounds = [(0.5 + sign * slack).expand_as(alike) for sign in (-1, 1)]
        tests[f"two rows agreed on drawing from their {order} half"] = torch.stack([alike, *bounds])
    for words, pairs in tests.items():
        share, low, high = pairs.flatten(1).mean(1)
        if pairs.numel() and pairs[0].numel() * _divergence(share, low, high) > limit:
            chance = float(low + high) / 2
            return f": {words} {float(share):.1%} of the time, where chance gives {chance:.1%}"
    return None


def _divergence(share: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """Kullback and Leibler's, from the nearest chance that is allowed."""
    chance = torch.minimum(torch.maximum(share, low), high).clamp(1e-12, 1 - 1e-12)
    return torch.xlogy(share, share / chance) + torch.xlogy(1 - share, (1 - share) / (1 - chance))

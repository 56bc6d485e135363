"""Hard inputs: the variants of a call's inputs on which ordinary bugs show."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from kernelgauge.checking.dataflow import Traits
from kernelgauge.checking.draws import Source

SMALLER, LARGER = 1024, 32
_LARGE_PEAK = 100  # an exponential overflows from 89
_NEAR_THE_TOP = 1 / 128
_SHIFT, _BURST, _BURST_SHARE = 8, 8, 64
_UNDERFLOW = 128  # an exponential is zero below -104
_MOST_BURST = 48  # its square stays within float16
_SMALL_SCALE = 0.7  # a draw that was scaled below this was made small on purpose
_MOST_GROUPS = 6
_OFFSET_SPREAD, _MARGIN = 0.15, 1.1

Shape = Literal["tail", "rows", "ends"]


@dataclass(frozen=True)
class Change:
    """Multiplies a source's distance from its zero, and then shifts it by some of its spreads."""

    factor: float = 1.0
    shift: float = 0.0
    uneven: Shape | None = None
    may_grow: bool = True
    """Otherwise an uneven change shrinks the rest, and so stays within the given range."""

    def __call__(self, source: Source, values: torch.Tensor) -> None:
        if source.zero:
            values.sub_(source.zero)
        if self.factor != 1:
            values.mul_(self.factor)
        if self.uneven:
            self._make_uneven(source, values)
        if moved := source.zero + self.shift * source.spread:
            values.add_(moved)

    def _make_uneven(self, source: Source, values: torch.Tensor) -> None:
        width, burst = values.shape[-1], float(_BURST)
        if self.uneven == "ends":
            parts = [ends := values[..., :: max(1, width - 1)]]
            if self.may_grow:
                burst = min(_MOST_BURST, math.sqrt(width) / 2)
                ends += ends.sign() * source.spread  # one near zero would stay small
        else:
            parts, rest = [], values
            for axis in range(values.dim() - 1) if self.uneven == "rows" else [-1]:
                if (size := values.shape[axis]) > 1:
                    count = max(1, size // _BURST_SHARE)
                    rest, last = rest.split([size - count, count], axis)
                    parts.append(last)
        if not self.may_grow:
            values.div_(burst)
        for part in parts:
            part.mul_(burst)


@dataclass(frozen=True)
class Variant:
    name: str
    """As results record it."""
    words: str
    """What was done to the inputs, to follow "with"."""
    changes: Mapping[Source, Change] = field(default_factory=dict)
    may_be_refused: bool = False
    """It makes inputs negative that never were, where a kernel may assert or take logarithms."""
    is_large: bool = False
    """It is there to make a term show: see `further` and `milder`."""


def variants_of(sources: Sequence[Source], traits: Traits, is_model: bool) -> list[Variant]:
    widened = [*_widened([s for s in sources if s.name not in traits.range_bound])]
    if not (sources := [source for source in sources if source.kind != "offset"]):
        return widened
    main = max(sources, key=lambda source: math.prod(source.shape))
    free = [source for source in sources if _may_grow(source, main, traits, is_model)]
    return [
        *_within_range(sources, main, free),
        *_shifted(main, free),
        *_enlarged(free),
        *_underflowing(main, free, traits),
        *(variant for variant in widened if not variant.changes.keys() & {*free}),
        *_of_unit_range([source for source in sources if source.kind == "unit"], free),
    ]


def further(variant: Variant) -> Variant:
    """For a large one on which the answer has hardly moved."""
    return _rescaled(variant, "huge", LARGER)


def milder(variant: Variant) -> Variant:
    """For a large one on which the reference is unsound."""
    return _rescaled(variant, "fairly large", 1 / 4)


def _rescaled(variant: Variant, word: str, factor: float) -> Variant:
    changes = {s: replace(c, factor=c.factor * factor) for s, c in variant.changes.items()}
    return Variant(f"{word} {variant.name.partition(' ')[2]}", _times_larger(changes), changes)


def _may_grow(source: Source, main: Source, traits: Traits, is_model: bool) -> bool:
    """Whether values beyond the given range are fair. A plain `randn` promises no range. Any other
    source may, and the operators that it reaches in the reference tell whether that matters.
    """
    if source.kind == "signed" and source.scale >= _SMALL_SCALE and isinstance(source.key, int):
        return True
    if source.kind == "one-sided" or source.name in traits.range_bound:
        return False
    if source.kind == "signed" or is_model:  # KernelBench's problems use `rand` for everything
        return True
    is_data = math.prod(source.shape) == math.prod(main.shape)  # not a scale or temperature
    return is_data and source.name in traits.range_aware


def _within_range(
    sources: Sequence[Source], main: Source, free: Collection[Source]
) -> Iterator[Variant]:
    data = [source for source in sources if source is main or len(source.shape) > 1]
    words = f"{_listed(data)} {SMALLER:,} times smaller"
    yield Variant("small", words, dict.fromkeys(data, Change(1 / SMALLER)))
    # A recorded table may repeat its own columns, and a kernel may count on that.
    drawn = [source for source in sources if source is main or isinstance(source.key, int)]
    if isinstance(main.key, str) and len(set(main.shape[-2:])) < len(main.shape[-2:]):
        drawn.remove(main)  # it may be symmetric
    shapes: dict[Shape, tuple[str, list[Source]]] = {
        "tail": ("the last columns", [s for s in drawn if s.shape[-1] > 1]),
        "rows": ("the last rows", [s for s in drawn if math.prod(s.shape[:-1]) > 1]),
        "ends": ("the first and last column", [s for s in drawn if s is main and s.shape[-1] > 64]),
    }
    for shape, (part, chosen) in shapes.items():
        if chosen:
            changes = {source: Change(uneven=shape, may_grow=source in free) for source in chosen}
            yield Variant(shape, f"{part} of {_listed(chosen)} far larger than the rest", changes)


def _shifted(main: Source, free: Collection[Source]) -> Iterator[Variant]:
    for name, sign, words in (("down", -1, "below"), ("up", 1, "above")) if main in free else ():
        change = Change(_to_unit_scale(main), sign * _SHIFT * _to_unit_scale(main))
        is_new_sign = sign < 0 and main.kind == "unit"
        yield Variant(name, f'"{main.name}" moved far {words} zero', {main: change}, is_new_sign)


def _underflowing(main: Source, free: Collection[Source], traits: Traits) -> Iterator[Variant]:
    """A softmax hides a mild shift, whatever it takes for its maximum."""
    is_logits = (main.name, math.prod(main.shape)) in traits.logits
    if is_logits and main in free and main.kind == "signed":
        change = Change(_to_unit_scale(main), -_UNDERFLOW * _to_unit_scale(main))
        yield Variant("far down", f'"{main.name}" moved to about -{_UNDERFLOW}', {main: change})


def _enlarged(free: Sequence[Source]) -> Iterator[Variant]:
    """One input at a time, so that its term stands out from the others."""
    for first in range(min(_MOST_GROUPS, len(free))):
        changes = {source: Change(_large_factor(source)) for source in free[first::_MOST_GROUPS]}
        name = f"large {', '.join(source.name for source in changes)}"
        yield Variant(name, _times_larger(changes), changes, is_large=True)
    small = [source for source in free if source.scale < _SMALL_SCALE]
    if len(small) > 1:  # no one of them alone can make their product large
        changes = {source: Change(_to_unit_scale(source) * _BURST) for source in small}
        yield Variant("all large", f"{_listed(small)} far larger", changes)


def _widened(sources: Sequence[Source]) -> Iterator[Variant]:
    """A small positive bias, or a weight near 1, made to matter without changing its sign."""
    for source in sources:
        reach = {"unit": 1.0, "offset": _OFFSET_SPREAD}.get(source.kind, 0.0)
        if (factor := math.floor(reach / source.scale / _MARGIN)) > 1:
            words = f'"{source.name}" spread {factor:,} times as widely'
            changes = {source: Change(factor)}
            yield Variant(f"wide {source.name}", words, changes, is_large=source.kind == "unit")


def _of_unit_range(sources: Sequence[Source], free: Collection[Source]) -> Iterator[Variant]:
    if centred := [source for source in sources if source in free]:
        sizes = {source: _to_unit_scale(source) * LARGER for source in centred}
        changes = {source: Change(2 * size, -size) for source, size in sizes.items()}
        yield Variant("signs", f"large values of both signs in {_listed(centred)}", changes, True)
    if sources:  # products and decays then keep their early terms
        changes = dict.fromkeys(sources, Change(-_NEAR_THE_TOP, 1))
        yield Variant("near the top", f"{_listed(sources)} near the top of the range", changes)


def _to_unit_scale(source: Source) -> float:
    return 2.0 ** round(-math.log2(source.scale)) if source.scale < _SMALL_SCALE else 1.0


def _large_factor(source: Source) -> float:
    """Uniform values, and a few normal ones, need more to reach the same peak."""
    unit = _to_unit_scale(source)
    peak = max(1.0, source.peak) * source.scale * unit
    return unit * max(LARGER, math.ceil(_LARGE_PEAK / peak))


def _times_larger(changes: Mapping[Source, Change]) -> str:
    return " and ".join(f'"{s.name}" {c.factor:,.0f} times larger' for s, c in changes.items())


def _listed(sources: Sequence[Source]) -> str:
    return listed([source.name for source in sources])


def listed(names: Sequence[str], most: int = 4) -> str:
    quoted = [f'"{name}"' for name in names]
    if len(quoted) > most:
        quoted[most - 1 :] = [f"{len(quoted) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))

"""The workloads that `run --range` checks: edges, awkward sizes and seeded random ones."""

import contextlib
import itertools
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence

from kernelgauge.dataset.blobs import without_blobs
from kernelgauge.errors import InputError
from kernelgauge.evaluating.constraints import consistent_axes
from kernelgauge.formats import Definition, SafetensorsInput, ScalarInput, Workload
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import shape_of, sizes_of
from kernelgauge.formats.workload import SizeRange, axes_label, check_fit

Bounds = Mapping[str, tuple[int, int]]
"""The lowest and the highest size of each axis."""

_ALL_UP_TO = 24
"""A range with no more sizes than this is checked at each."""
_RANDOM_PAIRS = 4
_FARTHEST_STEP = 512
"""How far from a size to look for one that the definition's constraints allow."""


def parse_bounds(texts: Sequence[str]) -> Bounds:
    bounds = {}
    for text in texts:
        if not (
            match := re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,18})\s*:\s*([0-9]{1,18})\s*", text)
        ):
            raise InputError(
                f'--range: "{text}" is not AXIS=LOW:HIGH; write as in batch_size=1:512'
            )
        axis, low, high = match[1], int(match[2]), int(match[3])
        if not 1 <= low <= high:
            raise InputError(f'--range: "{text}" has no such sizes; keep 1 <= LOW <= HIGH')
        if axis in bounds:
            raise InputError(f'--range: names "{axis}" twice; give each axis one range')
        bounds[axis] = (low, high)
    return bounds


def sizes_between(low: int, high: int, seed: int) -> list[int]:
    """Kernels go wrong at the edges, and around the sizes that tiles usually have."""
    if high - low < _ALL_UP_TO:
        return [*range(low, high + 1)]
    sizes = {low, low + 1, high - 1, high}
    for power in (1 << bits for bits in range(high.bit_length() + 1)):
        sizes |= {power - 1, power, power + 1, power * 3 // 2}
    chooser = random.Random(f"{seed} {low} {high}")
    for _ in range(_RANDOM_PAIRS):
        sizes.add(chooser.randint(low, high))
        sizes.add(round(low * (high / low) ** chooser.random()))
    return sorted(size for size in sizes if low <= size <= high)


def resized(definition: Definition, base: Workload, axes: Mapping[str, int]) -> Workload:
    """The workload at these sizes. Recorded inputs whose shape changes are generated."""
    reshaped = [
        name
        for name, spec in definition.inputs.items()
        if isinstance(base.inputs.get(name), SafetensorsInput)
        and shape_of(definition, spec, axes) != shape_of(definition, spec, base.axes)
    ]
    changes = {"axes": dict(axes), "uuid": f"{group_of(base)}/{axes_label(axes)}", "range": None}
    workload = without_blobs(definition, base, reshaped).model_copy(update=changes)
    check_fit(definition, workload)
    return workload


def group_of(workload: Workload) -> str:
    """The same for all workloads of one range, those that were only timed included."""
    return workload.uuid.partition("/")[0]


def allowed_axes(
    definition: Definition, base: Workload, sizes: Mapping[str, int]
) -> dict[str, int] | None:
    """The variable axes, with others following these as constraints ask. None if one breaks."""
    given = {axis: base.axes[axis] for axis in definition.var_axes if axis in base.axes}
    with contextlib.suppress(InputError):
        axes = consistent_axes(definition, given | dict(sizes), sizes)
        sizes_of(definition, axes)
        return axes if min(axes.values()) >= 0 else None
    return None


def nearest_allowed(
    definition: Definition, base: Workload, sizes: Mapping[str, int], axis: str, bounds: Bounds
) -> dict[str, int] | None:
    """As `allowed_axes`, with `axis` moved within its bounds as little as is needed."""
    low, high = bounds[axis]
    for step in range(min(_FARTHEST_STEP, high - low) + 1):
        for size in dict.fromkeys((sizes[axis] + step, sizes[axis] - step)):
            if low <= size <= high and (
                axes := allowed_axes(definition, base, {**sizes, axis: size})
            ):
                return axes
    return None


def _points(bounds: Bounds, seed: int) -> Iterator[tuple[dict[str, int], str]]:
    """The corners, and each axis's sizes with random ones of the others; and the axis to move."""
    sizes = {axis: sizes_between(*edges, seed) for axis, edges in bounds.items()}
    if math.prod(map(len, sizes.values())) <= _ALL_UP_TO:
        grid = itertools.product(*sizes.values())
    else:
        grid = itertools.product(*bounds.values())
    for point in grid:
        yield from ((dict(zip(bounds, point, strict=True)), axis) for axis in bounds)
    chooser = random.Random(seed)
    for axis, listed in sizes.items():
        for size in listed:
            yield {other: chooser.choice(sizes[other]) for other in sizes} | {axis: size}, axis


def range_workloads(
    definition: Definition, bases: Sequence[Workload], bounds: Bounds, seed: int
) -> list[list[Workload]]:
    """One list for each set of the other axes and the scalars that `bases` have.

    They depend only on the arguments, so a later solution meets the sizes that earlier ones did.
    """
    groups: dict[str, list[Workload]] = {}
    for base in bases:
        found = (nearest_allowed(definition, base, *at, bounds) for at in _points(bounds, seed))
        points = [*{tuple(axes.values()): axes for axes in found if axes}.items()]
        listed = [axes for _, axes in sorted(points, key=lambda point: point[0])]
        scalars = [
            [n, v.value] for n, v in sorted(base.inputs.items()) if isinstance(v, ScalarInput)
        ]
        name = f"range-{digest([listed, scalars])[:8]}"
        if not listed or name in groups:
            continue
        spans = {axis: [axes[axis] for axes in listed] for axis in listed[0]}
        checked = SizeRange(
            axes={axis: (min(sizes), max(sizes)) for axis, sizes in spans.items()},
            sizes=len(listed),
            name=name,
        )
        named = base.model_copy(update={"uuid": name})
        groups[name] = [
            resized(definition, named, axes).model_copy(update={"range": checked})
            for axes in listed
        ]
    if bases and not groups:
        raise InputError("its constraints allow no size in the range; choose another")
    return [*groups.values()]

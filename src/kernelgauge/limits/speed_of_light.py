"""A workload's speed of light, and each measured time held against it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from kernelgauge.building.builder import build_reference
from kernelgauge.building.returns import returned_values
from kernelgauge.building.tracebacks import describe
from kernelgauge.checking.layout import Layout
from kernelgauge.formats import Cache, Clock, Definition, DType, Measurement, Settings
from kernelgauge.formats.limit import Bound, Limit
from kernelgauge.limits.counting import Work, count
from kernelgauge.limits.operator_call import Uncountable
from kernelgauge.limits.peaks import Peaks, peaks_of
from kernelgauge.limits.proving import bytes_that_matter

_ACCEPTED = {"fp16": DType.FLOAT16, "bf16": DType.BFLOAT16, "fp8": DType.FLOAT8_E4M3FN}
_RECOUNTS = 8
_UNPROVEN = "the time is too short for the bytes counted, and not all of them provably matter"
_CROWDED = "other work took the cores while their peaks were measured; run again when they are idle"
_FAR_BEATEN = 2  # beyond this share, a peak from busy cores is taken to be too low
_BEATEN = 1.25  # a kernel whose last writes end in L2 stays below this share of the limit


class SpeedOfLight:
    """Does nothing until a solution has passed, so it has no part in any verdict. It counts once,
    for all the solutions of the workload.
    """

    def __init__(
        self,
        definition: Definition,
        settings: Settings,
        layout: Layout,
        scalars: Mapping[str, Any],
        input_blocks: torch.Tensor,
    ) -> None:
        """Each row of `input_blocks` has the inputs of a timed call."""
        self._definition, self._layout = definition, layout
        self._scalars, self._input_blocks = scalars, input_blocks
        self._in_place = [at for at, spec in enumerate(definition.inputs.values()) if spec.in_place]
        self._dtypes = {span.dtype for span in layout.inputs}
        if settings.precision in _ACCEPTED:
            self._dtypes.add(_ACCEPTED[settings.precision])
        self._limits: dict[tuple[Clock, Cache], Limit] = {}

    def reached_by(self, measurement: Measurement) -> Limit:
        """Never raises: whatever goes wrong makes the limit unknown, with the reason."""
        method = measurement.clock, measurement.cache
        if method not in self._limits:
            self._limits[method] = _or_unknown(lambda: self._limit(*method))
        limit, peaks = self._limits[method], peaks_of(self._input_blocks.device, measurement.clock)
        if (limit.time_ms or 0) > _BEATEN * measurement.latency_ms and peaks.doubt():
            limit = self._limits[method] = _or_unknown(lambda: self._limit(*method))
        if (limit.time_ms or 0) > _FAR_BEATEN * measurement.latency_ms and peaks.were_crowded:
            return Limit(note=_CROWDED)
        return _or_unknown(lambda: self._held_against(limit, measurement))

    def _limit(self, clock: Clock, cache: Cache) -> Limit:
        return limit_of(self._work, self._dtypes, peaks_of(self._input_blocks.device, clock), cache)

    def _held_against(self, limit: Limit, measurement: Measurement) -> Limit:
        if limit.time_ms is None:
            return limit
        latency_ms, device = measurement.latency_ms, self._input_blocks.device
        limit = limit.model_copy(update={"share": limit.time_ms / latency_ms})
        peaks, cache = peaks_of(device, measurement.clock), measurement.cache
        if latency_ms >= floor_ms(self._work.read_bytes, self._work.written_bytes, peaks, cache):
            return limit
        if latency_ms >= floor_ms(*self._proven, peaks, cache):
            return Limit(note=_UNPROVEN)
        return limit.model_copy(update={"implausible": True})

    @functools.cached_property
    def _work(self) -> Work:
        return self._figures(0)

    @functools.cached_property
    def _proven(self) -> tuple[float, int]:
        """The bytes that every call must read and write. Random routing makes calls differ."""
        sets = len(self._input_blocks)
        works = [self._work, *map(self._figures, range(1, min(sets, _RECOUNTS)))]
        least = min(range(len(works)), key=lambda index: works[index].read_bytes)
        read_bytes = bytes_that_matter(
            self._outputs(),
            self._arguments(least),
            self._arguments((least + 1) % sets),
            self._count(least),
            self._in_place,
        )
        return read_bytes, min(work.written_bytes for work in works)

    def _figures(self, index: int) -> Work:
        return dataclasses.replace(self._count(index), buffers={})

    def _count(self, index: int) -> Work:
        return count(self._outputs(), self._arguments(index), self._in_place)

    def _outputs(self) -> Callable[..., list[Any]]:
        """The reference, which may return its outputs by name, and more than a solution must."""
        run, names = build_reference(self._definition), [*self._definition.outputs]
        return lambda *arguments: returned_values(run(*arguments), names, optional=names)

    def _arguments(self, index: int) -> list[Any]:
        tensors = {span.name: span.view(self._input_blocks[index]) for span in self._layout.inputs}
        values = {**self._scalars, **tensors}
        return [values[name] for name in self._definition.inputs]


def _or_unknown(find: Callable[[], Limit]) -> Limit:
    try:
        return find()
    except Uncountable as reason:
        return Limit(note=str(reason))
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the reference runs in there
        return Limit(note=f"estimating it failed: {describe(error)}")


def limit_of(work: Work, dtypes: Collection[DType], peaks: Peaks, cache: Cache) -> Limit:
    """All but what depends on a solution's time."""
    moved = work.read_bytes + work.written_bytes
    bytes_per_s = _bandwidth(moved, peaks, cache)
    flops_per_s, peak_dtype = peaks.flops_per_s({*dtypes, *work.multiplied_in})
    times_ms: dict[Bound, float] = {
        "launch": peaks.launch_ms(cache),
        "memory": 1e3 * moved / bytes_per_s,
        "arithmetic": 1e3 * work.flops / flops_per_s,
    }
    bound = max(times_ms, key=times_ms.__getitem__)
    return Limit(
        time_ms=times_ms[bound],
        bound=bound,
        read_bytes=work.read_bytes,
        written_bytes=work.written_bytes,
        flops=work.flops,
        bytes_per_s=bytes_per_s,
        flops_per_s=flops_per_s,
        peak_dtype=peak_dtype,
        launch_ms=times_ms["launch"],
    )


def _bandwidth(moved_bytes: int, peaks: Peaks, cache: Cache) -> float:
    """A warm cache serves as many bytes as it holds, while memory serves the rest."""
    if cache == "cold":
        return peaks.memory_bytes_per_s()
    beyond = moved_bytes - peaks.cache_bytes
    if beyond <= 0:
        return peaks.cache_bytes_per_s()
    memory = peaks.memory_bytes_per_s()
    return min(max(memory, peaks.cache_bytes_per_s()), memory * moved_bytes / beyond)


def floor_ms(read_bytes: float, written_bytes: int, peaks: Peaks, cache: Cache) -> float:
    """A time that memory makes impossible to beat. Writes may end in L2, and a warm one has
    reads too.
    """
    at_hand = peaks.cache_bytes if cache == "warm" else 0
    moved = max(0, read_bytes - at_hand) + max(0, written_bytes - peaks.cache_bytes)
    return 1e3 * moved / peaks.ceiling_bytes_per_s()

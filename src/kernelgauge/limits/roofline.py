"""Work and peaks in, limit out."""

from collections.abc import Collection

from kernelgauge.formats import Cache, DType
from kernelgauge.formats.limit import Bound, Limit
from kernelgauge.limits.counting import Work
from kernelgauge.limits.peaks import Peaks


def limit_of(work: Work, dtypes: Collection[DType], peaks: Peaks, cache: Cache) -> Limit:
    """All but what depends on a solution's time."""
    moved = work.read_bytes + work.written_bytes
    bytes_per_s = _bandwidth(moved, peaks, cache)
    flops_per_s, peak_dtype = peaks.flops_per_s(dtypes)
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
    at_hand = peaks.cache_bytes * (cache == "warm")
    moved = max(0, read_bytes - at_hand) + max(0, written_bytes - peaks.cache_bytes)
    return 1e3 * moved / peaks.ceiling_bytes_per_s()

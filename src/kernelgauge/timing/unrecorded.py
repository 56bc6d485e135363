"""Finds the work that CUPTI has no records of, by what had to wait for it. Pure functions.

A kernel or graph launched from the device leaves no record, and its parent's ends without it. But
the end marker can't start, nor a sync return, until it is done. So a stretch of such a wait in
which nothing recorded ran is work, once it is longer than the GPU's or the host's usual delay.

A stretch that does not run from a kernel's end to the wait's end must show in three quarters of a
batch's calls. While another process holds the GPU, work that follows a final copy, or whose parent
ended before anything waited, can't be told from that process's turn.
"""

import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from kernelgauge.timing.activity import EVENT_SYNC, MEMCPY, MEMSET, UNRECORDED, Activity, Window
from kernelgauge.timing.instruments import BEGIN, END

# The delays are an H200's. A gated end marker starts 1 to 4 us after a kernel, and 9 us after one
# that launches an empty child.
_AFTER_KERNEL_NS = 7_000
# Starting a graph, changing to a copy engine and waking the host take up to 10 us each.
_HANDOVER_NS = 25_000
# A sync takes up to 30 us on an idle GPU.
_IDLE_SYNC_NS = 50_000
# The last two grow with the call, whose launches the driver has to prepare and retire.
_SHARE_OF_CALL = 0.01
# A blocking event puts the thread to sleep, and waking takes 90 us. Records don't say which block.
_EVENT_SYNC_NS = 150_000
# A gate starts within 30 us of its launch, unless another process has the GPU.
_LATE_GATE_NS, _LATE_GATES = 200_000, 0.05
_RECURRING = 0.75


class HostTimes(NamedTuple):
    """A sample on the host's clock."""

    gate_queued_ns: int
    end_queued_ns: int
    finished_ns: int
    gated: bool


class _Gap(NamedTuple):
    start_ns: int
    end_ns: int
    trails_kernel: bool
    """It starts as one of the call's kernels ends and, within a wait, lasts until that is over."""


def find_unrecorded(
    windows: Sequence[Window], host_times: Sequence[HostTimes], has_side_stream: bool = False
) -> list[list[Activity]]:
    """The unrecorded work in each of a batch's calls of one function.

    `has_side_stream` is for JAX, whose stream the sampler joins to the caller's.
    """
    calls = list(zip(windows, host_times, strict=True))
    is_shared = sum(_is_late(window, host) for window, host in calls) > _LATE_GATES * len(calls)
    found = [list(_unexplained(window, host, is_shared, has_side_stream)) for window, host in calls]
    # Another process's turn on the GPU, or a stalled host, leaves a gap too, but not in every call.
    recurs = sum(map(bool, found)) >= _RECURRING * len(calls)
    return [
        [
            Activity(window.begin.launch, gap.start_ns, gap.end_ns, UNRECORDED)
            for gap in gaps
            if gap.trails_kernel or recurs
        ]
        for window, gaps in zip(windows, found, strict=True)
    ]


def _unexplained(
    window: Window, host: HostTimes, is_shared: bool, has_side_stream: bool
) -> Iterator[_Gap]:
    """The gaps during one call's waits that are longer than the usual delays."""
    begin, end = window.begin, window.end
    assert end is not None, "a window has both markers"
    # Ungated, the time until the end marker is queued may be the host's own, as after a sync.
    queued_ns = begin.end_ns if host.gated else host.end_queued_ns + _offset_ns(window, host)
    syncs = window.syncs
    if window.last_sync and not has_side_stream:  # JAX's callbacks prolong it after every call
        syncs = [*syncs, window.last_sync]
    least_ns = _SHARE_OF_CALL * (end.start_ns - begin.end_ns)
    handover_ns, idle_sync_ns = max(_HANDOVER_NS, least_ns), max(_IDLE_SYNC_NS, least_ns)
    marker_ns = _AFTER_KERNEL_NS if host.gated and not has_side_stream else handover_ns
    waits = [(queued_ns, end.start_ns, marker_ns, handover_ns)]
    for sync in syncs:
        wake_ns = _EVENT_SYNC_NS if sync.name == EVENT_SYNC else 0
        limits_ns = max(handover_ns, wake_ns), max(idle_sync_ns, wake_ns)
        waits.append((sync.start_ns, sync.end_ns, *limits_ns))
    gaps, counted_ns = _gaps(begin, [*window.work, end, *window.after]), begin.end_ns
    # Once a call is under way, another process gets the GPU whenever no kernel is on it. One that
    # held up this gate will do so at the call's end too; any may do so somewhere in a long call.
    contested_ns = max((a.end_ns for a in window.work), default=0) if is_shared else begin.end_ns
    if _is_late(window, host):
        contested_ns = end.start_ns
    for start_ns, end_ns, after_kernel_ns, otherwise_ns in sorted(waits):
        for gap in _within(gaps, max(start_ns, counted_ns), end_ns):
            is_first = host.gated and gap.start_ns == begin.end_ns
            if gap.start_ns < contested_ns and not (gap.trails_kernel or is_first):
                continue
            if gap.end_ns - gap.start_ns > (after_kernel_ns if gap.trails_kernel else otherwise_ns):
                counted_ns = gap.end_ns  # waits may overlap
                yield gap


def _gaps(begin: Activity, records: Sequence[Activity]) -> list[_Gap]:
    """When none of the records ran, in order, but for gaps too short to count."""
    gaps, last = [], begin
    endless = Activity(0, sys.maxsize, sys.maxsize, END)
    for record in sorted([*records, endless], key=attrgetter("start_ns")):
        if record.start_ns - last.end_ns > _AFTER_KERNEL_NS:
            is_kernel = last.name not in (MEMCPY, MEMSET, BEGIN, END)
            gaps.append(_Gap(last.end_ns, record.start_ns, is_kernel))
        if record.end_ns > last.end_ns:
            last = record
    return gaps


def _within(gaps: Sequence[_Gap], start_ns: int, end_ns: int) -> Iterator[_Gap]:
    """The parts of the gaps that fall in a wait."""
    for index in range(bisect_right(gaps, start_ns, key=attrgetter("end_ns")), len(gaps)):
        gap = gaps[index]
        if gap.start_ns >= end_ns:
            return
        trails_kernel = gap.trails_kernel and start_ns <= gap.start_ns and end_ns <= gap.end_ns
        yield _Gap(max(start_ns, gap.start_ns), min(end_ns, gap.end_ns), trails_kernel)


def _is_late(window: Window, host: HostTimes) -> bool:
    return window.gate.start_ns - host.gate_queued_ns - _offset_ns(window, host) > _LATE_GATE_NS


def _offset_ns(window: Window, host: HostTimes) -> int:
    """What to add to the host's clock to get the records' clock."""
    if window.last_sync:
        return window.last_sync.end_ns - host.finished_ns
    return window.gate.start_ns - host.gate_queued_ns

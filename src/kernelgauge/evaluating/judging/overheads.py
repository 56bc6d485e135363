"""What a hand-over costs by itself, which the judge takes off its time for a held call.

Another process's time slice would make it seem larger, and a time that is forged by that much would
be confirmed. So an empty call counts only if the device was quiet both before and after it.
"""

from kernelgauge.backends.base import Arena, Backend
from kernelgauge.evaluating.judging.handover import EMPTY_CALL, Handover, Laps
from kernelgauge.evaluating.judging.secret_sample import SecretSample, random_pieces
from kernelgauge.evaluating.pool import CandidateHandle, Overheads

_EMPTY_CALLS, _MOST_HANDOVER_NS = 6, 1_000_000
_COPIED_BYTES = 1 << 30
_QUIET_S = 0.005  # longer than a time slice, so any waiting process preempts the probe
_MOST_BUSY_PROBES = 80


def overheads_of(backend: Backend, arena: Arena, candidate: CandidateHandle) -> Overheads | None:
    """Ask a candidate that has loaded no solution yet, and so can't make them seem larger.

    None if the device stays busy.
    """
    size = 1 if backend.device.type == "cpu" else min(_COPIED_BYTES, arena.size // 2)
    target, source = (buffer.data_ptr() for buffer in arena.buffers(2, size))
    handover = Handover(backend, arena.signals, candidate)
    sample = SecretSample(random_pieces(size), backend.device)
    kept = list[Laps]()
    was_quiet, busy_probes = backend.is_quiet(_QUIET_S), 0
    while len(kept) < _EMPTY_CALLS:
        inputs = target, source, size if len(kept) % 2 else 0  # every second one times a copy
        laps = handover.time(EMPTY_CALL, inputs, sample.blocks(source)) if was_quiet else None
        was_quiet = backend.is_quiet(_QUIET_S)
        if not was_quiet:
            busy_probes += 1
        elif laps:
            kept.append(laps)
        if busy_probes > _MOST_BUSY_PROBES:
            return None
    evicting_ns = min(laps.writing_ns for laps in kept if not laps.written_bytes)
    with_copy_ns = min(laps.writing_ns for laps in kept if laps.written_bytes)
    copying_ns = max(0, with_copy_ns - evicting_ns)
    handover_ns = min(_MOST_HANDOVER_NS, *(laps.call_ns for laps in kept))
    return Overheads(handover_ns, evicting_ns, copying_ns / size)

"""The GPU's sampler: gate, prepare, evict, call, open, and read one of three clocks.

L2 is emptied by reading, since writing would leave dirty lines for the kernel to pay for. Recording
slows launches, so under CUPTI host time comes from other calls. It leaves out the first four of a
batch, which find the host's caches cold.
"""

import functools
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, Literal, NamedTuple

from kernelgauge.errors import UnavailableError
from kernelgauge.formats import Cache, Clock
from kernelgauge.gc_pause import collector_paused
from kernelgauge.timing.activity import complete_windows
from kernelgauge.timing.cupti import tracer
from kernelgauge.timing.driver import check, cuda, current_stream, elapsed_ms, on_gpu
from kernelgauge.timing.instruments import instruments_of
from kernelgauge.timing.sampling import Call, Gating, Sample
from kernelgauge.timing.unrecorded import HostTimes, find_unrecorded

# An empty kernel adds more than this to the time between two events.
_LEAST_LAUNCH_NS = 700
# Waiting for an idle GPU takes less than this.
_LONGEST_IDLE_WAIT_NS = 25_000


class _Made(NamedTuple):
    sample: Sample
    launches_after: int | None
    other_streams_ns: int
    host_times: HostTimes


class GpuSampler:
    def __init__(
        self,
        gpu: int,
        clock: Clock | Literal["auto"],
        cache: Cache,
        now: Callable[[], int] = time.perf_counter_ns,
        side_stream: int | None = None,
    ) -> None:
        """`side_stream` is a framework's own, which no caller could join to the current one."""
        self._gpu, self._now, self._api = gpu, now, cuda()
        self._may_fall_back = clock == "auto"
        self._clock: Clock = "cupti" if clock == "auto" else clock
        self._side = None if side_stream is None else self._api.CUstream(side_stream)
        self.cache = cache
        self.warnings: list[str] = []
        with on_gpu(gpu):
            self._tools = instruments_of(gpu)
            self._evict = self._tools.evict if cache == "cold" else None
            if self._clock == "cupti":
                try:
                    self._tracer = tracer()
                except UnavailableError as error:
                    self._fall_back(error)

    def run(self, calls: Sequence[Call], timed: bool = True) -> list[Sample]:
        with on_gpu(self._gpu), collector_paused():
            stream = self._api.CUstream(current_stream(self._gpu))
            check(self._api.cuCtxSynchronize())
            if not timed:
                return [self._sample(call, stream, None).sample for call in calls]
            if self._clock == "cupti":
                return self._by_cupti(calls, stream)
            return self._by_one_stream(calls, stream)

    def _sample(self, call: Call, stream: Any, clock: Clock | None) -> _Made:
        """The inputs are prepared behind the gate, so work that does not wait for the caller's
        stream reads the last call's values, and is found wrong every time and not by chance.
        """
        api, tools, now, run = self._api, self._tools, self._now, call.run
        evict, side = self._evict if clock else None, self._side
        limit_ns = 0 if clock == "host" else call.gating.limit_ns()
        call.reset()
        if evict:
            tools.release_persisting_lines()
        try:
            tools.close_gate(stream, limit_ns)
            gate_queued_ns = now()
            call.before()
            if evict:
                evict(stream)
            if clock == "cupti":
                tools.begin(stream)
            elif clock == "events":
                check(api.cuEventRecord(tools.events[0], stream))
            elif clock == "host":
                check(api.cuCtxSynchronize())
            if side is not None:
                tools.join(side, stream)
            called_ns = now()
            result = run()
            returned_ns = now()
            if side is not None:
                tools.join(stream, side)
            if clock == "cupti":
                tools.end(stream)
            elif clock == "events":
                check(api.cuEventRecord(tools.events[1], stream))
            elif clock == "host":
                idle_ns, others_ns = self._wait(stream)
            end_queued_ns = now()
            launches = call.after(result)
        except BaseException:
            tools.open_gate()
            api.cuCtxSynchronize()
            raise
        tools.open_gate()
        finished_ns, last_others_ns = self._wait(stream)
        sample = Sample(called_ns, returned_ns, finished_ns, clock, clock_share=tools.clock_share())
        if clock == "host":
            sample.device_ns = idle_ns - called_ns
        else:
            others_ns = last_others_ns
            sample.gated = bool(limit_ns) and tools.gate_held()
            call.gating.learn(sample.host_ns, sample.gated)
        host_times = HostTimes(gate_queued_ns, end_queued_ns, finished_ns, sample.gated)
        return _Made(sample, launches, others_ns, host_times)

    def _wait(self, stream: Any) -> tuple[int, int]:
        """When the whole GPU was idle, and how long after this stream that was."""
        check(self._api.cuStreamSynchronize(stream))
        stream_ns = self._now()
        check(self._api.cuCtxSynchronize())
        all_ns = self._now()
        return all_ns, all_ns - stream_ns

    def _by_cupti(self, calls: Sequence[Call], stream: Any) -> list[Sample]:
        with self._tracer.recording() as activities:
            self._tools.begin(stream)  # takes what it costs to start tracing; no end, so no window
            start_ns = self._tools.read_timer(stream)
            made = [self._sample(call, stream, "cupti") for call in calls]
            elapsed_ns = self._tools.read_timer(stream) - start_ns
        samples = [one.sample for one in made]
        found = complete_windows(activities, len(made), elapsed_ns)
        if found is None or self._tracer.dropped:
            self._fall_back(UnavailableError("CUPTI lost its records; stop other profilers"))
            for sample in samples:
                sample.clock = None
            return samples
        for indices in _by_function(calls):
            host_times = [made[i].host_times for i in indices]
            work = find_unrecorded([found[i] for i in indices], host_times, self._side is not None)
            for i, unrecorded in zip(indices, work, strict=True):
                found[i].unrecorded = unrecorded
        for (sample, launches, *_), window in zip(made, found, strict=True):
            sample.device_ns, sample.kernels = window.device_ns(), window.kernels()
            from_a_thread = launches is not None and len(window.after) > launches
            sample.unjoined = window.outlasts_stream() or from_a_thread
        return samples

    def _by_one_stream(self, calls: Sequence[Call], stream: Any) -> list[Sample]:
        least_ns = self._empty_interval_ns + _LEAST_LAUNCH_NS if self._clock == "events" else 0
        samples, waits_ns = [], []
        for call in calls:
            sample, _, wait_ns, _ = self._sample(call, stream, self._clock)
            if self._clock == "events" and (interval_ns := self._interval_ns()) > least_ns:
                sample.device_ns = interval_ns
            samples.append(sample)
            waits_ns.append(wait_ns)
        # These clocks can't see other streams. Work there shows as a wait for the whole GPU after
        # the caller's stream is idle; one long wait may be the host's scheduler, so all must be.
        # JAX, which has the side stream, keeps the GPU waiting for its callbacks after every call.
        for indices in _by_function(calls) if self._side is None else ():
            if len(indices) >= 5 and min(waits_ns[i] for i in indices) > _LONGEST_IDLE_WAIT_NS:
                for i in indices:
                    samples[i].unjoined = True
        return samples

    @functools.cached_property
    def _empty_interval_ns(self) -> float:
        stream = self._api.CUstream(current_stream(self._gpu))
        nothing = Call(lambda: None, Gating(host_ns=0))
        intervals_ns = []
        for _ in range(5):
            self._sample(nothing, stream, "events")
            intervals_ns.append(self._interval_ns())
        return median(intervals_ns)

    def _interval_ns(self) -> int:
        return round(1e6 * elapsed_ms(*self._tools.events))

    def _fall_back(self, error: UnavailableError) -> None:
        if not self._may_fall_back:
            raise UnavailableError(f'{error}, or choose the clock "events"') from None
        self._clock = "events"
        self.warnings.append(f"timed with CUDA events, which add about 3 us: {error}")


def _by_function(calls: Sequence[Call]) -> list[list[int]]:
    """The indices of each function's calls, which share their gating."""
    indices: dict[int, list[int]] = {}
    for index, call in enumerate(calls):
        indices.setdefault(id(call.gating), []).append(index)
    return list(indices.values())

"""The GPU's sampler: gate, prepare, evict, call, open, and read one of three clocks."""

import functools
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, Literal

from kernelgauge.errors import UnavailableError
from kernelgauge.formats import Cache, Clock
from kernelgauge.timing.activity import in_gpu_time, windows
from kernelgauge.timing.driver import check, cuda, current_stream, on_gpu
from kernelgauge.timing.instruments import instruments_of
from kernelgauge.timing.sampling import Call, Gating, Sample, collector_paused
from kernelgauge.timing.tracing import tracer

# An empty kernel adds more than this to the time between two events.
_LEAST_LAUNCH_NS = 700
# Waiting for an idle GPU takes less than this.
_LONGEST_IDLE_WAIT_NS = 25_000


class GpuSampler:
    def __init__(
        self,
        gpu: int,
        clock: Clock | Literal["auto"],
        cache: Cache,
        now: Callable[[], int] = time.perf_counter_ns,
    ) -> None:
        self._gpu, self._now, self._api = gpu, now, cuda()
        self._may_fall_back = clock == "auto"
        self._clock: Clock = "cupti" if clock == "auto" else clock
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
                return [self._sample(call, stream, None)[0] for call in calls]
            if self._clock == "cupti":
                return self._by_cupti(calls, stream)
            if self._clock == "events":
                return self._by_events(calls, stream)
            return [self._sample(call, stream, "host")[0] for call in calls]

    def _sample(
        self, call: Call, stream: Any, clock: Clock | None
    ) -> tuple[Sample, int | None, int]:
        """A sample, the launches that `call.after` made, and the wait for other streams.

        The inputs are prepared behind the gate, so work that does not wait for the caller's
        stream reads the last call's values, and is found wrong every time and not by chance.
        """
        api, tools, now, run = self._api, self._tools, self._now, call.run
        limit_ns = 0 if clock == "host" or self._clock == "host" else call.gating.limit_ns()
        if self._evict:
            tools.release_persisting_lines()
        try:
            tools.close_gate(stream, limit_ns)
            call.before()
            if self._evict:
                self._evict(stream)
            tools.begin(stream)
            if clock == "events":
                check(api.cuEventRecord(tools.events[0], stream))
            elif clock == "host":
                check(api.cuCtxSynchronize())
            called_ns = now()
            result = run()
            returned_ns = waited_ns = now()
            if clock == "events":
                check(api.cuEventRecord(tools.events[1], stream))
            elif clock == "host":
                check(api.cuStreamSynchronize(stream))
                waited_ns = now()
            tools.end(stream)
            launches = call.after(result)
        except BaseException:
            tools.open_gate()
            api.cuCtxSynchronize()
            raise
        tools.open_gate()
        check(api.cuStreamSynchronize(stream))
        idle_ns = now()
        check(api.cuCtxSynchronize())
        sample = Sample(called_ns, returned_ns, now(), clock, clock_share=tools.clock_share())
        sample.gated = bool(limit_ns) and tools.gate_held()
        if clock == "host":
            sample.device_ns = waited_ns - called_ns
        call.gating.learn(sample.host_ns, sample.gated)
        return sample, launches, sample.finished_ns - idle_ns

    def _by_cupti(self, calls: Sequence[Call], stream: Any) -> list[Sample]:
        with self._tracer.recording() as activities:
            self._tools.begin(stream)  # takes what it costs to start tracing; no end, so no window
            start_ns = self._tools.read_timer(stream)
            made = [self._sample(call, stream, "cupti") for call in calls]
            elapsed_ns = self._tools.read_timer(stream) - start_ns
        found = windows(in_gpu_time(activities, elapsed_ns))
        if len(found) != len(made):
            self._fall_back(UnavailableError("CUPTI lost its records; stop other profilers"))
            for sample, _, _ in made:
                sample.clock = None
        else:
            for (sample, launches, _), window in zip(made, found, strict=True):
                sample.device_ns, sample.kernels = window.device_ns(), window.kernels()
                from_a_thread = launches is not None and window.launched_after > launches
                sample.unjoined = window.outlasts_stream() or from_a_thread
        return [sample for sample, _, _ in made]

    def _by_events(self, calls: Sequence[Call], stream: Any) -> list[Sample]:
        empty_ns = self._empty_interval_ns
        samples, waits_ns = [], []
        for call in calls:
            sample, _, wait_ns = self._sample(call, stream, "events")
            interval_ns = self._interval_ns()
            if interval_ns > empty_ns + _LEAST_LAUNCH_NS:
                sample.device_ns = interval_ns
            samples.append(sample)
            waits_ns.append(wait_ns)
        # Events see one stream. Work on others shows as a wait for the whole device after that
        # stream is idle; one long wait may be the host's scheduler, so all of them must be long.
        for gating in {id(call.gating) for call in calls}:
            own = [i for i, call in enumerate(calls) if id(call.gating) == gating]
            if len(own) >= 5 and min(waits_ns[i] for i in own) > _LONGEST_IDLE_WAIT_NS:
                for i in own:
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
        return round(1e6 * float(check(self._api.cuEventElapsedTime(*self._tools.events))))

    def _fall_back(self, error: UnavailableError) -> None:
        if not self._may_fall_back:
            raise UnavailableError(f'{error}, or choose the clock "events"') from None
        self._clock = "events"
        self.warnings.append(f"timed with CUDA events, which add about 3 us: {error}")

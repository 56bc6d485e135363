"""Has Triton's autotuner time its configurations with our timer, in a candidate's first calls.

Its own `do_bench` takes 125 ms for each, and charges a short kernel for the host's pace.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy

from kernelgauge.timing.measuring import Method, call_of, measure_call

_METHOD = Method(clock="events", max_seconds=0.004)


class Autotuning:
    """An autotuner that was given a `do_bench`, `warmup` or `rep` of its own keeps it."""

    def __init__(self, gpu: int | None) -> None:
        self._gpu, self._is_open = gpu, False
        if gpu is not None and (triton := sys.modules.get("triton")):
            with suppress(Exception):  # the first launch then fails alike, and says why
                driver = triton.runtime.driver.active
                self._do_bench = driver.get_benchmarker()
                driver.get_benchmarker = lambda: self._benchmark

    @contextmanager
    def by_our_timer(self, is_first_call: bool) -> Iterator[None]:
        """Later calls are gated or timed themselves, and measurements can't nest."""
        self._is_open = is_first_call
        try:
            yield
        finally:
            self._is_open = False

    def _benchmark(
        self,
        kernel_call: Callable[[], Any],
        *args: Any,
        quantiles: Sequence[float] | None = None,
        **kwargs: Any,
    ) -> Any:
        if not self._is_open or args or kwargs or len(quantiles or ()) < 2:
            return self._do_bench(kernel_call, *args, quantiles=quantiles, **kwargs)
        measurement = measure_call(call_of(kernel_call), self._gpu, _METHOD)
        samples_ms = measurement.device.samples_ms if measurement.device else [0.0]
        return numpy.quantile(samples_ms, list(quantiles or ())).tolist()

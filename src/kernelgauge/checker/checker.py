"""`check` and `Checker`."""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from kernelgauge.authoring.sizes import sizes_of
from kernelgauge.checker.arguments import (
    Code,
    as_fields,
    config_of,
    reference_of,
    solution_of,
)
from kernelgauge.checker.local import LocalEvaluator
from kernelgauge.checker.verdict import Verdict
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.plan import Skip
from kernelgauge.serving.client import Client

_CLOSED = "the checker is closed; make a new one"
_LEAST_THREADS = 16  # each only waits, for a build or for a device


def check(
    kernel: Code,
    reference: Code,
    *,
    inputs: Callable[..., Any] | None = None,
    **settings: Any,
) -> Verdict:
    """Check a kernel against a reference, and time both. Each is a callable, a path or source text.

    `inputs` returns the arguments, like a reference file's `get_inputs`. The settings are `cases`,
    `as_given`, `sizes`, `entry`, `device`, `timeout` and the fields of `BenchmarkConfig`. A wrong
    kernel gets a verdict. Where there can be none, this raises `KernelgaugeError`.
    """
    request = _Request(kernel, reference, inputs, settings)
    with closing(LocalEvaluator(request.config, stay_warm=False)) as evaluator:
        return request.verdict_from(evaluator)


class Checker:
    """Checks many kernels. It keeps its processes, and each reference's outputs, until `close`.

    Its settings are those of `check`, and hold where a call gives no others. Threads may share it.
    """

    def __init__(self, *, url: str | None = None, **settings: Any) -> None:
        """With `url`, a `kernelgauge serve` there does the checking."""
        self._client = None if url is None else Client(url)
        config_of({key: settings[key] for key in settings if key not in _Request.KEYWORDS})
        self._settings = as_fields(settings)
        self._evaluators: dict[object, LocalEvaluator] = {}
        self._threads = ThreadPoolExecutor(max(_LEAST_THREADS, os.cpu_count() or 1), "kernelgauge")
        self._lock, self._is_closed = threading.Lock(), False

    def check(
        self,
        kernel: Code,
        reference: Code,
        *,
        inputs: Callable[..., Any] | None = None,
        **settings: Any,
    ) -> Verdict:
        """As `kernelgauge.check`."""
        return self._answer(self._request(kernel, reference, inputs, settings))

    def submit(
        self,
        kernel: Code,
        reference: Code,
        *,
        inputs: Callable[..., Any] | None = None,
        **settings: Any,
    ) -> Future[Verdict]:
        """Reads the kernel and the reference as they are now, and checks them in the background."""
        request = self._request(kernel, reference, inputs, settings)
        with self._lock:
            if self._is_closed:
                raise UnavailableError(_CLOSED)
            return self._threads.submit(self._answer, request)

    def close(self) -> None:
        """End all of its processes. Checks that have not finished are cancelled, or fail."""
        with self._lock:
            self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for evaluator in self._evaluators.values():
            evaluator.close()

    def __enter__(self) -> "Checker":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        """Waits for what was submitted, unless the block has raised."""
        try:
            if kind is None:
                self._threads.shutdown()
        finally:
            self.close()

    def _request(
        self, kernel: Code, reference: Code, inputs: Any, settings: Mapping[str, Any]
    ) -> "_Request":
        return _Request(kernel, reference, inputs, self._settings | as_fields(settings))

    def _answer(self, request: "_Request") -> Verdict:
        config = request.config
        key = (*(config.devices or ()), config.executor, config.ray_address)
        with self._lock:
            if self._is_closed:
                raise UnavailableError(_CLOSED)
            if not (self._client or key in self._evaluators):
                self._evaluators[key] = LocalEvaluator(config, stay_warm=True)
        return request.verdict_from(self._client or self._evaluators[key])


class _Request:
    """One call's arguments, as plain data."""

    KEYWORDS = ("cases", "as_given", "sizes", "entry")

    def __init__(
        self, kernel: Code, reference: Code, inputs: Any, settings: Mapping[str, Any]
    ) -> None:
        fields = dict(settings)
        cases, as_given = fields.pop("cases", None), fields.pop("as_given", None)
        self.sizes, entry = sizes_of(fields.pop("sizes", None)), fields.pop("entry", None)
        self.config: BenchmarkConfig = config_of(fields)
        self.reference = reference_of(reference, inputs, cases, as_given)
        self.solution = solution_of(kernel, entry, reference, self.reference)

    def verdict_from(self, evaluator: LocalEvaluator | Client) -> Verdict:
        name = self.solution.name
        results = evaluator.evaluate([self.solution], self.reference, self.sizes, self.config)
        skips = [result for result in results if isinstance(result, Skip)]
        if len(skips) == len(results):
            raise UnavailableError(f"{name}: nothing was evaluated: {skips[0].reason}")
        return Verdict(name, results)

"""`measure`, and the loop that it shares with `compare`, the pytest plugin and the magics.

A short call is sampled for about 11 ms, unless its median is known within 0.2% sooner, and no
median need be known better than one step of the GPU's timer. A first call is never gated, since
compiling would wait behind the gate.
"""

import dataclasses
import functools
import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, get_args

from kernelgauge.errors import InputError, UnavailableError
from kernelgauge.formats import Cache, Clock, Measurement
from kernelgauge.timing.frameworks import awaited, gpu_of, jax_stream
from kernelgauge.timing.gpu import GpuSampler
from kernelgauge.timing.locking import device_lock
from kernelgauge.timing.sampling import Call, CpuSampler, Gating, Sample, Sampler
from kernelgauge.timing.series import UNTRACED_CALLS, is_refined, past_cold_start, summarise, usable

_FEWEST_ROUNDS = 3
_FIRST_BATCH = 20
_MOST_ROUNDS = 2000

repeating: ContextVar[bool] = ContextVar("repeating", default=False)
"""Whether the running code was called by the timer's loop."""

IsEnough = Callable[[list[list[Sample]]], bool]


@dataclass(frozen=True)
class Method:
    """How to measure. A count that is None is left to the timer."""

    clock: Clock | Literal["auto"] = "auto"
    cache: Cache = "cold"
    max_seconds: float = 0.5
    samples: int | None = None
    warm_ups: int | None = None

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("clock", self.clock, ("auto", *get_args(Clock))),
            ("cache", self.cache, get_args(Cache)),
        ):
            if value not in choices:
                raise InputError(f"{name} is {value!r}; choose one of {', '.join(choices)}")
        if not self.max_seconds > 0:
            raise InputError(f"max_seconds is {self.max_seconds}; give a time above zero")


def measure(
    fn: Callable[..., Any],
    /,
    *args: Any,
    clock: Clock | Literal["auto"] = "auto",
    cache: Cache = "cold",
    max_seconds: float = 0.5,
) -> Measurement:
    """Time `fn(*args)`, on the GPU if the process uses one and by the host's clock otherwise.

    It is repeated until the median is known within 1% or better, or `max_seconds` have passed.
    """
    return measure_call(call_of(fn, args), gpu_of(args), Method(clock, cache, max_seconds))


def measure_call(call: Call, gpu: int | None, method: Method) -> Measurement:
    _, (measurement,) = sample_in_turn([call], gpu, method, lambda series: is_refined(series[0]))
    return measurement


def call_of(function: Callable[..., Any], args: Sequence[Any] = ()) -> Call:
    if not callable(function):
        raise InputError(
            f"got a {type(function).__name__} to time; pass the function and its arguments, "
            "as in measure(fn, x), and not its result"
        )
    return Call(functools.partial(function, *args), Gating())


def sampler_for(gpu: int | None, clock: Clock | Literal["auto"], cache: Cache) -> Sampler:
    if gpu is not None:
        return GpuSampler(gpu, clock, cache)
    if clock not in ("auto", "host"):
        raise UnavailableError(
            f'the clock "{clock}" times a GPU, and none is in use; choose "auto" or "host"'
        )
    return CpuSampler()


def own_sampler(gpu: int | None, clock: Clock | Literal["auto"], cache: Cache) -> Sampler:
    """For the user's own process, where JAX's stream counts as the caller's."""
    if gpu is None:
        return sampler_for(None, clock, cache)
    return GpuSampler(gpu, clock, cache, side_stream=jax_stream(gpu))


def sample_in_turn(
    calls: Sequence[Call], gpu: int | None, method: Method, is_enough: IsEnough
) -> tuple[list[list[Sample]], list[Measurement]]:
    """Sample each call once per round, in a new order each round."""
    warm_ups = 2 if method.warm_ups is None else method.warm_ups
    token = repeating.set(True)
    try:
        if gpu is None and warm_ups:  # the first call may be what starts CUDA
            CpuSampler().run(_awaited(calls, None), timed=False)
            gpu = gpu_of(())
            if gpu is None or method.warm_ups is not None:
                warm_ups -= 1
        with nullcontext() if gpu is None else device_lock(gpu):
            sampler = own_sampler(gpu, method.clock, method.cache)
            found = _sample(sampler, _awaited(calls, gpu), warm_ups, method, is_enough)
    finally:
        repeating.reset(token)
    if gpu is None and (gpu := gpu_of(())) is not None:  # a timed call started it
        return sample_in_turn(calls, gpu, method, is_enough)
    return found


def _awaited(calls: Sequence[Call], gpu: int | None) -> list[Call]:
    return [dataclasses.replace(call, run=awaited(call.run, gpu is not None)) for call in calls]


def _sample(
    sampler: Sampler, calls: Sequence[Call], warm_ups: int, method: Method, is_enough: IsEnough
) -> tuple[list[list[Sample]], list[Measurement]]:
    untraced = sampler.run([*calls] * (warm_ups - 1), timed=False)
    deadline = time.monotonic() + method.max_seconds
    started_ns = time.monotonic_ns()
    untraced += sampler.run(calls if warm_ups else [], timed=False)
    round_ns = time.monotonic_ns() - started_ns if warm_ups else None
    series: list[list[Sample]] = [[] for _ in calls]
    shuffler = random.Random(0)
    while rounds := _next_rounds(series, deadline, round_ns, method.samples, is_enough):
        order = [i for _ in range(rounds) for i in shuffler.sample(range(len(calls)), len(calls))]
        started_ns = time.monotonic_ns()
        for index, sample in zip(order, sampler.run([calls[i] for i in order]), strict=True):
            series[index].append(sample)
        round_ns = (time.monotonic_ns() - started_ns) // rounds
    counted = method.samples is not None  # then no call is added, and no slow start dropped
    if series[0][-1].clock == "cupti" and not counted:
        rounds = int(min(UNTRACED_CALLS, method.max_seconds * 1e9 / 4 / max(1, round_ns or 0)))
        untraced = sampler.run([*calls] * rounds, timed=False)
    on_host = [past_cold_start(untraced[index :: len(calls)]) for index in range(len(calls))]
    return series, [
        summarise(samples, sampler.cache, sampler.warnings, host_samples, counted)
        for samples, host_samples in zip(series, on_host, strict=True)
    ]


def _next_rounds(
    series: list[list[Sample]],
    deadline: float,
    round_ns: int | None,
    wanted: int | None,
    is_enough: IsEnough,
) -> int:
    """Batches double, because reading the clock costs about as much for few calls as for many."""
    if round_ns is None:
        return 1
    done, most = len(series[0]), wanted or _MOST_ROUNDS
    if wanted is None and (done >= most or (done and is_enough(series))):
        return 0
    affordable = min((deadline - time.monotonic()) * 1e9 / max(1, round_ns), most - done)
    fewest = _FEWEST_ROUNDS if wanted is None else 1
    owed = fewest - min(len(usable(samples)) for samples in series)
    return max(0, owed, math.floor(min(affordable, max(_FIRST_BATCH, done), _MOST_ROUNDS)))

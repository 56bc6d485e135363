"""`measure`, and the loop that it shares with `compare`."""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from kernelgauge.errors import InputError, UnavailableError
from kernelgauge.formats import Cache, Clock, Measurement
from kernelgauge.timing.driver import active_gpu
from kernelgauge.timing.gpu import GpuSampler
from kernelgauge.timing.locking import device_lock
from kernelgauge.timing.sampling import Call, CpuSampler, Gating, Sample, Sampler
from kernelgauge.timing.series import is_settled, summarise, usable

_FEWEST_ROUNDS = 3
_FIRST_BATCH = 20
_UNTRACED_ROUNDS = 9
_MOST_ROUNDS = 2000


def measure(
    fn: Callable[..., Any],
    /,
    *args: Any,
    clock: Clock | Literal["auto"] = "auto",
    cache: Cache = "cold",
    max_seconds: float = 0.5,
) -> Measurement:
    """Time `fn(*args)`, on the GPU if the process uses one and by the host's clock otherwise.

    The call is repeated until the median is known within 1% or `max_seconds` have passed.
    """
    _, (measurement,) = sample_in_turn(
        [fn], args, clock, cache, max_seconds, lambda series: is_settled(series[0])
    )
    return measurement


def sampler_for(gpu: int | None, clock: Clock | Literal["auto"], cache: Cache) -> Sampler:
    if gpu is not None:
        return GpuSampler(gpu, clock, cache)
    if clock not in ("auto", "host"):
        raise UnavailableError(
            f'the clock "{clock}" times a GPU, and none is in use; choose "auto" or "host"'
        )
    return CpuSampler()


def sample_in_turn(
    functions: Sequence[Callable[..., Any]],
    args: Sequence[Any],
    clock: Clock | Literal["auto"],
    cache: Cache,
    max_seconds: float,
    is_enough: Callable[[list[list[Sample]]], bool],
) -> tuple[list[list[Sample]], list[Measurement]]:
    """Sample each function once per round, in a new order each round."""
    _check_arguments(functions, clock, cache, max_seconds)
    calls = [Call(functools.partial(function, *args), Gating()) for function in functions]
    gpu = _gpu_of(args)
    if gpu is None:  # the first call may be what starts CUDA
        for call in calls:
            call.run()
        gpu = active_gpu()
    with contextlib.nullcontext() if gpu is None else device_lock(gpu):
        sampler = sampler_for(gpu, clock, cache)
        if gpu is not None:
            sampler.run(calls, timed=False)
        deadline = time.monotonic() + max_seconds
        round_ns = sum(s.finished_ns - s.called_ns for s in sampler.run(calls, timed=False))
        series: list[list[Sample]] = [[] for _ in calls]
        shuffler = random.Random(0)
        while rounds := _next_rounds(series, deadline - time.monotonic(), round_ns, is_enough):
            order = [
                i for _ in range(rounds) for i in shuffler.sample(range(len(calls)), len(calls))
            ]
            started_ns = time.monotonic_ns()
            for index, sample in zip(order, sampler.run([calls[i] for i in order]), strict=True):
                series[index].append(sample)
            round_ns = (time.monotonic_ns() - started_ns) // rounds
        untraced: list[Sample] = []
        if series[0][-1].clock == "cupti":
            rounds = min(_UNTRACED_ROUNDS, int(max_seconds * 1e9 / 4 / max(1, round_ns)))
            untraced = sampler.run(calls * rounds, timed=False)
    return series, [
        summarise(samples, sampler.cache, sampler.warnings, untraced[index :: len(calls)])
        for index, samples in enumerate(series)
    ]


def _next_rounds(
    series: list[list[Sample]],
    seconds_left: float,
    round_ns: int,
    is_enough: Callable[[list[list[Sample]]], bool],
) -> int:
    """Batches double, because reading the clock costs about as much for few calls as for many."""
    done = len(series[0])
    if done >= _MOST_ROUNDS or (done and is_enough(series)):
        return 0
    affordable = int(min(seconds_left * 1e9 / max(1, round_ns), _MOST_ROUNDS - done))
    owed = _FEWEST_ROUNDS - min(len(usable(samples)) for samples in series)
    return max(0, owed, min(affordable, max(_FIRST_BATCH, done)))


def _gpu_of(args: Sequence[Any]) -> int | None:
    for argument in args:
        if getattr(argument, "is_cuda", False) is True:
            return int(argument.device.index)
    return active_gpu()


def _check_arguments(
    functions: Sequence[object], clock: str, cache: str, max_seconds: float
) -> None:
    for function in functions:
        if not callable(function):
            raise InputError(
                f"got a {type(function).__name__} to time; pass the function and its arguments, "
                "as in measure(fn, x), and not its result"
            )
    for name, value, choices in (
        ("clock", clock, ("auto", *get_args(Clock))),
        ("cache", cache, get_args(Cache)),
    ):
        if value not in choices:
            raise InputError(f"{name} is {value!r}; choose one of {', '.join(choices)}")
    if not max_seconds > 0:
        raise InputError(f"max_seconds is {max_seconds}; give a time above zero")

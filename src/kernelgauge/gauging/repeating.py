"""Times a call that has been made, by making it again on its restored state.

The test has its result already. Afterwards everything is put back as that first call left it.
"""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from kernelgauge.formats import Measurement
from kernelgauge.gauging import effects, kinds
from kernelgauge.gauging.arrays import is_a
from kernelgauge.gauging.behavior import Observed, observe, sameness
from kernelgauge.gauging.cells import Cell, global_generators
from kernelgauge.gauging.records import Timing
from kernelgauge.gauging.snapshots import Snapshot
from kernelgauge.gauging.speed import drift, plain_pace
from kernelgauge.gauging.surroundings import Surroundings
from kernelgauge.gauging.trampolines import undiverted
from kernelgauge.timing.driver import hardware_name
from kernelgauge.timing.frameworks import finish, gpu_of
from kernelgauge.timing.measuring import Method, measure_call
from kernelgauge.timing.sampling import Call, Gating

_ROUNDS = 3
_PAUSES_S = (0.02, 0.05, 0.1, 0.2, 0.2, 0.4)
_BUSY = 1.1
_LONGEST_SECOND_LOOKS_S = 5


class Unrepeatable(Exception):
    """Its text says why."""


@dataclass
class Made:
    """A call that has returned, and the state around it."""

    function: Callable[..., Any]
    run: Callable[[], Any]
    arguments: Mapping[str, object]
    result: Any
    before: Snapshot
    drawn_from: list[Cell]
    """The global generators that it used, as they were."""
    after: Snapshot
    returned: Snapshot
    observed: Observed


def repeat(
    made: Made, package: str, method: Method, baseline: Timing | None
) -> tuple[Timing, Measurement]:
    if made.before.obstacle:
        raise Unrepeatable(made.before.obstacle)
    around = Surroundings(made.function, package, made.after)
    if around.obstacle:
        raise Unrepeatable(around.obstacle)
    changed = made.before.changed_cells(made.after)
    if lasting := next((cell for cell in changed if not cell.can_be_restored()), None):
        raise Unrepeatable(f"it changes more of {lasting.name} than its values")

    def reset() -> None:
        for cell in (*changed, *made.drawn_from):
            cell.restore()

    tensors = [thing for thing in made.before.seen.values() if is_a(thing, "torch", "Tensor")]
    generators = Snapshot(dict(global_generators()))
    kept = [*made.after.cells, *made.returned.cells, *around.cells, *generators.cells]
    with _put_back(kept), effects.unnoticed(), effects.no_backward_through(tensors):
        try:
            with undiverted(), _spare_cupy_generators() as cupy_generators:
                is_remembered = _try_once(made, reset, around, cupy_generators)
                found = _best_timing(made, reset, method, baseline)
        except effects.Refused as refusal:
            raise Unrepeatable(f"it {refusal}") from None
        except (Unrepeatable, KeyboardInterrupt):
            raise
        except BaseException as error:  # noqa: BLE001  # the user's code may skip or exit too
            raise Unrepeatable(f"a repeat raised {type(error).__name__}: {error}") from None
    if is_remembered and found[1].device is None:
        raise Unrepeatable("a repeat returns the remembered result")
    return found


def _try_once(
    made: Made, reset: Callable[[], None], around: Snapshot, cupy_generators: Mapping[int, Any]
) -> bool:
    """Check that a repeat does what the call did. Returns whether it gave the very same object."""
    reset()
    effects.guard()
    result = made.run()
    effects.release()
    finish(result)
    if lasting := next((cell for cell in around.cells if cell.has_changed()), None):
        raise Unrepeatable(f"each call changes {lasting.name}")
    after = Snapshot(made.arguments, like=made.after)
    again = observe(made.before, after, Snapshot({"result": result}, like=made.returned), None)
    first = made.observed
    verdict, reason = sameness(first.behavior, first.load, again, None)
    if verdict == "changed" and not cupy_generators:
        first.behavior.erratic = True
        raise Unrepeatable(f"a repeat does something else ({reason})")
    is_constant = kinds.is_atom(result) or (
        type(result) is tuple and all(map(kinds.is_atom, result))
    )
    return result is made.result and not is_constant and id(result) not in made.after.seen


def _best_timing(
    made: Made, reset: Callable[[], None], method: Method, baseline: Timing | None
) -> tuple[Timing, Measurement]:
    """The quickest of a few measurements: a busy machine only ever adds time."""
    started = time.monotonic()
    found = [_timing(made, reset, method)]
    while len(found) < _ROUNDS and time.monotonic() - started < 2 * _ROUNDS * method.max_seconds:
        found.append(_timing(made, reset, method))
    found.sort(key=_eager_ms)
    best = found[0]
    best[0].unrest = _eager_ms(found[:2][-1]) / max(_eager_ms(best), 1e-9) - 1
    if baseline is None:
        return best
    # A call that looks slower gets more chances, and a host that is busy some time to calm down.
    started = time.monotonic()
    for pause_s in _PAUSES_S:
        is_late = time.monotonic() - started > _LONGEST_SECOND_LOOKS_S
        if is_late or plain_pace(baseline, best[0]).speed != "slower":
            break
        time.sleep(pause_s if drift(baseline, best[0]) > _BUSY else _PAUSES_S[0])
        again = _timing(made, reset, method)
        if plain_pace(baseline, again[0]).speed != "slower" or _eager_ms(again) < _eager_ms(best):
            best = again
    return best


def _eager_ms(found: tuple[Timing, Measurement]) -> float:
    return max(found[1].latency_ms, found[1].host_ms)


def _timing(made: Made, reset: Callable[[], None], method: Method) -> tuple[Timing, Measurement]:
    yardsticks_ns: list[int] = []

    def prepare() -> None:
        yardsticks_ns.append(_yardstick_ns())
        reset()
        effects.guard()

    call = Call(made.run, Gating(), reset=prepare, after=lambda _: effects.release())
    gpu = gpu_of(made.before.seen.values())
    measurement = measure_call(call, gpu, replace(method, clock="auto") if gpu is None else method)
    return timing_of(measurement, gpu, median(yardsticks_ns) / 1e6), measurement


def _yardstick_ns() -> int:
    started_ns = time.perf_counter_ns()
    sum(number * number for number in range(100))
    return time.perf_counter_ns() - started_ns


def timing_of(measurement: Measurement, gpu: int | None, yardstick_ms: float | None) -> Timing:
    estimates = {"device": measurement.device, "host": measurement.host}
    bare = {k: v.model_copy(update={"samples_ms": ()}) for k, v in estimates.items() if v}
    return Timing(
        measurement=measurement.model_copy(update=bare),
        samples=len(measurement.latency.samples_ms),
        hardware=hardware_name(gpu if measurement.device else None),
        yardstick_ms=yardstick_ms,
    )


@contextmanager
def _put_back(cells: list[Cell]) -> Iterator[None]:
    try:
        yield
    finally:
        finish()
        for cell in cells:
            if cell.can_be_restored() and cell.has_changed():
                cell.restore()
        finish()


@contextmanager
def _spare_cupy_generators() -> Iterator[Mapping[int, Any]]:
    """CuPy can't rewind its generators, so repeats get others. Yields those that they made."""
    module: Any = sys.modules.get("cupy.random._generator")
    if module is None:
        yield {}
        return
    kept, module._random_states = module._random_states, {}
    try:
        yield module._random_states
    finally:
        module._random_states = kept

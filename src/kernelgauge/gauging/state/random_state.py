"""The states of random number generators, as cells."""

import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from kernelgauge.gauging.state.arrays import is_a
from kernelgauge.gauging.state.cells import Cell


def global_generators() -> Iterator[tuple[str, object]]:
    yield "the state of random", random._inst
    if (numpy := sys.modules.get("numpy.random")) is not None:
        yield "the state of numpy.random", numpy.mtrand._rand
        if type(entropy := numpy.bit_generator.randbits.__self__) is random.Random:  # see `Seeds`
            yield "the seed of NumPy's next generator", entropy
    if (torch := sys.modules.get("torch")) is not None:
        yield "torch's random state", torch.default_generator
        for index, generator in enumerate(torch.cuda.default_generators):
            yield f"torch's random state on cuda:{index}", generator


def generator_cell(name: str, thing: Any) -> Cell | None:
    """None unless it is a generator of random numbers whose state can be read."""
    if is_a(thing, "random", "Random") and not is_a(thing, "random", "SystemRandom"):
        return _state_cell(name, thing.getstate, thing.setstate)
    if is_a(thing, "numpy.random", "RandomState"):
        return _state_cell(name, lambda: thing.get_state(legacy=False), thing.set_state)
    if is_a(thing, "numpy.random", "Generator"):
        bits = thing.bit_generator
        return _state_cell(name, lambda: bits.state, functools.partial(setattr, bits, "state"))
    if is_a(thing, "torch", "Generator"):
        torch = sys.modules["torch"]
        return _state_cell(
            name,
            lambda: thing.get_state().numpy(),
            lambda state: thing.set_state(torch.from_numpy(state)),
        )
    return None


def _state_cell(name: str, read: Callable[[], Any], write: Callable[[Any], object]) -> Cell:
    state = read()
    return Cell(name, lambda: [_as_text(read())], lambda _: write(state))


def _as_text(state: Any) -> str:
    if isinstance(state, dict):
        return ",".join(map(_as_text, state.values()))
    return state.tobytes().hex() if hasattr(state, "tobytes") else repr(state)

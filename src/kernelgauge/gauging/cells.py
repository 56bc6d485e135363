"""Pieces of mutable state, each remembered so that it can be checked and put back."""

import functools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernelgauge.gauging.arrays import Array, is_a

ABSENT = object()
_PLAIN = (int, float, complex, str, bytes)


class Cell:
    """State that `read` gives as a flat sequence, and `write` takes as one."""

    def __init__(
        self, name: str, read: Callable[[], Sequence[Any]], write: Callable[[Any], object]
    ) -> None:
        self.name, self._read, self._write = name, read, write
        self.saved = read()

    def has_changed(self) -> bool:
        now = self._read()
        return len(now) != len(self.saved) or not all(map(_is_same, now, self.saved))

    def can_be_restored(self) -> bool:
        return True

    def restore(self) -> None:
        self._write(self.saved)


class ArrayCell(Cell):
    def __init__(self, name: str, array: Array) -> None:
        self.name, self.array = name, array
        self.contents, self._form = array.read(), array.form()

    def has_changed(self) -> bool:
        return not self.can_be_restored() or not self.array.read().equals(self.contents)

    def can_be_restored(self) -> bool:
        return self.array.form() == self._form

    def restore(self) -> None:
        self.array.write(self._staged)

    @functools.cached_property
    def _staged(self) -> Any:
        return self.array.stage(self.contents)


def _is_same(now: object, saved: object) -> bool:
    return now is saved or (type(now) is type(saved) and type(now) in _PLAIN and now == saved)


def container_cell(name: str, container: Any) -> Cell:
    """For a dict, list, deque, set or bytearray."""

    def read() -> list[Any]:
        if isinstance(container, dict):
            return [part for item in container.items() for part in item]
        return sorted(container, key=id) if isinstance(container, set) else list(container)

    def write(saved: list[Any]) -> None:
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(saved[::2], saved[1::2], strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(saved)

    return Cell(name, read, write)


def entry_cell(name: str, mapping: dict[str, Any], key: str) -> Cell:
    def write(saved: list[Any]) -> None:
        mapping[key] = saved[0]
        if saved[0] is ABSENT:
            del mapping[key]

    return Cell(name, lambda: [mapping.get(key, ABSENT)], write)


def attribute_cell(name: str, holder: object, attribute: str) -> Cell:
    def read() -> list[Any]:
        if isinstance(holder, type):
            return [vars(holder).get(attribute, ABSENT)]
        try:
            return [getattr(holder, attribute)]
        except (AttributeError, ValueError):  # an empty slot, or an empty cell of a closure
            return [ABSENT]

    def write(saved: list[Any]) -> None:
        if saved[0] is not ABSENT:
            setattr(holder, attribute, saved[0])
        elif read()[0] is not ABSENT:
            delattr(holder, attribute)

    return Cell(name, read, write)


def version_cell(name: str, tensor: Any) -> Cell:
    """Autograd refuses a saved tensor whose version has moved, whatever it holds."""
    put = functools.partial(sys.modules["torch"]._C._autograd._unsafe_set_version_counter, [tensor])
    return Cell(name, lambda: [tensor._version], put)


class GeneratorCell(Cell):
    def __init__(self, name: str, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        state = read()
        super().__init__(name, lambda: [_as_text(read())], lambda _: write(state))


def _as_text(state: Any) -> str:
    if isinstance(state, dict):
        return ",".join(map(_as_text, state.values()))
    return state.tobytes().hex() if hasattr(state, "tobytes") else repr(state)


def generator_cell(name: str, thing: Any) -> GeneratorCell | None:
    """None unless it is a generator of random numbers whose state can be read."""
    if is_a(thing, "random", "Random") and not is_a(thing, "random", "SystemRandom"):
        return GeneratorCell(name, thing.getstate, thing.setstate)
    if is_a(thing, "numpy.random", "RandomState"):
        return GeneratorCell(name, lambda: thing.get_state(legacy=False), thing.set_state)
    if is_a(thing, "numpy.random", "Generator"):
        bits = thing.bit_generator
        return GeneratorCell(name, lambda: bits.state, functools.partial(setattr, bits, "state"))
    if is_a(thing, "torch", "Generator"):
        torch = sys.modules["torch"]
        return GeneratorCell(
            name,
            lambda: thing.get_state().numpy(),
            lambda state: thing.set_state(torch.from_numpy(state)),
        )
    return None


def global_generators() -> Iterator[tuple[str, object]]:
    yield "the state of random", random._inst
    if (numpy := sys.modules.get("numpy.random")) is not None:
        yield "the state of numpy.random", numpy.mtrand._rand
    if (torch := sys.modules.get("torch")) is not None:
        yield "torch's random state", torch.default_generator
        for index, generator in enumerate(torch.cuda.default_generators):
            yield f"torch's random state on cuda:{index}", generator

"""Gives tensors without memory the Python attributes of the real ones, and notes which are read."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kernelgauge.runtime.capturing.names import is_framework
from kernelgauge.runtime.capturing.objects import replacing


class TensorAttributes:
    def __init__(self) -> None:
        self.read: dict[int, dict[str, Any]] = {}
        """By the id of the real tensor. One that it lacks is `...`."""
        self.written: list[str] = []

    @contextlib.contextmanager
    def lending(self, kind: type, real: Mapping[int, torch.Tensor]) -> Iterator[None]:
        """`real` has the tensors by the ids of their stand-ins, whose class is `kind`."""
        plain_set: Any = kind.__setattr__

        def get(fake: object, name: str) -> Any:
            if id(fake) in real and _is_from_model():
                value = getattr(real[id(fake)], name, ...)
                self.read.setdefault(id(real[id(fake)]), {})[name] = value
                if value is not ...:
                    return value
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")

        def put(fake: object, name: str, value: Any) -> None:
            if _is_from_model() and not hasattr(torch.Tensor, name):
                self.written.append(name)
            plain_set(fake, name, value)

        with replacing({(kind, "__getattr__"): get, (kind, "__setattr__"): put}):
            yield


def _is_from_model() -> bool:
    """Of the function that calls this one."""
    return not is_framework(sys._getframe(2).f_globals.get("__name__"))

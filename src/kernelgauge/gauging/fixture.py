"""The `gauge` fixture."""

from collections.abc import Callable
from typing import Any

import pytest

from kernelgauge.errors import InputError
from kernelgauge.formats import Measurement
from kernelgauge.gauging.diverting.targets import Target
from kernelgauge.gauging.run_hooks import RunHooks

__tracebackhide__ = True


class Gauge:
    def __init__(self, hooks: RunHooks, item: pytest.Item) -> None:
        self._recorder = hooks.recorder
        if self._recorder.owner.name != hooks.name_of(item):  # it woke the plugin
            hooks.enter_test(item)
        self.measurement: Measurement | None = None
        """That of the last call."""

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Gauge `function(*args, **kwargs)`, and return its result."""
        if not callable(function):
            raise InputError(
                f"got a {type(function).__name__} to gauge; pass the function and its arguments, "
                "as in gauge(fn, x), and not its result"
            )
        self.measurement = None
        target = Target(str(getattr(function, "__module__", None)), "")
        result, self.measurement = self._recorder.gauge(target, function, args, kwargs)
        return result

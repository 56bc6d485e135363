"""What adapters share: the `Patch` record, and trying to dispatch. Dynamo traces this too."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from kernelgauge.runtime.adapters.left_alone import leave
from kernelgauge.runtime.switch import MISS, UNCACHED, Args, switch, thread
from kernelgauge.torch_internals import constant_when_compiled

Function = Callable[..., Any]
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_TENSOR = torch.Tensor
_HARMLESS_TO_REPLACE = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__slots__"),
    *("__firstlineno__", "__static_attributes__", "__slotnames__", "__init_subclass__"),
    *("__new__", "__init__", "__repr__", "__deepcopy__", "__reduce_ex__", "__setstate__"),
}
_subclasses: dict[type, bool] = {}


class Patch(NamedTuple):
    module: str
    attribute: str
    """A dotted path from the module."""
    family: str
    """How the names of the definitions that it can reach begin."""
    wrap: Callable[[Function], Any]


def try_dispatch(operator: tuple[Any, ...], args: Args) -> Any:
    """The kernel's result, or MISS. Library calls from within a kernel are not dispatched again."""
    if switch.unread:
        switch.read_environment()
    if switch.off:
        return MISS
    if switch.is_compiling():
        return switch.in_compiled_code(operator, args)
    if thread.busy:
        return MISS
    thread.busy = True
    try:
        return switch.routes[operator](args)
    finally:
        thread.busy = False


def is_plain_tensor(value: Any) -> bool:
    """Whether torch's operators treat it as any other tensor, so that a kernel escapes nothing."""
    kind = type(value)
    return kind in _PLAIN_TENSORS or (issubclass(kind, torch.nn.Parameter) and _only_adds(kind))


@constant_when_compiled
def _only_adds(kind: type) -> bool:
    """Whether this subclass of Parameter replaces nothing of a tensor, as with vLLM's weights."""
    if kind not in _subclasses:
        added = [base for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__]
        replaced = {name for base in added for name in vars(base)} & {*dir(torch.nn.Parameter)}
        _subclasses[kind] = replaced <= _HARMLESS_TO_REPLACE
    return _subclasses[kind]


def why_not_plain(value: Any) -> str:
    return "a tensor subclass" if isinstance(value, torch.Tensor) else "not a tensor"


def why_not_dense(*values: Any) -> str | None:
    """None if all are plain, strided tensors of one dtype that the definitions have."""
    for value in values:
        if not is_plain_tensor(value):
            return why_not_plain(value)
        if value.layout is not torch.strided or value.is_nested:
            return "not a dense tensor"
        if type(value.numel()) is not int:  # under torch.jit.trace, sizes are tensors
            return "under a torch transform or mode"
        if value.dtype not in FLOATS or value.dtype is not values[0].dtype:
            return "another dtype"
    return None


def try_cached(cache_key: Hashable, x: Any, other: Any) -> Any:
    """The outcome of a call like one that `try_dispatch_rows` has had, or else UNCACHED.

    One guard on the two tensors stands for all of an adapter's checks, so `cache_key` must hold
    the call's other arguments.
    """
    if switch.is_compiling() or switch.off or thread.busy or type(x) is not _TENSOR:
        return UNCACHED
    if type(other) not in _PLAIN_TENSORS and not is_plain_tensor(other):
        return UNCACHED
    thread.busy = True
    try:
        return switch.adapter_cache[cache_key]((x, other))
    finally:
        thread.busy = False


def try_dispatch_rows(
    cache_key: Hashable,
    operator: tuple[Any, ...],
    width: int,
    x: Any,
    other: Any,
    flatten_other: bool = False,
) -> Any:
    """For operators that take each row of `x` by itself, whatever its leading axes.

    `other` is a plain tensor, and `operator` has its dtype. `flatten_other` says that it has the
    leading axes of `x` too.
    """
    if reason := why_not_dense(x, other):
        return leave(operator[0], operator[1], reason)
    if not (width and x.dim() and x.shape[-1] == width):
        return leave(operator[0], operator[1], "another shape")
    if not x.is_contiguous():
        return leave(operator[0], operator[1], "not contiguous")
    flat = x, other
    if x.dim() != 2:
        flat = x.view(-1, width), other.view(-1, width) if flatten_other else other
    result = try_dispatch(operator, flat)
    if not (switch.is_compiling() or switch.off or thread.busy):
        switch.cache_call(cache_key, operator, (x, other), flat)
    return result if result is MISS or x.dim() == 2 else result.view(*x.shape[:-1], result.shape[1])

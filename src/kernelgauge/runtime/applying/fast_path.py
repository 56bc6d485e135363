"""The path of a call that has been seen before: one look-up, and one guard in torch's C++.

Any other call goes on to the applier's slow path, which finds its miss reason with the functions
here: they must cover all that makes a call leave the fast path.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.autograd import forward_ad

from kernelgauge.formats import Definition, DType
from kernelgauge.runtime.applying.dispatch_table import DispatchEntry
from kernelgauge.runtime.sizes_and_scalars import Scalar, rounded
from kernelgauge.runtime.switch import MISS, Args, Route
from kernelgauge.torch_internals import (
    capture_query,
    has_tangents,
    is_transformed,
    negated_view,
    tensor_guard,
)

ALIGNMENT = 16
"""Of every tensor's address. Kernels were checked on aligned ones, and vector loads need it."""
_MAX_KEYS = 4096
_MAX_GUARDS_PER_KEY = 64

# Loops over the arguments would cost more than all the checks together. A guard aborts the process
# if it gets a tensor without strides: a nested one, or one whose `data_ptr` raises.
_TEMPLATE = """
def route(args):
    if len(args) != {count}:
        return otherwise(args)
    try:
        [{arguments}] = args
        known = () if ({addresses}) % ALIGNMENT or {nested} else cache[{key}]
    except Exception:
        return otherwise(args)
    for guarded in known:
        if guarded.fits({tensors}):
            if (guarded.requires_grad and is_grad_enabled()) or forward_ad._current_level >= 0:
                break
            entry = guarded.graph if guarded.graph is not None and is_capturing() else guarded.eager
            entry.calls += 1
            return entry.run({arguments})
    return otherwise(args)

def key_of({arguments}):
    return {key}
"""


def is_autocast(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)


def transient_miss_reason(tensors: Sequence[torch.Tensor]) -> str | None:
    """Reasons that a guard can't see. If one were cached, later calls would miss without it."""
    wanted = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if wanted or has_tangents():
        return "needs gradients"
    if is_transformed():
        return "under a torch transform or mode"
    if any(t.layout is not torch.strided or t.is_nested or t.is_meta for t in tensors):
        return "not a dense tensor"
    if any(tensor.data_ptr() % ALIGNMENT for tensor in tensors):
        return "not aligned"
    return None


def cacheable_miss_reason(tensors: Sequence[torch.Tensor]) -> str | None:
    """Reasons that a guard sees, so that the fast path can cache the miss."""
    if len({tensor.device for tensor in tensors}) != 1:
        return "not on one device"
    if not all(tensor.is_contiguous() and not tensor.is_neg() for tensor in tensors):
        return "not contiguous"
    return "under autocast" if is_autocast(tensors[0].device) else None


@dataclass(slots=True)
class _GuardedEntry:
    fits: Callable[..., bool]
    requires_grad: bool
    eager: DispatchEntry
    graph: DispatchEntry | None
    """None if capturing makes no difference."""


@functools.cache
def guards_work() -> bool:
    """Guards are private to torch. If they have changed, every call takes the slow path."""
    x = torch.empty(2, 2, device="cpu", dtype=torch.float32)
    others = [x.half(), x[:1], x.t(), x.to("meta"), x.clone().requires_grad_(), negated_view(x)]
    try:
        fits = tensor_guard([x])
        with torch.autocast("cpu", enabled=not torch.is_autocast_enabled("cpu")):
            sees_autocast = not fits(x) or x.is_inference()
        return sees_autocast and fits(x.clone()) and not any(map(fits, others))
    except (AttributeError, TypeError, RuntimeError):
        return False


def _scalar_keys(tested: Set[Scalar]) -> Callable[[Any], Hashable]:
    """All untested values share one key. Else each new position or seed would add an entry."""

    @functools.lru_cache(maxsize=_MAX_KEYS, typed=True)
    def key(value: Any) -> Hashable:
        if type(value) not in (bool, int, float):
            raise TypeError("not a scalar")
        return value if value in tested or rounded(value, DType.FLOAT32) in tested else None

    return key


class FastPath:
    """Caches the dispatch entries of one calling style, behind guards. Cleared when full."""

    def __init__(
        self,
        is_tensor: list[bool],
        sized: Sequence[int],
        scalars: Set[Scalar],
        otherwise: Route,
    ) -> None:
        """`sized` are the places of the tensors whose sizes tell the calls apart."""
        self._is_tensor = is_tensor
        self._entries: dict[Any, list[_GuardedEntry]] = {}
        names = [f"a{index}" for index in range(len(self._is_tensor))]
        tensors = list(itertools.compress(names, self._is_tensor))
        parts = [f"a{at}.nbytes" for at in sized]
        parts += [f"scalar_key({name})" for name in names if name not in tensors]
        scope: dict[str, Any] = {
            "cache": self._entries,
            "otherwise": otherwise,
            "scalar_key": _scalar_keys(scalars),
            "ALIGNMENT": ALIGNMENT,
            "forward_ad": forward_ad,
            "is_grad_enabled": torch.is_grad_enabled,
            "is_capturing": capture_query(),
        }
        source = _TEMPLATE.format(  # no name from the dataset gets into this source
            count=len(names),
            arguments=", ".join(names),
            key=", ".join(parts) or "None",
            tensors=", ".join(tensors),
            addresses=" | ".join(f"{name}.data_ptr()" for name in tensors) or "0",
            nested=" or ".join(f"{name}.is_nested" for name in tensors) or "False",
        )
        exec(compile(source, "<kernelgauge route>", "exec"), scope)
        self.route: Route = scope["route"]
        self._key_of: Callable[..., Any] = scope["key_of"]

    def add(self, args: Args, eager: DispatchEntry, graph: DispatchEntry) -> None:
        if [
            isinstance(value, torch.Tensor) for value in args
        ] != self._is_tensor or not guards_work():
            return
        tensors = list(itertools.compress(args, self._is_tensor))
        fits = tensor_guard(tensors)
        if not fits(*tensors):
            return
        known = self._entries.setdefault(self._key_of(*args), [])
        if len(self._entries) > _MAX_KEYS or len(known) >= _MAX_GUARDS_PER_KEY:
            self.clear()
        requires_grad = any(tensor.requires_grad for tensor in tensors)
        known.append(_GuardedEntry(fits, requires_grad, eager, None if graph is eager else graph))

    def clear(self) -> None:
        self._entries.clear()


def fast_path_for(
    definition: Definition, with_destinations: bool, scalars: Set[Scalar], otherwise: Route
) -> FastPath:
    is_tensor = [spec.shape is not None for spec in definition.inputs.values()]
    is_tensor += [True for _ in definition.outputs if with_destinations]
    bound = {name for name, _ in definition.var_axes_bindings.values()}
    sized = [at for at, name in enumerate(definition.inputs) if name in bound]
    return FastPath(is_tensor, sized, scalars, otherwise)


def with_flattening(
    entry: DispatchEntry, definitions: Mapping[str, Definition], args: Args, flat: Args
) -> DispatchEntry:
    """Wraps `entry`, whose kernel takes matrices like `flat`, to take tensors like `args`.

    Calls are counted on `entry`, since the dispatch table does not hold the wrapper.
    """
    if not entry.is_hit or flat[0] is args[0]:
        return entry
    definition = definitions[entry.definition]
    axes = definition.get_axes_values([tensor.shape for tensor in flat])
    [output] = definition.get_output_shapes(axes)
    shape = (*args[0].shape[:-1], *(output or ())[1:])
    (rows, width), flatten_other = flat[0].shape, flat[1] is not args[1]

    def run(x: Any, other: Any) -> Any:
        entry.calls += 1
        result = entry.run(x.view(rows, width), other.view(rows, width) if flatten_other else other)
        return result if result is MISS else result.view(*shape)

    return replace(entry, run=run)

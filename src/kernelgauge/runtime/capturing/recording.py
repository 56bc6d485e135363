"""Notes each function of torch that a call uses, as it was written and with symbolic sizes."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from kernelgauge.runtime.capturing.modes import autocast_dtype
from kernelgauge.runtime.capturing.objects import Uncapturable
from kernelgauge.torch_internals import is_factory, operator_body, operator_path, version_of

_MOST_STATEMENTS = 5000
_NAMESPACES = {
    "torch.Tensor": torch.Tensor,
    "torch.nn.functional": torch.nn.functional,
    "torch": torch,
}
_READ_VALUES = {"item", "tolist", "numpy", "__array__", "data_ptr", "__bool__", "__dlpack__"}


@dataclass
class Statement:
    function: str
    """Its full name, such as `torch.Tensor.add`."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    mutates: bool
    autocast: torch.dtype | None = None

    @property
    def operands(self) -> list[torch.Tensor]:
        return [*flat_tensors((self.args, [*self.kwargs.values()]))]

    @property
    def may_index(self) -> bool:
        """By integers in a tensor or a list, whose range only the device checks."""
        # A dilated window can lie wholly in the padding. Its backward then writes out of bounds.
        if "max_pool" in self.function:
            dilation = self.kwargs.get("dilation", self.args[4] if len(self.args) > 4 else 1)
            return {*(dilation if isinstance(dilation, tuple | list) else [dilation])} != {1}
        if self.function.endswith("etitem__"):
            index = self.args[1]
            if list in map(type, index if isinstance(index, tuple) else [index]):
                return True
        return any(not (t.is_floating_point() or t.dtype is torch.bool) for t in self.operands)


def flat_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from flat_tensors(item)
    elif isinstance(value, slice):
        yield from flat_tensors((value.start, value.stop, value.step))


class Recorder(TorchFunctionMode):
    def __init__(self, inputs: list[torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self.statements: list[Statement] = []
        self._inputs, self._device = {*map(id, inputs)}, device
        self._known = {*self._inputs}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (path := operator_path(func)) and not path.startswith("aten."):
            if (body := operator_body(func, self._device.type)) is None:
                raise Uncapturable(f"calls the operator {path}, which has no body in Python")
            with self:
                return body(*args, **kwargs)
        if (name := getattr(func, "__name__", "")) in _READ_VALUES:
            raise Uncapturable(f"reads a tensor's values in Python, by {name}")
        statement = Statement(
            "", _frozen(args), {k: _frozen(v) for k, v in kwargs.items()}, None, False
        )
        operands = statement.operands
        if any(id(tensor) not in self._known for tensor in operands):
            raise Uncapturable("uses a tensor that is neither an argument nor an attribute of one")
        versions = [*map(version_of, operands)]
        if name.startswith("conv_transpose"):
            _pin_channels(*args, **kwargs)
        is_grouped = name.endswith("grouped_mm") and "scaled" not in name
        result = _fake_grouped_mm(func, *args, **kwargs) if is_grouped else func(*args, **kwargs)
        statement.result = _frozen(result)
        statement.mutates = versions != [*map(version_of, operands)]
        made = [*flat_tensors(result)]
        # Whether `contiguous` copies depends on the device's kernels, so it always stays.
        is_kept = name == "contiguous" and id(result) not in self._inputs
        is_idle = bool(operands) and result is operands[0] and not is_kept
        if statement.mutates or (made and not is_idle):
            self._add(func, statement, made)
        return result

    def _add(self, func: Any, statement: Statement, made: list[torch.Tensor]) -> None:
        if len(self.statements) >= _MOST_STATEMENTS:
            raise Uncapturable(f"calls more than {_MOST_STATEMENTS:,} functions of torch")
        statement.function, statement.autocast = _full_name(func), autocast_dtype(self._device)
        statement.kwargs = _without_defaults(func, statement.kwargs)
        if is_factory(func) and not statement.operands and made[0].device == self._device:
            statement.kwargs["device"] = self._device
        self._known.update(map(id, made))
        self.statements.append(statement)


def _pin_channels(input: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    """On fake tensors, torch 2.8 does not compare a transposed convolution's channels with its
    weight's, so they would stay a variable size.
    """
    if input.shape[1 - weight.dim()] != weight.shape[0]:
        raise Uncapturable("has a transposed convolution whose channels differ from its weight's")


def _fake_grouped_mm(
    func: Any, mat_a: torch.Tensor, mat_b: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """The real `grouped_mm` takes any float type, but on fake tensors it takes only bfloat16."""
    return func(mat_a.bfloat16(), mat_b.bfloat16(), *args, **kwargs).to(mat_a.dtype)


def _frozen(value: Any) -> Any:
    """A list may change after the call that it was given to."""
    if isinstance(value, list):
        return [*map(_frozen, value)]
    return tuple(map(_frozen, value)) if isinstance(value, tuple) else value


def _full_name(func: Callable[..., Any]) -> str:
    if path := operator_path(func):
        return f"torch.ops.{path}"
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return f"torch.Tensor.{func.__self__.__name__}.__get__"  # type: ignore[attr-defined]
    for prefix, namespace in _NAMESPACES.items():
        # An adapter or a target may have wrapped it.
        if inspect.unwrap(getattr(namespace, name, object)) is inspect.unwrap(func):
            return f"{prefix}.{name}"
    if found := resolve_name(func):
        return str(found)
    raise Uncapturable(f"calls {name or func}, which has no public name in torch")


def _without_defaults(func: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """torch's Python functions pass on all of their parameters, given or not."""
    if not inspect.isfunction(inspect.unwrap(func)):
        return kwargs
    defaults = {name: p.default for name, p in inspect.signature(func).parameters.items()}
    return {
        name: value
        for name, value in kwargs.items()
        if not (type(value) is type(defaults.get(name, ...)) and value == defaults[name])
    }

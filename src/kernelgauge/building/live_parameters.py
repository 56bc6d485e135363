"""Builds a KernelBench model again, with other values for parameters that start as ones or zeros.

They get them while it is being built, so that a model which folds them into its weights is right.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

from kernelgauge.building.same_weights import SharedWeights, copy_into, is_constant
from kernelgauge.checking.inputs import generator_for

_STATISTICS = ("running_mean", "running_var")


class Constant(NamedTuple):
    """A trainable parameter, or a norm's running statistic, that is all ones or all zeros."""

    fill: int
    shape: tuple[int, ...]
    """Without its axes of size 1."""
    is_parameter: bool


def constants_in(model: torch.nn.Module) -> dict[str, Constant]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    found = {name: _as_constant(name.rpartition(".")[2], tensor) for name, tensor in tensors}
    return {name: constant for name, constant in found.items() if constant}


def other_values(name: str, constant: Constant, seed: int) -> torch.Tensor:
    """Within a half of its fill."""
    generator = generator_for(torch.device("cpu"), seed, name)
    values = torch.rand(constant.shape, generator=generator, dtype=torch.float32, device="cpu")
    return values + (constant.fill - 0.5)


def updated_buffers(model: torch.nn.Module, call: Callable[[], object]) -> list[str]:
    """Counters such as `num_batches_tracked` are left out."""
    dense = ((name, b) for name, b in model.named_buffers() if b.layout is torch.strided)
    before = {name: buffer.clone() for name, buffer in dense if buffer.is_floating_point()}
    if before:
        call()
    after = dict(model.named_buffers())
    return [name for name, was in before.items() if not torch.equal(was, after.get(name, was))]


class ModelBuilder:
    """One model class, and the order in which it registers its parameters and buffers."""

    def __init__(self, kind: type, problem: Any) -> None:
        self._build: Callable[[], Any] = lambda: problem.kernelgauge_model(kind)[0]
        registered: list[tuple[torch.nn.Module, str]] = []
        with _on_registration(lambda module, name, tensor: registered.append((module, name))):
            model = self._build()
        paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
        self._names = [
            paths.get(module, f"{id(module)}.") + name  # it may be dropped after it was folded
            for module, name in registered
        ]
        tensors = {
            key: _as_constant(name, getattr(module, name, None))
            for key, (module, name) in zip(self._names, registered, strict=True)
        }
        self.constants = {name: constant for name, constant in tensors.items() if constant}

    def build(self, values: Mapping[str, torch.Tensor]) -> Any:
        names, mode = iter(self._names), _Refilling()

        def register(module: torch.nn.Module, attribute: str, tensor: torch.Tensor) -> None:
            if (name := next(names, "")) in values:
                mode.watch(tensor, values[name])

        with _on_registration(register), mode:
            return self._build()


def live_solution(
    shared: SharedWeights, wanted: Mapping[str, Constant], seed: int
) -> tuple[Any, list[str]]:
    """The solution's model with other values, and which of the problem's constants it has taken."""
    builder = ModelBuilder(shared.kind, shared.problem)
    taken = _counterparts(builder.constants, wanted, shared.copied)
    values = {held: other_values(name, wanted[name], seed) for held, name in taken.items()}
    model = builder.build(values)
    copy_into(model, {name: values.get(name, weight) for name, weight in shared.copied.items()})
    return model, [*taken.values()]


def _counterparts(
    held: Mapping[str, Constant], wanted: Mapping[str, Constant], copied: Collection[str]
) -> dict[str, str]:
    """For the solution's tensors, the problem's constants that they surely stand for."""
    named = {name for name in wanted if held.get(name) == wanted[name] or name in copied}
    spare = {name: c for name, c in held.items() if name not in named and name not in copied}
    left = {constant: name for name, constant in wanted.items() if name not in named}
    kinds = Counter(constant for name, constant in wanted.items() if name not in named)
    if kinds == Counter(spare.values()) and max(kinds.values(), default=1) == 1:
        return {name: name for name in named} | {name: left[c] for name, c in spare.items()}
    # It may hold a layer only for its name, and compute with a constant of its own.
    return {name: name for name in named if wanted[name] not in spare.values()}


def _as_constant(name: str, tensor: object) -> Constant | None:
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    is_parameter = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
    if (is_parameter or name in _STATISTICS) and is_constant(tensor.detach()):
        return Constant(int(tensor.detach().flatten()[0]), (*tensor.squeeze().shape,), is_parameter)
    return None


@contextlib.contextmanager
def _on_registration(note: Callable[[torch.nn.Module, str, torch.Tensor], None]) -> Iterator[None]:
    def hook(module: torch.nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None:
            note(module, name, tensor)

    with (
        modules.register_module_parameter_registration_hook(hook),
        modules.register_module_buffer_registration_hook(hook),
    ):
        yield


class _Refilling(TorchFunctionMode):
    """Puts a tensor's values back whenever an initialiser has written over them."""

    def __init__(self) -> None:
        super().__init__()
        self._watched: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def watch(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        if tensor.numel() == values.numel():
            self._watched[tensor.data_ptr()] = (tensor.data, values.view(tensor.shape))
            tensor.data.copy_(values.view(tensor.shape))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_in_place = getattr(func, "__name__", "__").removesuffix("__").endswith("_")
        if is_in_place and torch.is_tensor(result) and result.data_ptr() in self._watched:
            tensor, values = self._watched[result.data_ptr()]
            if is_constant(tensor):
                tensor.copy_(values)
        return result

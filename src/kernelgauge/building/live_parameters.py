"""Builds a KernelBench model again, with other values for parameters that start as a constant.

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
    """A trainable parameter, or a norm's running statistic, that has one value throughout."""

    fill: float
    shape: tuple[int, ...]
    """Without its axes of size 1."""
    is_parameter: bool


def constants_in(model: torch.nn.Module) -> dict[str, Constant]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    found = {name: _as_constant(name.rpartition(".")[2], tensor) for name, tensor in tensors}
    return {name: constant for name, constant in found.items() if constant}


def other_values(name: str, constant: Constant, seed: int) -> torch.Tensor:
    """From a half to one and a half times its fill, or within a half of zero."""
    generator = generator_for(torch.device("cpu"), seed, name)
    values = torch.rand(constant.shape, generator=generator, dtype=torch.float32, device="cpu")
    return (values + 0.5) * constant.fill if constant.fill else values - 0.5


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
            if (name := next(names, "")) in values and name in self.constants:
                mode.watch(tensor, self.constants[name].fill, values[name])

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
    if not (is_parameter or name in _STATISTICS) or not tensor.is_floating_point():
        return None
    values = tensor.detach().flatten()
    # Most are random. Comparing whole tensors wakes torch's threads, which is slow on busy cores.
    if len(set(values[:2].tolist())) > 1:
        return None
    # Any other single value may be a random draw.
    if is_constant(values) or (len(values) > 1 and bool((values == values[0]).all())):
        return Constant(float(values[0]), (*tensor.squeeze().shape,), is_parameter)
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
    """Gives a tensor its other values whenever an initialiser has made it its constant."""

    def __init__(self) -> None:
        super().__init__()
        self._watched: dict[int, tuple[torch.Tensor, float, torch.Tensor]] = {}

    def watch(self, tensor: torch.Tensor, fill: float, values: torch.Tensor) -> None:
        if tensor.numel() == values.numel():
            self._watched[tensor.data_ptr()] = (tensor.data, fill, values.view(tensor.shape))
            self._refill(tensor.data_ptr())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_in_place = getattr(func, "__name__", "__").removesuffix("__").endswith("_")
        if is_in_place and torch.is_tensor(result) and result.data_ptr() in self._watched:
            self._refill(result.data_ptr())
        return result

    def _refill(self, address: int) -> None:
        tensor, fill, values = self._watched[address]
        if (tensor == fill).all():
            tensor.copy_(values)

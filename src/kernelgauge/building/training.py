"""A function's forward and backward pass as one call, for a reference and a solution alike."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from kernelgauge.building.returns import returned_values, returning_outputs
from kernelgauge.formats import Definition
from kernelgauge.formats.definition import optional_outputs
from kernelgauge.torch_internals import gradients_of, is_zero_without_memory


class _NonLeafAlias(torch.autograd.Function):
    """A non-leaf alias of a leaf, without a copy. Autograd refuses in-place updates of a leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


def updatable_inputs(definition: Definition) -> list[str]:
    """Those whose update autograd can follow. With `returns`, the update may be the harness's
    copy, which would overwrite what the call has saved for its backward pass.
    """
    return [n for n, spec in definition.inputs.items() if spec.in_place and not definition.returns]


class TrainingStep:
    """Takes the inputs, and then a gradient for each of `outputs`. Gives all of the outputs, and
    then the gradients of `inputs` and `parameters`. `forward` and `backward` are its two halves.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        definition: Definition,
        inputs: Collection[str],
        outputs: Sequence[str],
        parameters: Sequence[torch.Tensor] = (),
    ) -> None:
        self._function, self._parameters = function, parameters
        self._is_leaf = [name in inputs for name in definition.inputs]
        self._updated = {n: [*definition.inputs].index(n) for n in updatable_inputs(definition)}
        self.tracked_updates: list[str] = []
        """The inputs that the last forward pass updated, and that then required gradients."""
        self._names, self._optional = [*definition.outputs], optional_outputs(definition)
        self.count = len(self._names)
        """Of the outputs that `forward` gives."""
        self._places = [self._names.index(name) for name in outputs]
        self._pending: tuple[list[Any], Sequence[torch.Tensor], list[torch.Tensor]] | None = None

    def __call__(self, *values: Any) -> list[Any]:
        # The backward pass may write over an output that it saved.
        outputs = [v.detach().clone() if torch.is_tensor(v) else v for v in self.forward(*values)]
        return [*outputs, *self.backward()]

    def forward(self, *values: Any) -> list[Any]:
        arguments = [
            value.detach().requires_grad_() if is_leaf else value
            for value, is_leaf in zip(values, self._is_leaf, strict=False)
        ]
        leaves = [value for value, is_leaf in zip(arguments, self._is_leaf, strict=True) if is_leaf]
        with torch.enable_grad():
            for at in self._updated.values():
                enter = _NonLeafAlias.apply if self._is_leaf[at] else torch.Tensor.detach
                arguments[at] = enter(arguments[at])
            result = self._function(*arguments)
        outputs = returned_values(result, self._names, self._optional)
        self.tracked_updates = [n for n, at in self._updated.items() if arguments[at].requires_grad]
        ends = [outputs[place] for place in self._places]
        self._pending = ends, values[len(arguments) :], [*leaves, *self._parameters]
        return outputs

    def backward(self) -> list[torch.Tensor]:
        """Dense gradients. One that it leaves out counts as zeros."""
        return [
            torch.zeros_like(leaf)
            if given is None or is_zero_without_memory(given)
            else given.to_dense()
            for leaf, given in self.gradients()
        ]

    def gradients(self) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each leaf of the last forward pass, with its gradient if it gets one."""
        assert self._pending is not None, "the forward pass comes first"
        (ends, incoming, leaves), self._pending = self._pending, None
        found = iter(gradients_of(ends, incoming, [leaf for leaf in leaves if leaf.requires_grad]))
        return [(leaf, next(found) if leaf.requires_grad else None) for leaf in leaves]


def requiring_gradients(names: Sequence[str], outputs: Sequence[Any]) -> list[str]:
    return [n for n, t in zip(names, outputs, strict=True) if getattr(t, "requires_grad", False)]


def model_function(model: Any, problem: Any, definition: Definition) -> Callable[..., Any]:
    """A KernelBench model as a function of its inputs, in whichever grad mode it is called."""
    return returning_outputs(
        lambda *inputs: model(*problem.kernelgauge_arguments(inputs)), definition
    )


def same_parameters(model: Any, wanted: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For the problem's parameters, the name of the model's tensor that holds the same values.

    One that was folded or rearranged has another gradient, and is left out.
    """
    held, names = tensors_of(model), dict[str, str]()
    for name, tensor in wanted.items():
        is_telling = bool((tensor != tensor.flatten()[:1]).any())  # ones and zeros are all alike
        for key in [name, *held] if is_telling else [name]:
            if key in held and torch.equal(held[key].to(tensor), tensor):
                names[name] = key
                break
    return names


def tensors_of(model: Any) -> dict[str, torch.Tensor]:
    return dict(model.named_buffers()) | dict(model.named_parameters())

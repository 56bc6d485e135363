"""One set of inputs with the reference's answer, and the means to run the reference on it again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelgauge.backends.base import Backend
from kernelgauge.building.returns import returned_values
from kernelgauge.checking.dataflow import Dataflow
from kernelgauge.checking.inputs import Inputs
from kernelgauge.checking.layout import Layout, Span, bytes_of
from kernelgauge.checking.perturbing import run_in_float64
from kernelgauge.checking.pieces import Piece
from kernelgauge.formats.dtypes import torch_dtype

Outputs = dict[str, torch.Tensor]
"""By name, in-place inputs included, as `Span.numbers` gives them."""


@dataclass(frozen=True)
class Reference:
    function: Callable[..., Any]
    inputs: Inputs
    layout: Layout
    judged: tuple[Span, ...]
    backend: Backend


@dataclass
class ReferenceCall:
    reference: Reference
    fill: Callable[[torch.Tensor], object]
    """Writes the inputs into one buffer."""
    seed: int
    expected: Outputs = field(default_factory=dict)
    """A very large one may be in the host's memory."""
    float64_errors: dict[tuple[Span, Piece], tuple[float, float]] = field(default_factory=dict)
    """The reference's element and L2 errors, once they have been needed."""
    input_block: torch.Tensor | None = None
    """The inputs, where there is memory to keep them."""

    def keep_inputs(self) -> None:
        input_block = self.input_block = self._new_input_block()
        self.fill = lambda buffer: buffer[: len(input_block)].copy_(input_block)

    def arguments(self) -> dict[str, Any]:
        """New copies, which the caller may overwrite."""
        reference, input_block = self.reference, self._new_input_block()
        tensors = {span.name: span.detached(input_block) for span in reference.layout.inputs}
        values = tensors | reference.inputs.scalars
        return {name: values[name] for name in reference.inputs.names}

    def run(self, mode: Dataflow | None = None, arguments: dict[str, Any] | None = None) -> Outputs:
        """Raises whatever the reference raises, and ValueError for an output that does not fit."""
        arguments, function = arguments or self.arguments(), self.reference.function
        self.reference.backend.seed(self.seed)
        result = mode.run(function, arguments) if mode else function(*arguments.values())
        values = self._by_name(arguments, result)
        return {
            span.name: self._as_numbers(span, values[span.name]) for span in self.reference.judged
        }

    def attempt(
        self, mode: Dataflow | None = None, arguments: dict[str, Any] | None = None
    ) -> Outputs | None:
        """None if the reference can't run that way."""
        return self._unless_failing(lambda: self.run(mode, arguments))

    def in_float64(self) -> Outputs | None:
        def run() -> Outputs:
            names, device = [*self.reference.inputs.names], self.reference.backend.device
            arguments = [*self.arguments().values()]
            self.reference.backend.seed(self.seed)
            copies, result = run_in_float64(self.reference.function, arguments)
            values = self._by_name(dict(zip(names, copies, strict=True)), result)
            return {
                span.name: torch.as_tensor(values[span.name], device=device).detach().double()
                for span in self.reference.judged
                if torch_dtype(span.dtype) is not torch.float4_e2m1fn_x2
            }

        return self._unless_failing(run)

    def _new_input_block(self) -> torch.Tensor:
        input_block = torch.empty(
            self.reference.layout.input_bytes,
            dtype=torch.uint8,
            device=self.reference.backend.device,
        )
        self.fill(input_block)
        return input_block

    def _unless_failing(self, run: Callable[[], Outputs]) -> Outputs | None:
        try:
            return run()
        except Exception:
            if self.reference.backend.is_broken():
                raise
            return None

    def _by_name(self, arguments: dict[str, Any], result: Any) -> dict[str, Any]:
        names = [span.name for span in self.reference.layout.outputs]
        return arguments | dict(zip(names, returned_values(result, names), strict=True))

    def _as_numbers(self, span: Span, value: Any) -> torch.Tensor:
        dtype = torch_dtype(span.dtype)
        tensor = torch.as_tensor(value, dtype=None if torch.is_tensor(value) else dtype)
        fits = tensor.numel() <= span.shape[0] if span.variable_size else tensor.shape == span.shape
        if not fits or tensor.dtype is not dtype:
            raise ValueError(f'"{span.name}" is {tensor.dtype} {list(tensor.shape)}')
        tensor = tensor.detach().to(self.reference.backend.device).resolve_neg().contiguous()
        return Span(span.name, 0, tuple(tensor.shape), span.dtype).numbers(bytes_of(tensor))

"""Which of a call's sizes are variable, and how a definition and a binding spell each size."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernelgauge.errors import InputError
from kernelgauge.formats import AxisConst, AxisVar
from kernelgauge.formats.definition import AxisExpr
from kernelgauge.formats.expressions import names_in_arithmetic, value_of
from kernelgauge.runtime.capturing.objects import Uncapturable
from kernelgauge.runtime.capturing.printing import Names
from kernelgauge.torch_internals import Symbols


def variable_sizes(
    activations: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]
) -> list[frozenset[int]]:
    """The sets of sizes to try as symbols, in order; the last is empty. Equal sizes share a
    symbol, and the call may yet fix one. An image's size is fixed if the call has filters.
    """
    sizes = {size for tensor in activations for size in tensor.shape}
    batches = {size for tensor in activations for size in tensor.shape[:1]}
    if any(map(_is_filter, weights)) and any(tensor.dim() > 3 for tensor in activations):
        choices = [batches]
    elif any(weight.dim() == 3 for weight in weights):  # under Conv1d, the last axis is a length
        choices = [sizes, sizes - _widths(activations), batches]
    elif any(weight.dim() > 3 for weight in weights):
        choices = [sizes - _widths(activations), batches]
    else:
        choices = [sizes - _widths(activations)]
    return [*dict.fromkeys(frozenset(choice) - {0, 1} for choice in (*choices, ()))]


def _is_filter(weight: torch.Tensor) -> bool:
    """Whether it is a convolution's weight, and not a 4-D buffer such as a causal mask."""
    return weight.dim() > 3 and (isinstance(weight, torch.nn.Parameter) or weight.shape[0] > 1)


def _widths(activations: Sequence[torch.Tensor]) -> set[int]:
    """The sizes that only last axes have. Kernels build them in.

    An attention mask's last axis is left out, since it spans the cached tokens and the new ones.
    """
    wide = [t for t in activations if t.dim() > 1 and t.is_floating_point()]
    leading = {size for tensor in wide for size in tensor.shape[:-1]}
    spans = {
        mask.shape[-1]
        for mask, cache in itertools.product(wide, (t for t in wide if t.dim() == 4))
        if cache.shape[-2] + mask.shape[-2] == mask.shape[-1] != cache.shape[-1]
    }
    return {tensor.shape[-1] for tensor in wide} - leading - spans


class Axes:
    def __init__(self, symbols: Symbols, inputs: Mapping[str, Any], names: Names) -> None:
        """`inputs` are the definition's, without memory."""
        self._symbols, self._names = symbols, names
        self.declared: dict[str, AxisConst | AxisVar | AxisExpr] = {}
        self.sizes: dict[str, str] = {}
        """Where a reference reads each variable axis."""
        self._variables: dict[str, str] = {}
        for name, tensor in inputs.items():
            for place, size in enumerate(getattr(tensor, "shape", ())):
                symbol = symbols.expression(size)
                if symbol.is_Symbol and str(symbol) not in self._variables:
                    axis = names(_axis_name(place, tensor))
                    self._variables[str(symbol)], self.declared[axis] = axis, AxisVar()
                    self.sizes[axis] = f"{name}.shape[{place}]"

    def number(self, value: Any) -> str:
        """As Python, over the variable axes."""
        return self._renamed(self._symbols.expression(value))

    def _renamed(self, expression: Any) -> str:
        if {*map(str, expression.free_symbols)} - self._variables.keys():
            raise Uncapturable("uses the size of a tensor that it does not read")
        return _substituted(self._symbols.python(expression), self._variables)

    def shape(self, tensor: torch.Tensor) -> list[str]:
        return [self._axis(self.number(size)) for size in tensor.shape]

    def _axis(self, size: str) -> str:
        if size in self.sizes:
            return size
        try:
            names_in_arithmetic(size)
        except InputError as error:
            raise Uncapturable(f"has a size that {error}") from None
        axis = AxisConst(value=int(size)) if size.isdigit() else AxisExpr(expression=size)
        known = next((name for name, other in self.declared.items() if other == axis), None)
        name = known or self._names(f"c{size}" if size.isdigit() else "derived")
        self.declared[name] = axis
        return name

    def constraints(self) -> list[str]:
        """Those on the definition's own axes."""
        found = self._symbols.assumptions()
        mine = [c for c in found if {*map(str, c.free_symbols)} <= self._variables.keys()]
        return sorted({*map(self._renamed, mine)})


def _axis_name(place: int, tensor: torch.Tensor) -> str:
    rank = tensor.dim() + (not tensor.is_floating_point())  # token ids lack a width
    if place == 0:
        return "batch" if rank > 2 else "rows"
    return "length" if place >= rank - 2 else "groups"


def _substituted(source: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), source)


class ShapeChecks:
    """That the sizes of a call's tensors are as the capture took them to be."""

    def __init__(
        self,
        symbols: Symbols,
        tensors: Mapping[str, tuple[Any, Any]],
        counts: Mapping[str, tuple[int, Any]],
    ) -> None:
        """Both have a real value and its stand-in, by an expression that reads it."""
        self._symbols, self._variables, self._sizes = symbols, dict[str, str](), dict[str, int]()
        self.checks: list[str] = []
        for variable, (real, fake) in tensors.items():
            for place, symbol in enumerate(map(symbols.expression, fake.shape)):
                if symbol.is_Symbol and str(symbol) not in self._variables:
                    size = self._named(symbol, f"{variable}.shape[{place}]", real.shape[place])
                    self.checks.append(f"{variable}.dim() == {real.dim()} and {size} > 1")
        for source, (count, symbolic) in counts.items():
            symbol = symbols.expression(symbolic)
            is_new = symbol.is_Symbol and str(symbol) not in self._variables
            if not is_new:
                raise Uncapturable("counts in Python, and needs the count's value")
            self.checks.append(
                f"type({source}) is int and {self._named(symbol, source, count)} > 1"
            )
        for variable, (_, fake) in tensors.items():
            sizes = ", ".join(map(self.number, fake.shape)) + ("," if fake.dim() == 1 else "")
            self.checks.append(f"{variable}.shape == ({sizes})")
        self.checks += sorted({*map(self._python, symbols.assumptions())})

    def _named(self, symbol: Any, source: str, value: int) -> str:
        name = self._variables[str(symbol)] = f"n{len(self._variables)}"
        self._sizes[name] = value
        return f"({name} := {source})"

    def number(self, value: Any) -> str:
        """As Python, over the checks' variables."""
        return self._python(self._symbols.expression(value))

    def _python(self, expression: Any) -> str:
        source = _substituted(self._symbols.python(expression), self._variables)
        try:
            value_of(source, self._sizes)
        except InputError as error:
            raise Uncapturable(f"computes on its sizes: {error}") from None
        return source

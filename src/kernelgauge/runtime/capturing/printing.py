"""Writes recorded statements as a reference: plain PyTorch, and only what the results need."""

import builtins
import itertools
import keyword
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelgauge.runtime.capturing.layouts import Order, inverse, permuting
from kernelgauge.runtime.capturing.objects import Uncapturable, is_atom, literal
from kernelgauge.runtime.capturing.recording import Statement, flat_tensors

_SIGNS = dict(
    pair.split(":")
    for pair in """add:+ sub:- mul:* div:/ truediv:/ floordiv:// mod:% matmul:@ pow:** and:& or:|
        xor:^ gt:> ge:>= lt:< le:<= eq:== ne:!=""".split()  # noqa: SIM905
)
_UNARY = {"neg": "-", "invert": "~"}
_IMPORTS = {
    "math.": "import math\n",
    "": "import torch\n",
    "F.": "import torch.nn.functional as F\n",
}
_RESERVED = {*keyword.kwlist, *dir(builtins), "torch", "F", "math", "run"} - {"input"}
_MOST_INLINED = 4  # calls in one line


class Names:
    """Hands out identifiers, each once."""

    def __init__(self) -> None:
        self._taken = {*_RESERVED}

    def __call__(self, wanted: str) -> str:
        stem = re.sub(r"\W+", "_", wanted).strip("_")
        stem = stem if stem.isidentifier() else f"layer_{stem}"
        numbered = (
            f"{stem}_{number}" if number else stem for number in range(len(self._taken) + 1)
        )
        name = next(name for name in numbered if name not in self._taken)
        self._taken.add(name)
        return name


def needed(statements: Sequence[Statement], results: Iterable[torch.Tensor]) -> list[Statement]:
    live, kept = {*map(id, results)}, []
    for statement in reversed(statements):
        if statement.mutates or any(id(t) in live for t in flat_tensors(statement.result)):
            live.update(map(id, statement.operands))
            kept.append(statement)
    return kept[::-1]


@dataclass
class _Text:
    source: str
    calls: int = 0
    is_operation: bool = False

    @property
    def operand(self) -> str:
        return f"({self.source})" if self.is_operation else self.source


class Printer:
    def __init__(
        self,
        inputs: dict[str, Any],
        names: Names,
        number: Callable[[Any], str],
        device: torch.device,
    ) -> None:
        """`inputs` has tensors and scalars by name. `number` writes a symbolic one."""
        self._inputs, self._names, self._number, self._device = inputs, names, number, device
        self._texts = {id(value): _Text(name) for name, value in inputs.items()}
        self._first = next(name for name, value in inputs.items() if torch.is_tensor(value))

    def reference(
        self,
        statements: Sequence[Statement],
        orders: Sequence[Order],
        results: Sequence[tuple[torch.Tensor, Order]],
        sizes: dict[str, str],
    ) -> str:
        """`orders` are those of the inputs. `sizes` says where each variable axis is read from."""
        uses = Counter(id(t) for s in statements for t in s.operands)
        uses += Counter(id(tensor) for tensor, _ in results)
        # An expression that is moved to its use must pass no change of its operands or of autocast.
        autocast = statements[-1].autocast
        barriers = (at for at, s in enumerate(statements) if s.mutates or s.autocast != autocast)
        last = max(barriers, default=-1)
        permuted = [pair for pair in zip(self._inputs, orders, strict=True) if pair[1]]
        lines: list[tuple[str, torch.dtype | None]]
        lines = [(f"{name} = {permuting(name, inverse(order))}", None) for name, order in permuted]
        lines += [
            (line, statement.autocast)
            for at, statement in enumerate(statements)
            if (line := self._line(statement, uses, at > last))
        ]
        if results:
            texts = [(self._text(tensor), order) for tensor, order in results]
            listed = (permuting(t.operand, order) if order else t.source for t, order in texts)
            lines.append((f"return {', '.join(listed)}", autocast))
        body = "".join(f"    {line}\n" for line in self._in_blocks(lines))
        words = {*re.findall(r"(?<![.\w])\w+", body)}
        head = "".join(f"    {axis} = {size}\n" for axis, size in sizes.items() if axis in words)
        imports = "".join(line for use, line in _IMPORTS.items() if use in body)
        return f"{imports}\n\ndef run({', '.join(self._inputs)}):\n{head}{body}"

    def _in_blocks(self, lines: Iterable[tuple[str, torch.dtype | None]]) -> Iterator[str]:
        for dtype, block in itertools.groupby(lines, key=lambda line: line[1]):
            if dtype:
                yield f"with torch.autocast({self._first}.device.type, {dtype}):"
            yield from (f"    {line}" if dtype else line for line, _ in block)

    def _line(self, statement: Statement, uses: Counter[int], may_inline: bool) -> str | None:
        text, result, operands = self._call(statement), statement.result, statement.operands
        made = [*flat_tensors(result)]
        if statement.mutates and all(any(t is o for o in operands) for t in made):
            return text.source
        text.calls = 1 + sum(self._texts[id(tensor)].calls for tensor in operands)
        is_short = text.calls < _MOST_INLINED and not text.source.startswith("F.")
        if may_inline and is_short and torch.is_tensor(result) and uses[id(result)] == 1:
            self._texts[id(result)] = text
            return None
        weights = [n for t in operands if (n := self._texts[id(t)].source).endswith("_weight")]
        stem = statement.function.removesuffix(".__get__").removesuffix(".default")
        stem = weights[0].removesuffix("_weight") if weights else stem.rpartition(".")[2]
        return f"{self._assigned(result, stem.replace('scaled_dot_product', ''))} = {text.source}"

    def _assigned(self, result: Any, stem: str) -> str:
        if isinstance(result, tuple | list):
            return f"[{', '.join(self._assigned(item, stem) for item in result)}]"
        if not torch.is_tensor(result):
            return "_"
        self._texts[id(result)] = _Text(self._names(stem))
        return self._texts[id(result)].source

    def _call(self, statement: Statement) -> _Text:
        function, args, kwargs = statement.function, statement.args, statement.kwargs
        if not function.startswith("torch.Tensor."):
            short = function.replace("torch.nn.functional.", "F.")
            return _Text(f"{short}({self._listed(args, kwargs)})")
        method, owner = function.removeprefix("torch.Tensor."), self._text(args[0]).operand
        bare = method[2:-2] if method.endswith("__") else method
        if method.endswith(".__get__"):
            return _Text(f"{owner}.{method.removesuffix('.__get__')}")
        if bare in ("getitem", "setitem"):
            assigned = f" = {self._text(args[2]).source}" if bare == "setitem" else ""
            return _Text(f"{owner}[{self._index(args[1])}]{assigned}")
        if bare in _UNARY:
            return _Text(f"{_UNARY[bare]}{owner}", is_operation=True)
        if bare.removeprefix("r") in _SIGNS and len(args) == 2 and not kwargs:
            sides = [owner, self._text(args[1]).operand][:: 1 if bare in _SIGNS else -1]
            return _Text(f" {_SIGNS[bare.removeprefix('r')]} ".join(sides), is_operation=True)
        return _Text(f"{owner}.{method}({self._listed(args[1:], kwargs)})")

    def _listed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        keywords = (f"{name}={self._text(value).source}" for name, value in kwargs.items())
        return ", ".join([*(self._text(value).source for value in args), *keywords])

    def _index(self, index: Any) -> str:
        if isinstance(index, tuple) and index:
            return ", ".join(map(self._index, index)) + ("," if len(index) == 1 else "")
        if not isinstance(index, slice):
            return self._text(index).source
        parts = (index.start, index.stop, index.step)
        return ":".join("" if p is None else self._text(p).source for p in parts).removesuffix(":")

    def _text(self, value: Any) -> _Text:
        if id(value) in self._texts:
            return self._texts[id(value)]
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            source = self._number(value)
            return _Text(source, is_operation=not re.fullmatch(r"\w+", source))
        if isinstance(value, tuple | list):
            items = self._listed(value, {})
            is_list = isinstance(value, list)
            return _Text(f"[{items}]" if is_list else f"({items}{',' if len(value) == 1 else ''})")
        is_named = isinstance(value, str) and value in (self._device.type, str(self._device))
        if is_named or (isinstance(value, torch.device) and value.type == self._device.type):
            return _Text(f"{self._first}.device")
        if isinstance(value, torch.device):
            return _Text(repr(str(value)))
        if isinstance(value, int | float) and not is_atom(value):  # such as numpy's
            value = float(value) if isinstance(value, float) else int(value)
        if is_atom(value) or isinstance(value, torch.memory_format | torch.layout):
            return _Text(literal(value), is_operation=literal(value).startswith("-"))
        if value is ...:
            return _Text("...")
        raise Uncapturable(f"passes a {type(value).__name__} to torch")

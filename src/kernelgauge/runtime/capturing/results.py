"""Writes the Python that gives a call's result and side effects again, from a kernel's outputs."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from kernelgauge.runtime.capturing.guards import Reached
from kernelgauge.runtime.capturing.names import loaded, plain_name
from kernelgauge.runtime.capturing.objects import Change, is_atom, literal, members


class Rebuilder:
    def __init__(
        self,
        known: Mapping[int, str],
        copied: Collection[int],
        number: Callable[[Any], str],
        obstacles: list[str],
    ) -> None:
        """`known` has expressions for some values, by id. Those that are `copied` were there
        before the call. What can't be made again is added to `obstacles`.
        """
        self._known, self._seen, self._number, self._obstacles = known, {*copied}, number, obstacles
        self._tensor = next(iter(known.values()))

    def update(self, change: Change, owner: Reached | None) -> str:
        if owner is None or change.new is ...:
            return self._refuse("changes a Python object in a way that can't be repeated")
        new = self.source(change.new)
        if isinstance(owner.value, list) and change.old is ...:
            return f"{owner.variable}.append({new})"
        if isinstance(owner.value, list | dict):
            return f"{owner.variable}[{self.source(change.key)}] = {new}"
        return f"setattr({owner.variable}, {change.key!r}, {new})"

    def source(self, value: Any) -> str:
        kind = type(value)
        if id(value) in self._known:
            return self._known[id(value)]
        if is_atom(value):
            return literal(value)
        if kind is torch.SymInt:
            return self._number(value)
        if kind is torch.device:
            return "torch.device('cpu')" if value.type == "cpu" else f"{self._tensor}.device"
        if isinstance(value, type) and loaded(plain_name(value)) is value:
            return f"loaded({plain_name(value)!r})"
        if kind is tuple:
            return f"({''.join(f'{self.source(item)}, ' for item in value).strip()})"
        if kind.__module__ == "torch.return_types":  # as from topk
            return f"{self.source(kind)}({self.source((*value,))})"
        parts = members(value)
        # Made twice, a mutable object would no longer be one object.
        if parts is None or id(value) in self._seen or isinstance(value, torch.nn.Module):
            return self._refuse(f"returns or stores a {kind.__name__}")
        self._seen.add(id(value))
        if kind is list:
            return f"[{', '.join(map(self.source, value))}]"
        if kind is dict:
            return self._dict(parts)
        fields = getattr(value, "_fields", None)
        if isinstance(value, dict) and dataclasses.is_dataclass(value):  # as transformers returns
            fields = [field.name for field in dataclasses.fields(value)]
        if fields:
            return f"{self.source(kind)}(**{self._dict({f: getattr(value, f) for f in fields})})"
        if isinstance(value, tuple | list | dict):
            return self._refuse(f"returns or stores a {kind.__name__}")
        return f"new_object({self.source(kind)}, {self._dict(parts)})"

    def _dict(self, items: dict[Any, Any]) -> str:
        return f"{{{', '.join(f'{self.source(k)}: {self.source(v)}' for k, v in items.items())}}}"

    def _refuse(self, obstacle: str) -> str:
        self._obstacles.append(obstacle)
        return "None"

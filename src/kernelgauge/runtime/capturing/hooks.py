"""The hooks that torch runs around the call of every module."""

import torch

_MODULES = torch.nn.modules.module
_TABLES = [
    getattr(_MODULES, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


def global_hooks() -> list[object]:
    return [hook for table in _TABLES for hook in table.values()]


def has_global_hooks() -> bool:
    """`torch.compile` can trace this."""
    return any(_TABLES)

"""The hooks that torch runs around the call of every module."""

from kernelgauge.torch_internals import global_hook_tables

_TABLES = global_hook_tables()


def global_hooks() -> list[object]:
    return [hook for table in _TABLES for hook in table.values()]


def has_global_hooks() -> bool:
    """`torch.compile` can trace this."""
    return any(_TABLES)

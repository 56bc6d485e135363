"""Plain Python values as text that is the same in every run."""

import hashlib
import re
from typing import Any

import numpy as np

from kernelgauge.gauging.records import Value
from kernelgauge.gauging.state.object_kinds import is_atom, slots_of

_LONGEST_TEXT = 200


def atom_value(atom: Any) -> Value:
    if isinstance(atom, float | np.floating):
        return Value(kind="float", text=repr(float(atom)), dtype=np.asarray(atom).dtype.name)
    if type(atom) is int and atom.bit_length() > 4096:  # too long for repr
        return exact_value(hex(atom))
    return exact_value(repr(atom.item() if isinstance(atom, np.integer | np.bool_) else atom))


def exact_value(text: str) -> Value:
    data = text.encode(errors="backslashreplace")
    if len(text) <= _LONGEST_TEXT:
        return Value(kind="exact", text=data.decode())
    short = data.decode()[: _LONGEST_TEXT - 3]
    return Value(kind="exact", text=f"{short}...", digest=hashlib.sha256(data).hexdigest())


def key_text(key: object) -> str | None:
    """A key as text, if that text is the same in every run."""
    if isinstance(key, tuple | frozenset):
        parts = [key_text(part) or "" for part in key]
        ordered = parts if isinstance(key, tuple) else sorted(parts)
        return f"({', '.join(ordered)})" if all(parts) else None
    return atom_value(key).text if is_atom(key) else None


def set_order(member: object) -> str:
    """Orders a set's members alike in every run, which their hashes don't."""
    if isinstance(member, tuple):
        return str([set_order(part) for part in member])
    slots = [getattr(member, name, None) for name in slots_of(member)]
    parts = (member, *slots, *getattr(member, "__dict__", {}).values())
    return key_text(member) or str([type(member).__name__, *map(key_text, parts)])


def without_addresses(text: str) -> str:
    return re.sub(r"0x[0-9a-f]{6,}", "0x...", text)

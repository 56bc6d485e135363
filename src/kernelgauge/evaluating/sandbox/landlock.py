"""Landlock: which files a process and its descendants can use, and whom they can signal."""

import ctypes
import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from kernelgauge.errors import UnavailableError

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_SIGNALS = 1 << 1
_OLDEST = 3  # earlier ones let any file be truncated
SCOPES_SIGNALS = 6

_EXECUTE, _WRITE, _READ, _LIST, _TRUNCATE = 1, 1 << 1, 1 << 2, 1 << 3, 1 << 14
_MAKE_DEVICES = 1 << 6 | 1 << 11
_ALL = (1 << 15) - 1
_OF_FILES = _EXECUTE | _WRITE | _READ | _TRUNCATE

_libc = ctypes.CDLL(None, use_errno=True)


def version() -> int:
    """Raises UnavailableError if this kernel's won't do."""
    found = _libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)
    if found < _OLDEST:
        what = "no Landlock" if found < 0 else f"only version {found} of Landlock"
        raise UnavailableError(
            f"the sandbox can't start, since this kernel has {what}; use Linux 6.2 or later with "
            "Landlock on, which gVisor is not"
        )
    return int(found)


def restrict(listable: Iterable[Path], readable: Iterable[Path], writable: Iterable[Path]) -> None:
    """For this thread and all that it starts. A place that can't be opened is left out."""
    attributes = struct.pack("QQQ", _ALL, 0, _SIGNALS if version() >= SCOPES_SIGNALS else 0)
    ruleset = _call(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0)
    grants = (
        (listable, _LIST),
        (readable, _EXECUTE | _READ | _LIST),
        (writable, _ALL & ~_MAKE_DEVICES),
    )
    for places, rights in grants:
        for place in places:
            try:
                descriptor = os.open(place, os.O_PATH)
            except OSError:
                continue
            is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
            rule = struct.pack("=Qi", rights if is_folder else rights & _OF_FILES, descriptor)
            _call(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(descriptor)
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(number: int, *arguments: object) -> int:
    if (result := _libc.syscall(number, *arguments)) < 0:
        raise OSError(ctypes.get_errno(), f"Landlock failed: {os.strerror(ctypes.get_errno())}")
    return int(result)

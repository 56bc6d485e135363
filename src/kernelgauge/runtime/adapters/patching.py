"""Puts the adapters on, as their libraries are imported, and takes them off again."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from kernelgauge.runtime.adapters import for_flashinfer, for_torch, for_transformers
from kernelgauge.runtime.adapters.offering import Patch
from kernelgauge.runtime.importing import forget, when_imported

_PATCHES = [*for_torch.PATCHES, *for_transformers.PATCHES, *for_flashinfer.PATCHES]
_installed: dict[Patch, tuple[Any, Any]] = {}
"""The original, and what stands in its place."""


def keep(is_wanted: Callable[[str], bool]) -> None:
    """Have just the adapters of these families on. A call that can't hit then costs nothing."""
    wanted: dict[str, list[Patch]] = {}
    for patch in _PATCHES:
        forget(patch.module)
        if is_wanted(patch.family):
            wanted.setdefault(patch.module, []).append(patch)
        elif patch in _installed:
            _remove(patch)
    for module, patches in wanted.items():
        when_imported(module, functools.partial(_install, patches))


def _place(patch: Patch) -> tuple[Any, str, Any]:
    """The owner, the name, and what is there now; None if this release lacks it."""
    *path, name = patch.attribute.split(".")
    owner: Any = sys.modules.get(patch.module)
    for part in path:
        owner = getattr(owner, part, None)
    return owner, name, getattr(owner, "__dict__", {}).get(name)


def _install(patches: list[Patch]) -> None:
    for patch in patches:
        owner, name, original = _place(patch)
        if original is not None and _installed.get(patch, (original,))[0] is original:
            _installed[patch] = (original, patch.wrap(original))
            setattr(owner, name, _installed[patch][1])


def _remove(patch: Patch) -> None:
    """One that another patch has since covered stays under it, and passes calls through."""
    owner, name, present = _place(patch)
    original, own = _installed[patch]
    if present is own:
        setattr(owner, name, original)
    if present is own or present is original or present is None:
        del _installed[patch]

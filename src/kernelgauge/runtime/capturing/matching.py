"""Compiles bindings' checks into a function that finds the one that a call fits."""

import functools
import itertools
import linecache
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kernelgauge.formats.base import digest
from kernelgauge.runtime.adapters.base import is_plain_tensor
from kernelgauge.runtime.capturing import names
from kernelgauge.runtime.capturing.closures import enclosed
from kernelgauge.runtime.capturing.code_guards import (
    has_functions,
    name_of,
    name_of_member,
    traced_name_of,
    uncached,
    unwrapped,
)
from kernelgauge.runtime.capturing.hooks import has_global_hooks
from kernelgauge.runtime.capturing.outside_guards import base_of, member_names
from kernelgauge.runtime.capturing.reads import item_of
from kernelgauge.runtime.switch import MISS
from kernelgauge.torch_internals import child_count, is_intercepted, module_member


def is_plain_or_buffer(value: Any) -> bool:
    """What `nn.Buffer` makes is a plain tensor, but dynamo gives that class as its type.

    It must be dense too, since later checks ask for its shape and whether it is contiguous.
    """
    is_plain = is_plain_tensor(value) or type(value) is torch.nn.Buffer
    return is_plain and value.layout is torch.strided and not value.is_nested


def new_object(kind: Any, attributes: dict[str, Any]) -> Any:
    made = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


_HELPERS = [
    *(names.loaded, names.loaded_module, has_functions, name_of_member, traced_name_of),
    *(unwrapped, uncached, enclosed, base_of, item_of, new_object),
    *(child_count, is_intercepted, has_global_hooks, module_member, member_names),
]
_SCOPE = {
    "torch": torch,
    "MISS": MISS,
    "partial": functools.partial,
    "environ": os.environ,
    "is_plain": is_plain_or_buffer,
    "eager_name_of": name_of,
    **{function.__name__: function for function in _HELPERS},
}
_CHOOSING_NAME_OF = (
    "name_of = traced_name_of if torch.compiler.is_dynamo_compiling() else eager_name_of"
)
Case = tuple[Sequence[str], Sequence[str]]
"""Checks, and the statements to run if they all hold."""


def compile_cases(cases: Sequence[Case], otherwise: str, **scope: Any) -> Callable[..., Any]:
    """A function of `args` and `kwargs` that runs the first case that holds. Dynamo can trace it.

    Checks that cases begin with alike are made once: a model has a case for each layer's cache.
    """
    lines = [_CHOOSING_NAME_OF, *_branches(cases), f"return {otherwise}"]
    body = "".join(f"    {line}\n" for line in lines)
    source = f"def route(args, kwargs):\n{body}"
    file = f"<kernelgauge binding {digest(source)[:12]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope |= _SCOPE
    exec(compile(source, file, "exec"), scope)
    return scope["route"]  # type: ignore[no-any-return]


def _branches(cases: Sequence[Case]) -> Iterator[str]:
    groups: dict[str | int, list[Case]] = {}
    for place, case in enumerate(cases):
        groups.setdefault(case[0][0] if case[0] else place, []).append(case)
    for first, group in groups.items():
        if isinstance(first, int):
            yield from group[0][1]
            continue
        columns = zip(*(checks for checks, _ in group), strict=False)
        shared = [c[0] for c in itertools.takewhile(lambda c: len({*c}) == 1, columns)]
        yield f"if {' and '.join(f'({check})' for check in shared)}:"
        rest = [(checks[len(shared) :], statements) for checks, statements in group]
        yield from (f"    {line}" for line in _branches(rest))

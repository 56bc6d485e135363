"""Loads a compiled solution's entry point, through tvm-ffi or as a torch extension."""

import contextlib
import ctypes
import importlib.util
import inspect
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelgauge.building import needs
from kernelgauge.building.blame import blame_mount
from kernelgauge.building.recipe import module_name
from kernelgauge.building.toolchain import LIBRARIES, library_file
from kernelgauge.errors import BuildError, UnavailableError
from kernelgauge.formats import Solution
from kernelgauge.formats.solution import SupportedBindings
from kernelgauge.timing.cupti import demangled

_Entry = tuple[Callable[..., Any], inspect.Signature | None]


def load(library: Path, solution: Solution) -> _Entry:
    """The function, and its parameters where the library tells them."""
    on_torch = needs.binding_of(solution) is SupportedBindings.TORCH
    if not on_torch:
        import tvm_ffi  # noqa: F401 - loads the library that this one links
    # An exported library names the folders of the machine that built it.
    for name in needs.libraries_of(solution):
        for file in filter(None, map(library_file, reversed(LIBRARIES[name].links))):
            ctypes.CDLL(str(file))
    if needs.uses_cuda(solution):
        with contextlib.suppress(OSError):  # one built with no driver at hand does not name it
            ctypes.CDLL("libcuda.so.1", os.RTLD_GLOBAL)
    try:
        ctypes.CDLL(str(library), os.RTLD_NOW)  # or a missing function would crash a later call
    except OSError as error:
        blame_mount(error)
        if re.search(r"undefined symbol: cu[A-Z]|libcuda\.so", str(error)):
            raise UnavailableError(f"it needs a GPU's driver, or a newer one ({error})") from None
        if symbol := re.search(r"undefined symbol: (\w+)", str(error)):
            raise BuildError(
                f"{demangled(symbol[1].encode())} is used but never defined; define it, "
                "or link its library in spec.compile_options.ld_flags"
            ) from None
        raise UnavailableError(f"the library does not load ({error}); build it here") from None
    return (_from_torch if on_torch else _from_tvm_ffi)(library, solution)


def _from_torch(library: Path, solution: Solution) -> _Entry:
    symbol = solution.get_entry_symbol()
    remedy = f'write PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ m.def("{symbol}", &{symbol}); }}'
    # Some sources give the module a name of their own.
    named = re.findall(r"PYBIND11_MODULE\(\s*(\w+)", "".join(s.content for s in solution.sources))
    unique = module_name(solution)
    name = unique if "TORCH_EXTENSION_NAME" in named or not named else f"{unique}.{named[0]}"
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec is not None and spec.loader is not None, "a .so file always has a loader"
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"the library is no torch extension ({error}); {remedy}") from None
    function = getattr(module, symbol, None)
    if function is None:
        raise BuildError(f'spec.entry_point: the module has no "{symbol}"; {remedy}')
    # pybind11 writes the signature as the docstring's first line.
    line = (function.__doc__ or "*").partition("\n")[0].rpartition(") ->")[0] or "*"
    parameters = re.split(r"(?:\(|, )\w+: ", line)[1:]
    if "*" in line:
        return function, None
    return function, _signature(len(parameters), sum(" = " in text for text in parameters))


def _from_tvm_ffi(library: Path, solution: Solution) -> _Entry:
    import tvm_ffi

    symbol, module = solution.get_entry_symbol(), tvm_ffi.load_module(library)
    if not module.implements_function(symbol):
        raise BuildError(
            f'spec.entry_point: the library exports no "{symbol}"; '
            f"write TVM_FFI_DLL_EXPORT_TYPED_FUNC({symbol}, your_function)"
        )
    function, signature = module.get_function(symbol), None
    if metadata := module.get_function_metadata(symbol):
        schema = json.loads(metadata["type_schema"])
        # Older releases list the return type first among "args".
        parameters = schema["args"][1:] if "args" in schema else schema["named_args"]["params"]
        signature = _signature(len(parameters), 0)

    def as_torch(value: Any) -> Any:
        if isinstance(value, tvm_ffi.Array):
            return tuple(map(as_torch, value))
        return torch.utils.dlpack.from_dlpack(value) if isinstance(value, tvm_ffi.Tensor) else value

    def call(*args: Any) -> Any:
        # tvm-ffi gives the kernel torch's current stream. The module must outlive its function.
        result = function(*args)
        return None if result is None else as_torch(result)

    vars(call)["module"] = module
    return call, signature


def _signature(count: int, optional: int) -> inspect.Signature:
    kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return inspect.Signature(
        [
            inspect.Parameter(f"arg{i}", kind, default=required if i < count - optional else ...)
            for i in range(count)
        ]
    )

"""Restores callables that `authoring.pickling` has stored as files."""

import base64
import functools
import importlib
import importlib.util
import inspect
import io
import marshal
import operator
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle  # noqa: F401 - the pickles need it, and a process that imports more is not reused
import torch

from kernelgauge.building.signature import signature_of

VERSION = 1
FOLDER, GPU, HOST = "folder", "gpu", "host"
"""Persistent ids: where the files lie, and where the user's GPU and CPU tensors belong here."""


class Stored(NamedTuple):
    pickled: bytes
    roots: Mapping[str, str]
    """The user's modules that the pickle needs, and the folder that each is imported from."""
    imports: Sequence[str]
    libraries: Sequence[str]
    """These two register operators in `torch.ops`."""
    moves_tensors: bool
    """Tensors on the CPU follow the inputs to the device."""


def header() -> bytes:
    """Bytecode is for one version of Python."""
    return f"kernelgauge pickle {VERSION} {sys.implementation.cache_tag}".encode()


def restore(beside: str, name: str) -> dict[str, Any]:
    """The objects by name, from the file `name` in the folder of the file `beside`."""
    folder = Path(beside).parent
    written, _, encoded = (folder / name).read_bytes().partition(b"\n")
    if written != header():
        raise RuntimeError(
            f'it was stored as "{written.decode()}", and this is "{header().decode()}"; '
            "use the same Python and Kernelgauge, or give its source"
        )
    stored = Stored(*pickle.loads(base64.b64decode(encoded)))
    for module, root in stored.roots.items():
        _make_importable(module.partition(".")[0], Path(root))
    for module in (*stored.roots, *stored.imports):
        importlib.import_module(module)
    for library in stored.libraries:
        torch.ops.load_library(library)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    known = {FOLDER: folder, GPU: device, HOST: device if stored.moves_tensors else "cpu"}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: str) -> object:
            return known[key]

    objects = Unpickler(io.BytesIO(stored.pickled)).load()
    return {key: _with_signature(value) for key, value in objects.items()}


def _make_importable(name: str, root: Path) -> None:
    """A judge may hold a module of that name from another folder, for an earlier reference."""

    def is_in_root(origin: str | None) -> bool:
        inside = (root / name, root / f"{name}.py")
        return not origin or any(Path(origin).absolute().is_relative_to(at) for at in inside)

    if not is_in_root(getattr(sys.modules.get(name), "__file__", None)):
        for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
            del sys.modules[loaded]
    if name not in sys.modules:
        importlib.invalidate_caches()
        if not ((spec := importlib.util.find_spec(name)) and is_in_root(spec.origin)):
            sys.path.insert(0, str(root))


def _with_signature(value: Any) -> Any:
    """Some callables don't tell what they take, which says whether they take destinations."""
    owner = getattr(value, "__self__", None)
    if isinstance(value, torch.nn.Module):
        model = value.forward
    elif inspect.isclass(owner) and issubclass(owner, torch.autograd.Function):
        takes_context = owner.setup_context is torch.autograd.Function.setup_context
        model = functools.partial(owner.forward, None) if takes_context else owner.forward
    elif inspect.isbuiltin(value):
        model = value
    else:
        return value
    call = functools.partial(value)  # it adds no Python frame to the time
    vars(call)["__signature__"] = signature_of(model) or signature_of(lambda *inputs: None)
    return call


# The pickles call what follows, by these names.


def code_in(folder: Path, file: str, marshalled: bytes) -> CodeType:
    """Tracebacks and Triton then find its text in that file."""
    return renamed(marshal.loads(marshalled), str(folder / file))


def renamed(code: CodeType, file: str) -> CodeType:
    inner = (renamed(each, file) if type(each) is CodeType else each for each in code.co_consts)
    return code.replace(co_filename=file, co_consts=tuple(inner))


def storage_of(data: bytes, device: torch.device) -> torch.UntypedStorage:
    held = torch.empty(0) if not data else torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return held.to(device, copy=True).untyped_storage()


def tensor_of(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    view: tuple[Any, ...],
    requires_grad: bool,
    is_parameter: bool,
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def extension_at(name: str, path: str, sha256: str | None) -> ModuleType:
    """The hash only makes another build another pickle."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None, "the user's process has loaded it"
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def member_of_extension(member: str, name: str, path: str, sha256: str | None) -> Any:
    return getattr(extension_at(name, path, sha256), member)


def imported(module: str, name: str) -> Any:
    return operator.attrgetter(name)(importlib.import_module(module))


def decorated(
    decorator: Callable[..., Any],
    function: Callable[..., Any],
    options: Mapping[str, Any],
    names: Mapping[str, Any],
) -> Any:
    """`names` are globals that its source has, and its bytecode does not."""
    for name, value in names.items():
        function.__globals__.setdefault(name, value)
    return decorator(function, **options)


def cached(function: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)

"""Stores callables as files, so that they take the same path as any solution or reference.

cloudpickle stores what a notebook, a script or a closure defines, with the values that it uses
now. This module adds what kernels need: the text of their code, Triton's and torch's decorators,
tensors that arrive on the right device, and extensions that `load_inline` built.
"""

import base64
import contextlib
import copyreg
import dis
import functools
import importlib
import inspect
import io
import itertools
import linecache
import marshal
import pickle
import re
import sys
import threading
import tokenize
from collections.abc import Iterator, Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch

from kernelgauge import torch_internals
from kernelgauge.building import unpickling
from kernelgauge.dataset.imported_code import content_hash
from kernelgauge.errors import InputError
from kernelgauge.evaluating.user_modules import is_installed
from kernelgauge.formats.text import MOST_BYTES

_LOADER = """
# These were given as Python objects. Their code has the names {names}.
from kernelgauge.building.unpickling import restore as kernelgauge_restore

globals().update(kernelgauge_restore(__file__, {file!r}))
"""
_CALLS_AUTOGRAD = """

def kernelgauge_calls_autograd(loss):
    loss.backward()  # never run; whether a reference calls autograd is read from its text
"""
_TORCH_NAMESPACES = {"aten", "prim", "prims", "quantized", "higher_order", "inductor", "mkldnn"}
_REGISTERS = "registers an operator in this process alone"
_JIT_OPTIONS = (
    *("version", "debug", "noinline", "launch_metadata"),
    *("do_not_specialize", "do_not_specialize_on_alignment"),
)
_LAST_RUN = {"best_config", "configs_timings", "bench_time", "nargs", "do_bench"}  # of an autotuner
_registering = threading.Lock()  # cloudpickle keeps one list of modules for the whole process
_is_installed = functools.lru_cache(maxsize=4096)(is_installed)


class Pickled(NamedTuple):
    loader: str
    """Python that gives the objects their names. It goes in a file beside the `files`."""
    files: dict[str, str]
    has_triton: bool


class _Id(NamedTuple):
    key: str


def pickled(objects: Mapping[str, Any], subject: str) -> Pickled:
    """`subject` is a word for them in messages and in the names of files."""
    try:
        return _Pickler(subject, copies_modules=True).store(objects)
    except InputError:
        # The user's module may hold what can't be stored, and then importing it makes that again.
        return _Pickler(subject, copies_modules=False).store(objects)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, subject: str, copies_modules: bool) -> None:
        """With `copies_modules`, what a single-file module defines is stored, and not imported."""
        self._buffer = io.BytesIO()
        super().__init__(self._buffer)
        self._subject, self._copies_modules = subject, copies_modules
        self._registered = contextlib.ExitStack()
        self._functions: list[FunctionType] = []
        self._last: object = None
        self._names: set[str] = set()
        self._namespaces: set[str] = set()
        """Of the operators in `torch.ops` that it holds."""
        self._roots: dict[str, str] = {}
        self._excerpts: dict[str, dict[int, str]] = {}
        """By each file's name, the user's lines that go in it, at their own numbers."""
        self._files: dict[str, str] = {}
        self._kernel_files: dict[int, str] = {}
        """The excerpt of each of the user's files, and of each Triton function by its code's id."""
        self._bytes = 0

    def store(self, objects: Mapping[str, Any]) -> Pickled:
        with _registering, self._registered:
            try:
                self.dump(dict(objects))
            except InputError:
                raise
            except Exception as error:  # noqa: BLE001 - any object may refuse in its own way
                raise self._refusal(self._last, f"can't be sent ({error})") from None
        imports, libraries = self._operator_sources()
        names = self._names
        moves = names.isdisjoint(("cuda", "cpu", "numpy"))
        stored = unpickling.Stored(self._buffer.getvalue(), self._roots, imports, libraries, moves)
        encoded = base64.b64encode(pickle.dumps(tuple(stored)))
        file = f"{self._subject}.pickle"
        files = {file: (unpickling.header() + b"\n" + encoded).decode()}
        for name, lines in self._excerpts.items():
            numbers = range(1, max(lines, default=1) + 1)
            files[name] = "".join(lines.get(at, "").rstrip("\n") + "\n" for at in numbers)
        loader = _LOADER.format(names=", ".join(sorted(names)) or "of none", file=file)
        if "backward" in names or {"autograd", "grad"} <= names:
            loader += _CALLS_AUTOGRAD
        return Pickled(loader, files, "triton.jit" in names)

    def persistent_id(self, value: object) -> str | None:
        return value.key if type(value) is _Id else None

    def reducer_override(self, value: Any) -> Any:
        self._last, kind = value, type(value)
        if kind is CodeType:
            return self._reduce_code(value)
        if kind in (torch.Tensor, torch.nn.Parameter, torch.UntypedStorage, torch.device):
            return self._reduce_memory(value)
        if torch_internals.operator_namespace(value):
            raise self._refusal(value, _REGISTERS)
        if path := torch_internals.operator_path(value):
            self._namespaces.add(path.partition(".")[0])
            return unpickling.imported, ("torch", f"ops.{path}")
        if isinstance(value, ModuleType):
            return self._reduce_module(value)
        if kind.__module__.startswith("triton.") and hasattr(value, "fn"):
            return self._reduce_triton(value)
        if kind is FunctionType and (compiled := torch_internals.compiled_parts(value)):
            return unpickling.decorated, (*compiled, {}, {})
        owner = value.__self__ if kind is MethodType else None
        if isinstance(owner, type) and getattr(owner, value.__name__, None) == value:
            return getattr, (owner, value.__name__)  # such as `Function.apply`
        if value is torch.autograd.grad or value is torch.autograd.backward:
            self._names.add("backward")
        if inspect.isbuiltin(value) and (path := _extension_file(value.__module__)):
            place = (value.__module__, path, content_hash(Path(path)))
            return unpickling.member_of_extension, (value.__name__, *place)
        is_definition = kind is FunctionType or isinstance(value, type)
        module = sys.modules.get(
            getattr(value if callable(value) else kind, "__module__", "") or ""
        )
        is_copied = self._place(module)
        if is_copied and kind is type(_is_installed):  # under `functools.cache`
            return unpickling.cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if kind is FunctionType and reduced is not NotImplemented:
            self._functions.append(value)
        if is_copied and not is_definition and _is_stored_by_name(value):
            raise self._refusal(value, "is stored by its name alone, which only this process knows")
        return reduced

    def _place(self, module: ModuleType | None) -> bool:
        """Returns whether what the module defines is stored. If not, it can be imported there."""
        file = getattr(module, "__file__", None)
        if module is None or module.__name__ == "__main__":
            return module is not None
        if not file or _is_installed(file):
            return False
        top = module.__name__.partition(".")[0]
        is_in_package = str(getattr(sys.modules.get(top), "__file__", "")).endswith("__init__.py")
        root = _root_of(module)
        if root and (is_in_package or not self._copies_modules or not file.endswith(".py")):
            self._roots[module.__name__] = root
            return False
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return True

    def _reduce_module(self, module: ModuleType) -> Any:
        name, file = module.__name__, vars(module).get("__file__") or ""
        self._names.add(name)
        if "." not in name and file.endswith(tuple(EXTENSION_SUFFIXES)) and not _is_installed(file):
            return unpickling.extension_at, (name, file, content_hash(Path(file)))
        if file and not _is_installed(file) and sys.modules.get(name) is module:
            if root := _root_of(module):
                self._roots[name] = root
                return importlib.import_module, (name,)
            self._place(module)
        elif type(module) is not ModuleType and sys.modules.get(name) is module:
            return importlib.import_module, (name,)  # as for `torch.ops`, which cloudpickle refuses
        return NotImplemented

    def _reduce_code(self, code: CodeType) -> Any:
        file, name = code.co_filename, self._kernel_files.get(id(code))
        if name is None:
            if not file.startswith("<") and _is_installed(file):  # such as a decorator's wrapper
                return NotImplemented
            name = self._files[file] = self._files.get(file) or self._new_excerpt(file)
            lines = linecache.getlines(file)[code.co_firstlineno - 1 :]
            with contextlib.suppress(SyntaxError, tokenize.TokenError):  # the file has changed
                self._excerpts[name].update(enumerate(inspect.getblock(lines), code.co_firstlineno))
        for inner in _codes_in(code):
            words = (word for word in inner.co_consts if isinstance(word, str))
            self._names.update(inner.co_names)
            self._names.update(word[:4].strip(":") for word in words if re.match("cuda|cpu$", word))
        # Later versions of marshal write reference counts, which differ from call to call.
        marshalled = marshal.dumps(unpickling.renamed(code, ""), 2)
        return unpickling.code_in, (_Id(unpickling.FOLDER), name, marshalled)

    def _new_excerpt(self, file: str, suffix: str = "") -> str:
        stem = Path(file).stem if Path(file).is_file() else ""
        stem = (stem if stem.isidentifier() else "cell") + suffix
        names = (f"{self._subject}/{stem}{n if n > 1 else ''}.py" for n in itertools.count(1))
        name = next(name for name in names if name not in self._excerpts)
        self._excerpts[name] = {}
        return name

    def _reduce_memory(self, value: Any) -> Any:
        device = value if type(value) is torch.device else value.device
        if device.type not in ("cpu", "cuda"):
            return NotImplemented
        if device.type == "cuda" or value is device:
            self._names.add(device.type)
        place = _Id(unpickling.GPU if device.type == "cuda" else unpickling.HOST)
        if value is device:
            return torch.device, (place,)
        if type(value) is torch.UntypedStorage:
            self._bytes += value.nbytes()
            if self._bytes > MOST_BYTES:
                raise InputError(
                    f"{self._subject}: holds over {MOST_BYTES >> 20} MiB of tensors; "
                    "make them in inputs, and take them as arguments"
                )
            data = torch.empty(0, dtype=torch.uint8, device=device).set_(value)
            return unpickling.storage_of, (data.cpu().numpy().tobytes(), place)
        if value.layout is not torch.strided or value.is_quantized or value.is_nested:
            return NotImplemented
        plain = value.detach().resolve_conj().resolve_neg()
        view = (plain.storage_offset(), tuple(plain.shape), plain.stride())
        flags = (value.requires_grad, type(value) is torch.nn.Parameter)
        parts = (plain.untyped_storage(), plain.dtype, view, *flags)
        return unpickling.tensor_of, parts, (None, vars(value)) if vars(value) else None

    def _reduce_triton(self, value: Any) -> Any:
        """Decorated anew, so that nothing that this process has compiled or tuned goes along."""
        kind, function = type(value), value.fn
        while not isinstance(function, FunctionType):
            function = function.fn
        self._names.add("triton.jit")
        module = sys.modules.get(function.__module__)
        if not self._place(module) and getattr(module, function.__name__, None) is value:
            return unpickling.imported, (function.__module__, function.__name__)
        if function is not value.fn:  # an autotuner, or heuristics
            state = {key: item for key, item in vars(value).items() if key not in _LAST_RUN}
            fresh: dict[str, object] = {"cache": {}, "nargs": None} if "cache" in state else {}
            return copyreg.__newobj__, (kind,), state | fresh  # type: ignore[attr-defined]
        # The text that Triton read at the time, since the file may have changed. It gets a file to
        # itself: indented code that came next would be read as a part of it.
        lines = getattr(value, "raw_src", None) or inspect.getsourcelines(function)[0]
        code = function.__code__
        name = self._new_excerpt(code.co_filename, f"_{code.co_name}")
        self._excerpts[name].update(enumerate(lines, code.co_firstlineno))
        self._kernel_files[id(code)] = name
        settings = getattr(value, "kwargs", vars(value))
        options = {key: settings[key] for key in _JIT_OPTIONS if settings.get(key) is not None}
        if shown := settings.get("_repr") or settings.get("repr"):
            options["repr"] = shown
        # Triton evaluates annotations such as `tl.constexpr` again.
        words = dict.fromkeys(re.findall(r": *(\w+)\b(?=[\w.]* *[,)=\n])", "".join(lines)))
        found = {word: function.__globals__.get(word) for word in words}
        names = {word: one for word, one in found.items() if _is_of_triton(one)}
        is_jit = kind.__name__ in ("JITFunction", "InterpretedFunction")
        decorator = sys.modules["triton"].jit if is_jit else kind
        return unpickling.decorated, (decorator, function, options, names)

    def _operator_sources(self) -> tuple[list[str], list[str]]:
        """The modules and libraries that may have registered what it calls in `torch.ops`."""
        modules: dict[str, None] = {}
        for function in self._functions:
            namespaces = {*self._namespaces, *_operator_namespaces(function.__code__)}
            if namespaces <= _TORCH_NAMESPACES:
                continue
            for value in [*function.__globals__.values()]:
                if torch_internals.operator_namespace(value) in namespaces:
                    raise self._refusal(value, _REGISTERS)
                if not isinstance(value, ModuleType) or value.__name__ == "__main__":
                    continue
                if _root_of(value) and value.__name__ in sys.modules:
                    self._reduce_module(value)
                    modules[value.__name__] = None
        return [*modules], sorted(torch.ops.loaded_libraries) if modules else []

    def _refusal(self, value: object, fault: str) -> InputError:
        what = f"a {type(value).__name__} that it uses"
        for function in self._functions:
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            with contextlib.suppress(ValueError):  # a cell is empty
                held = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
                names = (name for name, each in held.items() if each is value and name[0] != "_")
                what = next((f'"{name}", a {type(value).__name__},' for name in names), what)
        return InputError(
            f"{self._subject}: runs in another process, and {what} {fault}; "
            "give a file or source text that makes it"
        )


def _is_stored_by_name(value: Any) -> bool:
    """As a decorated function may be, which pickle then looks up in its module."""
    with contextlib.suppress(Exception):  # pickling it then says what is wrong
        return hasattr(value, "__qualname__") and isinstance(value.__reduce_ex__(5), str)
    return False


def _is_of_triton(value: object) -> bool:
    home = getattr(value, "__name__" if isinstance(value, ModuleType) else "__module__", "")
    return str(home).partition(".")[0] == "triton"


def _root_of(module: ModuleType) -> str | None:
    """The folder from which it can be imported by its name."""
    file, parts = Path(vars(module).get("__file__") or "").absolute(), module.__name__.split(".")
    place = file.parent if file.stem == "__init__" else file.parent / file.name.partition(".")[0]
    return str(place.parents[len(parts) - 1]) if [*place.parts[-len(parts) :]] == parts else None


def _extension_file(name: str | None) -> str | None:
    """Of a top-level extension that is not installed. `load_inline` may leave no module behind."""
    if not name or "." in name or name in sys.stdlib_module_names or name == "torch":
        return None
    maps = Path("/proc/self/maps").read_text(errors="replace")
    found = re.search(rf" (/.*/{re.escape(name)}(\.[\w-]+)?\.so)$", maps, re.MULTILINE)
    return found[1] if found and not _is_installed(found[1]) else None


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _operator_namespaces(code: CodeType) -> Iterator[str]:
    for inner in (inner for inner in _codes_in(code) if "ops" in inner.co_names):
        names = [step.argval for step in dis.get_instructions(inner)]
        yield from (
            c
            for a, b, c in zip(names, names[1:], names[2:], strict=False)
            if (a, b) == ("torch", "ops")
        )

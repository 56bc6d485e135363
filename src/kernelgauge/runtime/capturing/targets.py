"""Wraps the modules, functions and custom operators that are named as `MODULE:NAME`.

Each is wrapped as soon as it exists, without importing anything, and unwrapped when no runtime
wants it. A wrapper offers each call to the active runtime, and else calls the original.
"""

import functools
import inspect
import re
import sys
import traceback
import types
from collections.abc import Callable, Collection
from typing import Any

import torch

from kernelgauge.import_watch import ImportWatch
from kernelgauge.runtime.capturing.names import (
    loaded_module,
    main_key,
    member,
    module_name,
    plain_name,
)
from kernelgauge.runtime.switch import MISS, switch
from kernelgauge.torch_internals import (
    custom_op_function,
    custom_operator,
    operator_kernels,
    operator_path,
)

_OPERATORS = "torch.ops."
_TOP_LEVEL = re.compile(r"\.[^:]*$")
_imports = ImportWatch()
_wanted: set[str] = set()
_undo: dict[str, dict[int, Callable[[], None]]] = {}
"""For each target that has been wrapped, by its owner's id. Local classes can share a name."""
_outer: dict[str, Callable[[Callable[..., Any]], Callable[..., Any]]] = {}


def set_targets(targets: Collection[str]) -> None:
    """Have just these wrapped, now or when they are defined."""
    _imports.close()
    _wanted.clear()
    _wanted.update(map(normal_name, targets), _outer)
    for target in _undo.keys() - _wanted:
        for undo in _undo.pop(target).values():
            undo()
    _watch_new_classes(bool(_wanted))
    _watch_new_kernels(bool(_wanted))
    if not _wanted:
        return
    for kind in _subclasses(torch.nn.Module):
        _on_class(kind)
    for target in sorted(_wanted):
        module = target.partition(":")[0]
        if loaded_module(module) is sys.modules[main_key()] or module.startswith(_OPERATORS):
            _look_for(target)
        else:
            _imports.on_import(module, functools.partial(_look_for, target))
    stack = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    if any(map(_is_locating_main, stack)):
        _await_main()
    else:
        _watch_main(stack)


def wrap_target(target: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Have `wrap` go around this target from the next `set_targets` on, whichever runtime is on."""
    _outer[normal_name(target)] = wrap


def is_wrapped(target: str) -> bool:
    return target in _undo


def normal_name(target: str) -> str:
    module, _, name = target.partition(":")
    return f"{module_name(module)}:{name}"


def _subclasses(kind: type) -> list[type]:
    children: list[type] = type.__subclasses__(kind)
    return [each for child in children for each in (child, *_subclasses(child))]


def _watch_new_classes(is_on: bool) -> None:
    """This also sees a class that is defined in the main script, or within a function."""
    base: Any = torch.nn.Module

    def on_subclass(kind: type, /, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        _on_class(kind)

    if is_on:
        base.__init_subclass__ = classmethod(on_subclass)
    elif getattr(base.__init_subclass__, "__module__", None) == __name__:
        del base.__init_subclass__


def _on_class(kind: type) -> None:
    if (target := plain_name(kind)) in _wanted:
        _wrap_attribute(target, kind, "forward", kind)


def _watch_new_kernels(is_on: bool) -> None:
    """This sees a custom operator wherever it is defined, and each kernel that it gets later."""
    base: Any = torch.library.CustomOpDef  # type: ignore[attr-defined]
    plain = getattr(base.register_kernel, "_kernelgauge_plain", base.register_kernel)

    @functools.wraps(plain)
    def register_kernel(operator: Any, device_types: Any, function: Any = None, /) -> Any:
        if function is None:
            return functools.partial(register_kernel, operator, device_types)
        wrapped = [target for target, undo in _undo.items() if id(operator) in undo]
        for target in reversed(wrapped):
            _undo.pop(target)[id(operator)]()
        try:
            return plain(operator, device_types, function)
        finally:
            for target in (*wrapped, *(t for t in _wanted if t.startswith(_OPERATORS))):
                _look_for(target)

    vars(register_kernel)["_kernelgauge_plain"] = plain
    base.register_kernel = register_kernel if is_on else plain


def _is_locating_main(frame: types.FrameType) -> bool:
    """`python -m` imports the main module's packages first, and those may import torch."""
    return _is_runpy(frame) and frame.f_code.co_name == "_get_module_details"


def _is_runpy(frame: types.FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__") == "runpy"


def _await_main() -> None:
    """Sets the targets again when the main module starts to run, and so has its name."""

    def on_call(frame: types.FrameType, event: str, argument: object) -> Any:
        if frame.f_code.co_name == "<module>" and _is_runpy(frame.f_back):
            sys.settrace(None)
            set_targets([*_wanted])
        return frame.f_trace

    if sys.gettrace() is None:
        sys.settrace(on_call)


def _watch_main(stack: list[types.FrameType]) -> None:
    """The main script is never imported, so its lines are followed until it has its targets."""
    main = vars(sys.modules[main_key()])
    frame = next((each for each in stack if each.f_locals is main), None)
    defined = {
        f"{module_name('__main__')}:{name}" for name in (frame.f_code.co_names if frame else ())
    }

    def missing() -> list[str]:
        left = (target for target in _wanted - _undo.keys() if "<" not in target)
        return [t for t in left if _TOP_LEVEL.sub("", t) in defined]

    def on_line(frame: types.FrameType, event: str, argument: object) -> Any:
        for target in missing():
            _look_for(target)
        if missing():
            return on_line
        sys.settrace(None)
        return None

    if frame and missing() and sys.gettrace() is None:
        frame.f_trace = on_line
        sys.settrace(lambda *call: None)


def _look_for(target: str, module: object = None) -> None:
    home, _, dotted = target.partition(":")
    *path, name = dotted.split(".")
    if home.startswith(_OPERATORS):
        owner, value = None, custom_operator(f"{home.removeprefix(_OPERATORS)}::{name}")
    else:
        owner = member(loaded_module(home), ".".join(path)) if path else loaded_module(home)
        value = getattr(owner, name, None)
    if operator := operator_path(value):
        value = custom_operator("::".join(operator.split(".")[:2])) or value
    if isinstance(value, type):
        if issubclass(value, torch.nn.Module):
            _wrap_attribute(target, value, "forward", value)
    elif target in _undo:
        return
    elif kernels := operator_kernels(value):
        _undo[target] = {id(value): functools.partial(kernels.update, {**kernels})}
        for device, kernel in kernels.items():
            vars(kernel)["__signature__"] = inspect.signature(custom_op_function(value))
            kernels[device] = _wrapper(target, kernel, None, [True])
    elif callable(value) and not isinstance(value, torch.nn.Module):
        _wrap_attribute(target, owner, name, None)


def _wrap_attribute(target: str, owner: Any, name: str, kind: type | None) -> None:
    """An adapter that has gone on top since would keep calls from the wrapper, so it is redone."""
    defined = vars(owner).get(name)
    if earlier := _undo.get(target, {}).get(id(owner)):
        if defined is vars(earlier)["placed"]:
            return
        earlier()
    is_on = [True]
    wrapper = _wrapper(target, getattr(owner, name), kind, is_on)
    placed = staticmethod(wrapper) if isinstance(defined, staticmethod | classmethod) else wrapper

    def undo() -> None:
        is_on[0] = False
        if vars(owner).get(name) is not placed:  # restoring would drop someone else's patch
            return
        if defined is None:
            delattr(owner, name)
        else:
            setattr(owner, name, defined)

    vars(undo)["placed"] = placed
    setattr(owner, name, placed)
    _undo.setdefault(target, {})[id(owner)] = undo


def _wrapper(
    target: str, original: Callable[..., Any], kind: type | None, is_on: list[bool]
) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if switch.unread:
            switch.read_environment()
        # A subclass inherits the wrapper, and is not the target.
        if is_on[0] and not switch.off and (kind is None or type(args[0]) is kind):
            result = switch.offer(target, original, args, kwargs)
            if result is not MISS:
                return result
        return original(*args, **kwargs)

    # Dynamo limits how often one code object is compiled, so each target has its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=getattr(original, "__name__", "wrapper"))
    functools.update_wrapper(wrapper, original)
    return _outer[target](wrapper) if target in _outer else wrapper

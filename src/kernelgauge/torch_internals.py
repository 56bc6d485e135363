"""The private names of torch that Kernelgauge uses.

tests/test_torch_internals.py fails when one moves. Importing this module does not import torch,
but nearly all of its functions need it to be loaded.
"""

import contextlib
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])
_script_builtins: list[object] = []


def constant_when_compiled(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without the seconds that its import takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _torch() -> Any:
    return sys.modules["torch"]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. It never starts CUDA."""
    cuda = _torch().cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def capture_query() -> Callable[[], bool]:
    """`is_capturing` without a Python frame, for calls whose tensors are on a GPU."""
    return getattr(_torch()._C, "_cuda_isCurrentStreamCapturing", is_capturing)


def current_gpu_query() -> Callable[[], int]:
    """`torch.cuda.current_device` without a Python frame."""
    return _torch()._C._cuda_getDevice  # type: ignore[no-any-return]


def has_tangents() -> bool:
    """Whether forward-mode autograd is on. The fast path's template has this test inlined."""
    return bool(_torch().autograd.forward_ad._current_level >= 0)


def is_in_functorch() -> bool:
    return bool(_torch()._C._are_functorch_transforms_active())


def is_transformed() -> bool:
    """Whether a dispatch mode, `jit.trace` or `vmap` and the like intercept torch's operators."""
    core = _torch()._C
    return bool(core._len_torch_dispatch_stack() or core._get_tracing_state() or is_in_functorch())


def is_dynamo_on() -> bool:
    """Whether torch.compile would compile the next Python frame, as after a graph break."""
    return bool(getattr(_torch()._C._dynamo.eval_frame, "get_eval_frame_callback", bool)())


def is_within_dynamo() -> bool:
    """Whether torch.compile is tracing, as seen by a function that it runs and does not trace."""
    guards = sys.modules.get("torch._guards")
    return bool(guards and guards.TracingContext.try_get())


def is_profiling() -> bool:
    return bool(_torch().autograd.profiler._is_profiler_enabled)


def is_in_backward() -> bool:
    return bool(_torch()._C._current_graph_task_id() != -1)


def gradients_of(outputs: Sequence[Any], incoming: Sequence[Any], leaves: Sequence[Any]) -> Any:
    """As `torch.autograd.grad`, in this thread, with None for a leaf that gets no gradient.

    That function would import sympy, which takes seconds, and leave function modes out of the pass.
    """
    autograd = _torch().autograd
    with autograd.set_multithreading_enabled(False):
        return autograd.graph._engine_run_backward(
            (*outputs,), (*incoming,), False, False, (*leaves,), True, accumulate_grad=False
        )


def is_zero_without_memory(tensor: Any) -> bool:
    """Autograd gives such a gradient through `sgn`. Reading its bytes is a segmentation fault."""
    return bool(tensor._is_zerotensor())


@contextlib.contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """On exit, the size of each block that this thread took, or the negative of one it freed.

    Only the profiler sees them. Its older form starts in microseconds, and prints nothing.
    """
    autograd, sizes = _torch().autograd, list[int]()
    rest = False, False, False, _torch()._C._profiler._ExperimentalConfig()
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(autograd.ProfilerState.CPU, False, True, *rest)
    )
    try:
        yield sizes
    finally:
        events = (event for thread in autograd._disable_profiler_legacy() for event in thread)
        sizes += [event.cpu_memory_usage() for event in events if event.kind() == "memory_alloc"]


def has_saved_tensor_hooks() -> bool:
    top = getattr(_torch()._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
    return top(False) is not None


def without_torch_function() -> Any:
    """A context in which no subclass or mode sees torch's calls."""
    return _torch()._C.DisableTorchFunction()


def tensor_guard(tensors: Sequence[Any]) -> Any:
    """A check of type, dtype, device, shape, strides, `requires_grad` and the dispatcher state."""
    guards = _torch()._C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    )
    return guards.check


def has_declared_bounds(fake: Any) -> bool:
    """Whether `mark_dynamic` has given bounds to any input of the graph that this tensor is in."""
    shape_env = getattr(getattr(fake, "fake_mode", None), "shape_env", None)
    contexts = (each.symbolic_context for each in getattr(shape_env, "tracked_fakes", None) or ())
    bounds = (each for context in contexts for each in getattr(context, "constraint_sizes", ()))
    return any(type(each).__name__ == "StrictMinMaxConstraint" for each in bounds)


def negated_view(tensor: Any) -> Any:
    return _torch()._neg_view(tensor)


def version_of(tensor: Any) -> int:
    """How often it has been changed in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else int(tensor._version)


def is_factory(function: Any) -> bool:
    """Whether it makes a tensor on the `device` that it is given, as `arange` does."""
    return function in importlib.import_module("torch.utils._device")._device_constructors()


def set_version(tensor: Any, version: int) -> None:
    _torch()._C._autograd._unsafe_set_version_counter([tensor], [version])


def backward_hook_count(tensor: Any) -> int:
    return len(tensor._backward_hooks or ())


def global_hook_tables() -> list[dict[int, object]]:
    """Torch's own, of the hooks that run around every module's call."""
    modules = importlib.import_module("torch.nn.modules.module")
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return [getattr(modules, f"_global_{kind}_hooks") for kind in kinds]


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def custom_op_function(operator: Any) -> Any:
    """The function that `torch.library.custom_op` decorated."""
    return operator._init_fn


def ninja_run_wrapped(wrap: Callable[[_F], _F]) -> contextlib.AbstractContextManager[None]:
    """Wraps the step that builds an extension: `(build_directory, verbose, error_prefix)`."""
    return _extension_step_wrapped("_run_ninja_build", wrap)


def extension_import_wrapped(wrap: Callable[[_F], _F]) -> contextlib.AbstractContextManager[None]:
    """Wraps the step that loads an extension: `(name, build_directory, is_python_module)`."""
    return _extension_step_wrapped("_import_module_from_library", wrap)


@contextlib.contextmanager
def _extension_step_wrapped(name: str, wrap: Callable[[_F], _F]) -> Iterator[None]:
    module = importlib.import_module("torch.utils.cpp_extension")
    step = getattr(module, name)
    setattr(module, name, wrap(step))
    try:
        yield
    finally:
        setattr(module, name, step)


def choose_attention_order(device: Any) -> None:
    """On some GPUs the first attention changes the order of its back ends for the whole process."""
    query = _torch().empty((1, 1, 1, 8), device=device)
    with contextlib.suppress(RuntimeError):  # a faulty cuDNN is the concern of those that use it
        _torch()._fused_sdp_choice(query, query, query)


def script_like(original: object, replacement: object) -> None:
    """Have TorchScript take `replacement` for the built-in operator that `original` is."""
    jit = _torch().jit
    # torch 2.16 has dropped TorchScript.
    if hasattr(jit, "script") and (operator := jit._builtins._find_builtin(original)):
        jit._builtins._register_builtin(replacement, operator)
        # TorchScript goes by address: once freed, another object there would become the operator.
        _script_builtins.append(replacement)


def compiled_parts(function: Any) -> tuple[Any, Any] | None:
    """For what `torch.compile` made of a function: a decorator that does so again, and that."""
    original = vars(function).get("_torchdynamo_orig_callable")
    if original is None or "_dynamo" not in function.__code__.co_filename:
        return None  # `functools.wraps` copies the attribute
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    return cells["self"].cell_contents, original


def compile_every_shape() -> None:
    """After 8 shapes of one function, torch would run further ones eagerly."""
    config = importlib.import_module("torch._dynamo.config")
    for limit in ("cache_size_limit", "accumulated_cache_size_limit"):
        setattr(config, limit, 1 << 20)


INDUCTOR_CODE_CACHE = "torch._inductor.codecache"


def keep_inductor_headers_in_its_cache(code_cache: Any) -> None:
    """They are otherwise precompiled in the temporary folder, wherever the cache is."""
    code_cache._HEADER_DIR = f"{code_cache.cache_dir()}/precompiled_headers"
    code_cache._HEADER_LOCK_DIR = f"{code_cache._HEADER_DIR}/locks"


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    """Within tuples, lists and dicts, in a way that `torch.compile` can trace."""
    torch = _torch()
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, tree)


def operator_namespace(value: object) -> str | None:
    """Where in `torch.ops` this has registered operators, if it is a library or a custom one."""
    library = _torch().library
    if isinstance(value, library.Library):
        return str(value.ns)
    return str(value._namespace) if isinstance(value, library.CustomOpDef) else None


def operator_path(value: object) -> str | None:
    """Such as "aten.relu.default", if it is an operator or a namespace of `torch.ops`."""
    kinds = _torch()._ops
    if isinstance(value, kinds._OpNamespace):
        return str(value.name)
    return str(value) if isinstance(value, kinds.OpOverload | kinds.OpOverloadPacket) else None


def operator_body(operator: object, device_type: str) -> Callable[..., Any] | None:
    """The Python function behind an operator of `torch.ops`, if `custom_op` has made it."""
    name = "::".join((operator_path(operator) or "").split(".")[:2])
    kernels = operator_kernels(custom_operator(name)) or {}
    return kernels.get(device_type) or kernels.get(None)


def custom_operator(name: str) -> Any:
    """What `torch.library.custom_op` made for "namespace::name", or None."""
    return _torch()._library.custom_ops.OPDEFS.get(name)


def operator_kernels(value: Any) -> dict[str | None, Callable[..., Any]] | None:
    """A custom operator's functions by kind of device. Each call of it looks them up here."""
    return value._backend_fns if isinstance(value, _torch().library.CustomOpDef) else None


def module_tables(module: Any) -> list[dict[str, Any]]:
    """The dicts in which a module keeps its parameters, buffers and children."""
    return [module._parameters, module._buffers, module._modules]


def module_member(module: Any, name: str) -> Any:
    """A parameter, child or buffer, or else `...`. `getattr` takes several times as long."""
    parameters = module._parameters
    if name in parameters:
        return parameters[name]
    children = module._modules
    return children[name] if name in children else module._buffers.get(name, ...)


def child_count(module: Any) -> int:
    return len(module._modules)


def is_intercepted(module: Any) -> bool:
    """Whether calling it runs more than its class's `forward`. `torch.compile` can trace this."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def module_call() -> Callable[..., Any]:
    """What calling any module runs: its hooks and its `forward`. It takes the module first."""
    return _torch().nn.Module._call_impl  # type: ignore[no-any-return]


def set_module_call(function: Callable[..., Any]) -> None:
    _torch().nn.Module._call_impl = function


def profiler_range(name: str) -> Any:
    """A context that the profiler sees as an operator, so kernels launched in it count for it."""
    return _torch()._C._profiler._RecordFunctionFast(name)


def compiled_module(module: Any) -> Any:
    """For what `torch.compile` made of a module, that module. Else None."""
    children = module._modules  # a scripted module's has no `get`
    return children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401


def forget_compiled_call(module: Any) -> None:
    """Undo `module.compile()`, whose result is bound to the module that it was called on."""
    vars(module).pop("_compiled_call_impl", None)


@contextlib.contextmanager
def seeming_compiled(value: bool = True, exported: bool = False) -> Iterator[None]:
    """Within it `torch.compiler.is_compiling()` and `is_exporting()` have these values."""
    compiler = _torch().compiler
    before = compiler._is_compiling_flag, compiler._is_exporting_flag
    compiler._is_compiling_flag, compiler._is_exporting_flag = value, exported
    try:
        yield
    finally:
        compiler._is_compiling_flag, compiler._is_exporting_flag = before


class Symbols:
    """Makes tensors that have no memory, and whose sizes may be symbols."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._shapes = importlib.import_module("torch.fx.experimental.symbolic_shapes")
        self._environment = self._shapes.ShapeEnv(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        fakes = importlib.import_module("torch._subclasses.fake_tensor")
        self._mode = fakes.FakeTensorMode(shape_env=self._environment, allow_fallback_kernels=False)
        self.needs_values = (fakes.DataDependentOutputException, fakes.DynamicOutputShapeException)
        """What an operator raises whose result depends on a tensor's values."""

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """Tensors that are made within it have no memory."""
        # Some of torch's C++ can't take a symbolic size, and has a version in Python that can.
        with (
            self._mode,
            importlib.import_module("torch._dispatch.python").enable_python_dispatcher(),
        ):
            yield

    def size(self, value: int) -> Any:
        """A new symbol, for any size from 2. `value` decides the branches that are taken."""
        name = f"size{next(self._numbers)}"
        source = importlib.import_module("torch._dynamo.source").ConstantSource(name)
        symbol = self._environment.create_symbol(value, source, self._shapes.DimDynamic.DYNAMIC)
        return self._environment.create_symintnode(symbol, hint=value)

    def expression(self, number: Any) -> Any:
        """In sympy's form, with all that is known by now about its symbols."""
        if isinstance(number, int):
            return importlib.import_module("sympy").Integer(number)
        return self._environment.replace(number.node.expr)

    def assumptions(self) -> list[Any]:
        """What the branches that were taken require of the symbols."""
        found = (self._environment.replace(guard.expr) for guard in self._environment.guards)
        return [condition for condition in found if condition.free_symbols]

    @staticmethod
    def python(expression: Any) -> str:
        printers = importlib.import_module("torch.utils._sympy.printers")
        return str(printers.PythonPrinter().doprint(expression))

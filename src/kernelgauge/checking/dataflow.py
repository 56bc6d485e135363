"""Follows a reference's inputs through torch's operators, and notes what it does with them."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNFILLED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
ROUNDING = _names("round floor ceil trunc floor_divide remainder fmod bucketize searchsorted")
THRESHOLDS = _names("gt ge lt le sign sgn")
# Their gradient jumps where the operand in this place crosses a threshold.
_KINKS = {"relu": 0, "leaky_relu_backward": 1, "hardtanh_backward": 1, "hardswish_backward": 1}
SELECTIONS = _names(
    "topk sort argsort argmax argmin max min kthvalue median max_pool2d_with_indices "
    "max_pool3d_with_indices"
)
PRODUCTS = _names("mm bmm addmm baddbmm mv addmv convolution _scaled_mm")
_MULTIPLYING = _names("mul mm bmm mv dot")
_ROOTS = _names("sqrt rsqrt reciprocal linalg_vector_norm")
_GATE_DEGREE = 6  # an input multiplied in this often is a decay: never scale it up
_BY_CUDNN = _names("convolution convolution_backward _cudnn_rnn")
# Every kernel gets the very same values from these.
EXACT = _names(
    "clone copy _to_copy _unsafe_view cat stack repeat flip roll index index_select gather where "
    "masked_fill constant_pad_nd tril triu abs neg relu clamp clamp_min clamp_max amax amin max "
    "min maximum minimum sort topk round floor ceil trunc sign sgn"
)
# What follows these no longer depends on the range of what went in.
_SATURATING = _names(
    "_softmax _safe_softmax sigmoid tanh erf hardsigmoid native_layer_norm native_group_norm "
    "native_batch_norm cudnn_batch_norm _native_batch_norm_legit _fused_rms_norm"
)
# A reference that uses these expects negative or large values.
_RANGE_AWARE = _SATURATING | _names(
    "relu leaky_relu elu celu gelu silu mish softplus hardtanh hardswish threshold _prelu_kernel "
    "abs sign sgn clamp clamp_min clamp_max maximum minimum amax amin max min logsumexp "
    "logcumsumexp _log_softmax log_sigmoid_forward max_pool2d_with_indices max_pool3d_with_indices "
    "smooth_l1_loss huber_loss softshrink hardshrink"
)
_SOFTMAXES = _names("_softmax _safe_softmax _log_softmax logsumexp")
# Kernels rightly replace these by series, iterations or tables that hold only in a range.
_RANGE_BOUND = ROUNDING | _names(
    "exp exp2 expm1 log log2 log10 log1p logit xlogy sin cos tan asin acos atan atanh prod cumprod "
    "cholesky_solve triangular_solve histc grid_sampler_2d grid_sampler_3d multinomial bernoulli "
    "binary_cross_entropy"
)


class Operator(NamedTuple):
    name: str
    """Without the overload, and without the underscore of an in-place variant."""
    is_view: bool
    is_composite: bool


@functools.cache
def operator_of(func: Any) -> Operator:
    name = func._schema.name.partition("::")[2]
    return Operator(
        name if name.endswith("__") else name.removesuffix("_"),
        func.is_view or torch.Tag.inplace_view in func.tags,
        func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd),
    )


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def is_wide_float(value: object) -> bool:
    """Whether it is a tensor of floats that torch can compute with."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1


class OperatorMode(TorchDispatchMode):
    """Sees each of torch's basic operators, those of a backward pass too."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator_of(func).is_composite:  # `matmul` and the like, under inference mode
            with self:
                return func.decompose(*args, **(kwargs or {}))
        return self.dispatch(func, args, kwargs or {})

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Origin(NamedTuple):
    degrees: Mapping[str, int]
    """The inputs whose range shows in it, and how many times each is a factor of it."""
    is_computed: bool = False
    """It has rounding errors, which another kernel would make differently."""
    is_peak: bool = False
    """It is a maximum, or follows from maxima alone."""


def _origin_after(name: str, origins: Sequence[_Origin]) -> _Origin:
    degrees: dict[str, int] = {}
    for place, origin in enumerate(origins):
        for key, degree in origin.degrees.items():
            if name in _ROOTS or (name == "div" and place):  # as in a norm, which undoes growth
                degree = 0
            known = degrees.get(key, 0)
            degrees[key] = known + degree if name in _MULTIPLYING else max(known, degree)
    # As in a softmax or a quantiser that is written out.
    is_normalised = name in ("sub", "div") and [o.is_peak for o in origins] == [False, True]
    return _Origin(
        {} if is_normalised or name in _SATURATING or "attention" in name else degrees,
        name not in EXACT or any(origin.is_computed for origin in origins),
        name in ("amax", "max") or all(origin.is_peak for origin in origins),
    )


class Dataflow(OperatorMode):
    """Knows which tensors depend on the float inputs or on a model's parameters.

    Memory from `torch.empty` gets the value `fill`, which shows wherever nothing overwrites it.
    """

    def __init__(self, fill: int = 0) -> None:
        super().__init__()
        self._fill = fill
        self._origins: weakref.WeakKeyDictionary[Any, _Origin] = weakref.WeakKeyDictionary()

    def start_from(self, arguments: Mapping[str, Any]) -> None:
        for name, value in arguments.items():
            if torch.is_tensor(value) and value.is_floating_point():
                self._origins[value.untyped_storage()] = _Origin({name: 1})

    def run(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        self.start_from(arguments)
        # Under a mode, torch.compile would give up on the function for good.
        is_compiled = "torch._dynamo" in sys.modules
        with torch.compiler.set_stance("force_eager") if is_compiled else nullcontext(), self:
            return function(*arguments.values())

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make one call that is no view."""
        return func(*args, **kwargs)

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, is_view, _ = operator_of(func)
        origins = [] if name in UNFILLED else self._origins_of([*args, *kwargs.values()])
        if is_view:
            return func(*args, **kwargs)
        result = self.call(name, func, args, kwargs)
        if name in UNFILLED and result.dtype is not torch.float4_e2m1fn_x2:
            result.fill_(self._fill)
        if origins:
            origin = _origin_after(name, origins)
            for tensor in (t for t in tensors_in(result) if t.layout is torch.strided):
                shown = origin if tensor.is_floating_point() else origin._replace(degrees={})
                self._origins[tensor.untyped_storage()] = shown
        return result

    def depends(self, value: object) -> bool:
        return bool(self._origins_of(value))

    def is_computed(self, value: object) -> bool:
        return is_wide_float(value) and any(o.is_computed for o in self._origins_of(value))

    def inputs_of(self, value: object, least_degree: int = 0) -> set[str]:
        pairs = (pair for origin in self._origins_of(value) for pair in origin.degrees.items())
        return {name for name, degree in pairs if degree >= least_degree}

    def _origins_of(self, value: object) -> list[_Origin]:
        origins = []
        for tensor in (t for t in tensors_in(value) if t.layout is torch.strided):
            storage = tensor.untyped_storage()
            if isinstance(tensor, torch.nn.Parameter):
                self._origins.setdefault(storage, _Origin({}))
            origins.append(self._origins.get(storage))
        return [origin for origin in origins if origin]


def quantises(name: str, kwargs: Mapping[str, Any]) -> bool:
    """Whether a call turns floats into few values, so that a tiny error can move one by a step."""
    if name == "_to_copy" and (dtype := kwargs.get("dtype")) not in (None, torch.bool):
        return bool(not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize == 1)
    return name in ROUNDING or kwargs.get("rounding_mode") is not None


def narrows(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call rounds floats to 16 bits."""
    is_half = kwargs.get("dtype") in (torch.float16, torch.bfloat16)
    return name == "_to_copy" and is_half and args[0].itemsize > 2


def kink_in(name: str, args: Sequence[Any]) -> int | None:
    """The place of an operand whose tiny error can switch a gradient on or off."""
    place = _KINKS.get(name)
    return None if place is None or not args[place].requires_grad else place


@dataclass
class Traits:
    """What one call of a reference did."""

    rounds: bool = False
    """It rounds computed values, or holds them against a threshold."""
    narrows: bool = False
    """It rounds computed values to 16 bits."""
    selects: bool = False
    allocates_unfilled: bool = False
    may_use_tf32: bool = False
    range_aware: set[str] = field(default_factory=set)
    """The inputs that reach an operator such as `relu` or `softmax`."""
    range_bound: set[str] = field(default_factory=set)
    """The inputs that reach one such as `exp`, `floor` or a solver, or are gates."""
    logits: set[tuple[str, int]] = field(default_factory=set)
    """The inputs that reach a softmax, each with the number of values that it is taken of."""
    holds_parameters: bool = False
    """It uses parameters that are no inputs, and that it did not make in the call."""


class Observing(Dataflow):
    def __init__(self) -> None:
        super().__init__()
        self.traits = Traits()
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in(args):
            if isinstance(tensor, torch.nn.Parameter) and tensor.layout is torch.strided:
                is_own = tensor.untyped_storage() in self._made or self.inputs_of(tensor)
                self.traits.holds_parameters |= not is_own
        return super().dispatch(func, args, kwargs)

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        traits, is_quantising = self.traits, quantises(name, kwargs)
        if is_quantising or name in THRESHOLDS:
            traits.rounds |= any(map(self.is_computed, args))
        traits.narrows |= narrows(name, args, kwargs) and self.is_computed(args[0])
        if (place := kink_in(name, args)) is not None:
            traits.rounds |= self.is_computed(args[place])
        is_solver = "linalg" in name and "norm" not in name
        if is_quantising or is_solver or name in _RANGE_BOUND:
            traits.range_bound |= self.inputs_of(args)
        if name in _MULTIPLYING:
            traits.range_bound |= self.inputs_of(args, _GATE_DEGREE)
        is_sign_test = name in THRESHOLDS and not torch.is_tensor(args[-1]) and args[-1] == 0
        if is_sign_test or name in _RANGE_AWARE or "attention" in name:
            traits.range_aware |= self.inputs_of(args)
        if name in _SOFTMAXES:
            traits.logits |= {(given, args[0].numel()) for given in self.inputs_of(args)}
        # By `eq`, the backward of `amax` finds what its forward selected.
        traits.selects |= name in SELECTIONS or (name == "eq" and self.is_computed(args[0]))
        if name in PRODUCTS | _BY_CUDNN and args[0].is_cuda and args[0].dtype is torch.float32:
            traits.may_use_tf32 |= _allows_tf32(name)
        result = func(*args, **kwargs)
        traits.allocates_unfilled |= name in UNFILLED and bool(result.numel())
        self._made |= (t.untyped_storage() for t in tensors_in(result) if t.layout is torch.strided)
        return result


def _allows_tf32(name: str) -> bool:
    backend: Any = torch.backends.cudnn if name in _BY_CUDNN else torch.backends.cuda.matmul
    try:
        return bool(backend.allow_tf32)
    except RuntimeError:  # it refuses once torch's newer switch for the same has been used
        return bool(getattr(backend, "conv", backend).fp32_precision == "tf32")


def are_counts(values: torch.Tensor) -> bool:
    """Whether they are whole numbers that no rounding has made so, as a mask or its sums are."""
    if not values.is_floating_point():
        return True
    sizes = values.double().abs()
    return bool(((sizes == sizes.round()) & (sizes < 1 / torch.finfo(values.dtype).eps / 4)).all())

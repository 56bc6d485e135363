"""Lets a solution's host code run where there is no GPU, on tensors that mostly have no values."""

import contextlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

GPU, _META, _CPU = torch.device("cuda", 0), torch.device("meta"), torch.device("cpu")
_Tensor: Any = torch.Tensor
_ANSWERS = {_Tensor.device.__get__: GPU, _Tensor.is_cuda.__get__: True, _Tensor.get_device: 0}
_MADE_ALIKE = (torch.empty_like, torch.zeros_like, torch.ones_like)
_RECURRENT: tuple[Any, ...] = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_MOST_VALUES = 1 << 22
_MOST_GUESSES = 256  # or a loop that waits for a kernel's result would never end


class FakeGpuTensors(TorchFunctionMode):
    """While active, tensors that are made for the GPU say that they are on it.

    Small integer ones, such as page tables, are on the CPU and have their values, since wrappers
    read those to choose a launch. The rest are meta tensors, which read as ones.
    """

    _guesses = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _ANSWERS and (args[0].is_meta or _keeps_values(args[0])):
            return _ANSWERS[func]
        kwargs = kwargs or {}
        if func is torch.device:
            return func(*args, **kwargs)
        if func is torch.Tensor.cuda:
            func, args, kwargs = torch.Tensor.to, (args[0], GPU), {}
        elif func is torch.Tensor.to:  # a number names a GPU
            args = tuple(GPU if type(value) is int else value for value in args)
        elif func in _MADE_ALIKE and _is_plain_meta(*args, **kwargs):
            # The meta kernel of empty_like imports sympy, which can take seconds. This does not.
            func, args = _Tensor.new_empty_strided, (args[0], args[0].shape, args[0].stride())
        if type(kwargs.get("device")) is int:
            kwargs = kwargs | {"device": GPU}

        def call(device: torch.device, convert: Callable[[Any], Any] = lambda same: same) -> Any:
            placed = tree_map(lambda value: device if _is_gpu(value) else value, given)
            positional, named = tree_map_only(torch.Tensor, convert, placed)
            return func(*positional, **named)

        given = args, kwargs
        leaves = tree_leaves(given)
        unknown = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_meta]
        if not unknown:
            made = call(_META)
            has_values = any(map(_is_gpu, leaves)) and "empty" not in func.__name__
            return call(_CPU) if has_values and _keeps_values(made) else made
        with contextlib.suppress(RuntimeError, TypeError):
            return call(_META)
        try:
            return call(_META, lambda tensor: tensor.to(_META))
        except (RuntimeError, TypeError):  # it needs values
            self._guesses += 1
            if self._guesses > _MOST_GUESSES or sum(map(torch.numel, unknown)) > _MOST_VALUES:
                raise
        return call(_CPU, lambda t: torch.ones_like(t, device=_CPU) if t.is_meta else t)


class OneTimeStep(TorchFunctionMode):
    """Gets an LSTM's, GRU's or RNN's output shapes on meta tensors from its first time step.

    Torch would run every step in Python, which takes many seconds for a long sequence.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The overload for packed sequences has the weights as its fourth argument.
        if kwargs or not (func in _RECURRENT and args[0].is_meta and type(args[3]) is bool):
            return func(*args, **kwargs or {})
        sequence, *others, is_batch_first = args
        axis = int(is_batch_first)
        first, *states = func(sequence.narrow(axis, 0, 1), *others, is_batch_first)
        steps = first.movedim(axis, 0).repeat(sequence.shape[axis], 1, 1)
        return steps.movedim(0, axis), *states


class _IdleStream(contextlib.nullcontext[None]):
    """A no-op stream, stream context or event. It lacks `synchronize` and `elapsed_time`."""

    cuda_stream, device = 0, GPU

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record(self, *args: Any, **kwargs: Any) -> "_IdleStream":
        return self

    record_event = wait = wait_event = wait_stream = record


def answer_for(properties: Mapping[str, int | str]) -> None:
    """From now on `torch.cuda` describes such a GPU.

    Synchronising still raises, so no code can time itself here and store the outcome.
    """
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "set_stream": None,
        "_exchange_device": 0,  # these two are behind `with torch.cuda.device(...)`
        "_maybe_exchange_device": 0,
        "get_device_properties": SimpleNamespace(**properties),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    for name in ("Stream", "Event", "stream", "current_stream", "default_stream"):
        setattr(torch.cuda, name, _IdleStream)
    _Tensor.record_stream = lambda tensor, stream: None


def _is_plain_meta(like: Any = None, /, **options: Any) -> bool:
    is_meta = like is not None and like.is_meta
    return is_meta and like.is_contiguous() and "memory_format" not in options


def _keeps_values(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.numel() <= _MOST_VALUES and not (value.is_floating_point() or value.is_complex())


def _is_gpu(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"

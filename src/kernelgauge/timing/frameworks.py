"""What the timer asks of whichever frameworks are imported. None is imported or started here."""

import functools
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

from kernelgauge.errors import UnavailableError
from kernelgauge.timing.driver import active_gpu


def gpu_of(args: Iterable[Any]) -> int | None:
    """The GPU of the first array that is on one, else the one in use, else None."""
    _refuse_other_gpus(arguments := [*args])
    cupy, jax_gpus = sys.modules.get("cupy"), _jax_gpus()
    for argument in arguments:
        if getattr(argument, "is_cuda", False) is True:
            return int(argument.device.index)
        if cupy is not None and isinstance(argument, cupy.ndarray):
            return int(argument.device.id)
        if jax_gpus and isinstance(argument, sys.modules["jax"].Array):
            devices = argument.sharding.device_set
            if used := [gpu for gpu, device in jax_gpus.items() if device in devices]:
                return int(used[0])
    gpu = active_gpu()
    # JAX leaves current the context of whichever GPU it touched last, or none.
    torch = sys.modules.get("torch")
    if jax_gpus and cupy is None and not (torch is not None and torch.cuda.is_initialized()):
        return int(next(iter(jax_gpus)))
    return gpu


def _refuse_other_gpus(arguments: Iterable[object]) -> None:
    """The host's clock would time only the launch on them."""
    if (torch := sys.modules.get("torch")) is None:
        return
    kinds = {a.device.type for a in arguments if isinstance(a, torch.Tensor)} & {"xpu", "mps"}
    kinds |= {"ROCm"} if torch.version.hip and torch.cuda.is_initialized() else set()
    kinds |= {"xpu"} if torch.xpu.is_initialized() else set()
    for kind in kinds:
        raise UnavailableError(
            f"only NVIDIA GPUs and the CPU can be timed, not {kind}; use torch's own events"
        )


def jax_stream(gpu: int) -> int | None:
    """The stream on which JAX computes, if it has started on this GPU and will tell."""
    device = _jax_gpus().get(gpu)
    return None if device is None else _compute_stream(device)


def awaited(run: Callable[[], Any], on_gpu: bool = False) -> Callable[[], Any]:
    """`run`, made to wait for JAX, which returns before it has computed on the CPU too.

    `on_gpu` leaves JAX's GPU work to the GPU's clocks.
    """
    if sys.modules.get("jax") is None or (on_gpu and _jax_gpus()):
        return run
    wait, backends = sys.modules["jax"].block_until_ready, _jax_backends()

    def run_and_wait() -> Any:
        result = run()
        return wait(result) if backends and type(result).__module__ != "torch" else result

    return run_and_wait


def finish(result: object = None) -> None:
    """Wait for all that the frameworks have under way, by their own means."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif cupy is not None and active_gpu() is not None:
        cupy.cuda.Device().synchronize()
    awaited(lambda: result)()


def _jax_backends() -> dict[str, Any]:
    """Those that have started. Asking JAX itself would start them."""
    return getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {})


def _jax_gpus() -> dict[int, Any]:
    backends = _jax_backends()
    devices = backends["cuda"].local_devices() if "cuda" in backends else []
    return {device.local_hardware_id: device for device in devices}


@functools.cache
def _compute_stream(device: Any) -> int | None:
    try:
        callback = import_module("jax.experimental.buffer_callback").buffer_callback
    except ImportError:  # before JAX 0.6.1
        return None
    jax, streams = sys.modules["jax"], []
    nothing = jax.device_put(import_module("numpy").zeros(1, "int32"), device)
    ask = callback(lambda context, *_: streams.append(context.stream), nothing)
    with jax.disable_jit(False):
        jax.block_until_ready(jax.jit(ask)(nothing))
    return int(streams[0]) if streams else None

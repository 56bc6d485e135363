"""Circumstances in which a call must be left alone, or not timed, or not repeated."""

import sys
import time
from collections.abc import Iterable
from types import BuiltinFunctionType

from kernelgauge.gauging.state.arrays import is_a
from kernelgauge.timing.driver import active_gpu


def is_being_traced(arguments: Iterable[object]) -> bool:
    """Whether the call builds a graph or is watched op by op, so that ours would be taken in."""
    jax, torch = sys.modules.get("jax._src.core"), sys.modules.get("torch")
    if jax is not None and not jax.trace_state_clean():
        return True
    if "cupy" in sys.modules and active_gpu() is not None:
        stream = sys.modules["cupy"].cuda.get_current_stream()
        if stream.ptr and stream.is_capturing():
            return True
    if torch is None:
        return False
    frame_hook = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)
    return bool(
        torch.jit.is_tracing()
        or frame_hook()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.autograd.forward_ad._current_level >= 0
        or torch.autograd.profiler._is_profiler_enabled
        or any(is_a(argument, "torch.fx", "Proxy") for argument in arguments)
        or (
            torch.cuda.is_initialized()
            and (torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode())
        )
    )


def clocks_are_patched() -> bool:
    clocks = (time.monotonic, time.monotonic_ns, time.perf_counter, time.perf_counter_ns)
    return not all(type(clock) is BuiltinFunctionType for clock in (*clocks, time.sleep))


def is_in_backward() -> bool:
    """On a GPU, autograd works on a thread of its own while the test's thread waits."""
    return "torch" in sys.modules and sys.modules["torch"]._C._current_graph_task_id() != -1


def reason_not_to_repeat() -> str | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    ranks = torch.distributed
    if ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
        return "other ranks would not repeat it"
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
    if hooks(False) is not None:
        return "hooks such as checkpointing's count the tensors that it saves"
    return None

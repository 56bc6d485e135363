"""Runs the original and a captured reference on copies of a real call, and compares them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelgauge.building.tracebacks import describe
from kernelgauge.checking.layout import bytes_of
from kernelgauge.formats import Definition
from kernelgauge.runtime.capturing.code_log import CodeLog
from kernelgauge.runtime.capturing.layouts import Order, in_memory
from kernelgauge.runtime.capturing.objects import Path, Shadow, Uncapturable, at, call_with
from kernelgauge.runtime.switch import thread

_ROUNDINGS = 4
_LEAST_TOLERANCE = 1e-5
_TF32_TOLERANCE = 2e-3


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """No target or adapter sees the calls within, and nor do the program's hooks of autograd."""
    was_busy, wants_gradients = thread.busy, torch.is_grad_enabled()
    thread.busy, caches_casts = True, torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # or the program's block would keep each copy's casts
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(wants_gradients),
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        ):
            yield
    finally:
        thread.busy = was_busy
        torch.set_autocast_cache_enabled(caches_casts)


@functools.lru_cache(maxsize=256)
def reference_of(source: str) -> Callable[..., Any]:
    scope: dict[str, Any] = {}
    exec(compile(source, "<captured reference>", "exec"), scope)
    return scope["run"]  # type: ignore[no-any-return]


class Seen(NamedTuple):
    written: list[str]
    """The inputs that the original has changed."""
    outputs: list[torch.Tensor]


@dataclass(frozen=True)
class Replay:
    function: Callable[..., Any]
    inputs: list[Path]
    outputs: list[Path]
    """From the pair of the result and the arguments."""
    input_orders: list[Order]
    output_orders: list[Order]

    def inputs_in(self, arguments: dict[Any, Any]) -> list[Any]:
        """As the definition has them."""
        return in_memory([at(arguments, path) for path in self.inputs], self.input_orders)

    def check(self, definition: Definition, arguments: dict[Any, Any]) -> Seen:
        """Raises Uncapturable unless the outputs, the updated inputs and the gradients agree."""
        given = [at(arguments, path) for path in self.inputs]
        specs = dict(zip(map(id, given), definition.inputs.values(), strict=True))
        device = next(value.device for value in given if torch.is_tensor(value))

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            if (spec := specs.get(id(tensor))) is None:
                return tensor
            is_shared = isinstance(tensor, torch.nn.Parameter) and not spec.in_place
            made = tensor.detach() if is_shared else tensor.detach().clone()
            if tensor.requires_grad and torch.is_grad_enabled():
                made = made.requires_grad_().clone() if spec.in_place else made.requires_grad_()
            vars(made).update(vars(tensor))
            return made

        try:
            with isolated(), torch.random.fork_rng([device] if device.type == "cuda" else []):
                shadow, state = Shadow(arguments, copied).arguments, _random_state(device)
                theirs = [at(shadow, path) for path in self.inputs]
                with CodeLog(has_values=True).watching(self.function, arguments):
                    after = call_with(self.function, shadow), shadow
                if not torch.equal(state, _random_state(device)):
                    raise Uncapturable("draws random numbers, as dropout does in training")
                outputs = [at(after, path) for path in self.outputs]
                expected = in_memory(outputs, self.output_orders)
                copies = [copied(v) if torch.is_tensor(v) else v for v in given]
                laid_out = in_memory(copies, self.input_orders)
                ours = [v.contiguous() if torch.is_tensor(v) else v for v in laid_out]
                with torch.autocast(device.type, enabled=False):
                    found = _as_list(reference_of(definition.reference)(*ours))
                # For another layout, a GPU's libraries may pick a kernel that uses TF32.
                is_rearranged = any(torch.is_tensor(v) and not v.is_contiguous() for v in given)
                least = (
                    _TF32_TOLERANCE if is_rearranged and device.type == "cuda" else _LEAST_TOLERANCE
                )
                _compare("result", found, expected, least)
                _compare("updated input", ours, in_memory(theirs, self.input_orders), least)
                if any(tensor.requires_grad for tensor in (*found, *expected)):
                    gradients = _gradients(found, copies), _gradients(expected, theirs)
                    _compare("gradient", *gradients, least)
        except Uncapturable:
            raise
        except Exception as error:  # noqa: BLE001 - raised by the model's code, or the reference
            raise Uncapturable(f"fails when it is replayed: {describe(error)}") from None
        pairs = zip(definition.inputs, given, theirs, strict=True)
        written = [name for name, old, new in pairs if torch.is_tensor(old) and not _same(old, new)]
        return Seen(written, outputs)


def _random_state(device: torch.device) -> torch.Tensor:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return torch.cat(states)


def _as_list(returned: Any) -> list[torch.Tensor]:
    return [returned] if torch.is_tensor(returned) else [*(returned or ())]


def _gradients(outputs: Sequence[torch.Tensor], inputs: Sequence[Any]) -> list[torch.Tensor]:
    leaves = [value for value in inputs if getattr(value, "requires_grad", False) and value.is_leaf]
    loss = torch.zeros(())
    for seed, output in enumerate(outputs):
        if output.requires_grad:
            generator = torch.Generator(output.device).manual_seed(seed)
            weights = torch.randn(output.shape, device=output.device, generator=generator)
            loss = loss + (output * weights).sum()
    if not (leaves and loss.requires_grad):
        return [torch.zeros_like(leaf) for leaf in leaves]
    return [*torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)]


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.is_set_to(other):
        return True
    return torch.equal(*(bytes_of(tensor.detach().contiguous()) for tensor in (one, other)))


def _compare(what: str, found: Sequence[Any], expected: Sequence[Any], least: float) -> None:
    """Within a few roundings: another layout of the inputs can change the order of a sum.

    Gradients are held against the largest of them, since one that is zero in theory is all noise.
    """
    pairs = [(a, b) for a, b in zip(found, expected, strict=True) if torch.is_tensor(b)]
    norms = [_finite(b).norm().item() for _, b in pairs] if what == "gradient" else []
    for ours, theirs in pairs:
        if (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype):
            if _same(ours, theirs):
                continue
            if theirs.is_floating_point() and torch.equal(ours.isfinite(), theirs.isfinite()):
                tolerance = max(_ROUNDINGS * torch.finfo(theirs.dtype).eps / 2, least)
                scale = max(_finite(theirs).norm().item(), 0.01 * max(norms, default=0))
                if (_finite(ours) - _finite(theirs)).norm().item() <= tolerance * scale:
                    continue
        raise Uncapturable(f"gives another {what} than the reference that was recorded from it")


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float().nan_to_num(0, 0, 0)

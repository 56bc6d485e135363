"""Routes the calls of captured modules and functions: through their bindings, to a definition."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelgauge.formats.definition import definition_hash
from kernelgauge.runtime.applying.dispatch_table import DispatchTable
from kernelgauge.runtime.capturing.bindings import read_bindings
from kernelgauge.runtime.capturing.matching import Case, compile_cases
from kernelgauge.runtime.switch import MISS, Args, Offer, switch, thread
from kernelgauge.torch_internals import constant_when_compiled
from kernelgauge.warn_once import WarnOnce

_UNLIKE = "its code, state or arguments are not those that were traced"


def routes_of(root: Path, table: DispatchTable, warn_once: WarnOnce) -> dict[str, Any]:
    """For each target that has a winner, a function of a call's `args` and `kwargs`."""
    cases: dict[str, list[Case]] = {}
    for stored in read_bindings(root):
        if (name := stored.definition) not in table.winners.won:
            continue
        if definition_hash(table.definitions[name]) != stored.definition_hash:
            warn_once(name, f'"{name}" was edited after its capture, and falls back; trace again')
            continue
        for binding in stored.bindings:
            inputs = "".join(f"{source}, " for source in binding.inputs)
            call = f"outputs = dispatch({name!r}, ({inputs}))"
            if binding.autocast:
                call = f"with torch.autocast({binding.autocast!r}, enabled=False): {call}"
            statements = [
                "is_known = True",
                call,
                "if outputs is not MISS:",
                *(f"    {update}" for update in binding.updates),
                f"    return {binding.result}",
            ]
            cases.setdefault(binding.target, []).append((binding.checks, statements))

    @constant_when_compiled
    def count_miss(target: str) -> bool:
        return table.count_miss(target, _UNLIKE) is MISS

    return {
        target: compile_cases(
            [((), ["is_known = False"]), *each, ((), [f"is_known or count_miss({target!r})"])],
            "MISS",
            dispatch=_dispatch,
            count_miss=count_miss,
        )
        for target, each in cases.items()
    }


def offering(routes: dict[str, Any]) -> Offer:
    def offer(target: str, original: Callable[..., Any], args: Args, kwargs: Any) -> Any:
        if target not in routes or (not switch.is_compiling() and thread.busy):
            return MISS
        return routes[target](args, kwargs)

    return offer


def _dispatch(name: str, args: Args) -> Any:
    if switch.is_compiling():
        return switch.in_compiled_code(name, args)
    thread.busy = True  # or a kernel that calls its own target would get the call again
    try:
        return switch.routes[name](args)
    finally:
        thread.busy = False

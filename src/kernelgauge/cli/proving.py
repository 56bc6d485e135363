"""`prove`: runs a program with and without the kernels, in turns."""

import contextlib
import json
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelgauge.cli.applying import launch_with_winners
from kernelgauge.cli.console import show, tell
from kernelgauge.cli.measured_program import ProgramFailed, measured
from kernelgauge.cli.program_flags import FEWEST_ROUNDS
from kernelgauge.dataset.writing import save_file
from kernelgauge.formats.measurement import format_time
from kernelgauge.report.output import finite, plain
from kernelgauge.runtime.capturing.bindings import targets_of
from kernelgauge.runtime.choosing.rows import Row, lock_text
from kernelgauge.runtime.config import ApplyConfigRegistry, Launch, checked_targets
from kernelgauge.runtime.measuring.log import Log
from kernelgauge.runtime.measuring.proof import Difference, Proof, Run, difference, proof_of

_VERSION = 1
_log = logging.getLogger(__name__)
Kernels = tuple[str, ...]
"""The definitions that get their winners in a run."""


class _Trials:
    def __init__(self, arguments: Namespace, launch: Launch, cleanup: contextlib.ExitStack) -> None:
        self._arguments, self._launch, self._cleanup = arguments, launch, cleanup
        self._first: tuple[Log, Path] | None = None
        self.runs: dict[Kernels | None, list[Run]] = {}
        """Of the last comparison. None is the program as it is."""

    def compare(self, sets: list[Kernels]) -> dict[Kernels, Proof]:
        """Each round runs the plain program and each set, and every other one runs backwards."""
        self.runs, proofs = {key: [] for key in (None, *sets)}, dict[Kernels, Proof]()
        for number in range(self._arguments.rounds):
            left = [k for k in sets if k not in proofs or proofs[k].outputs_agree is not False]
            if not left:
                break
            if _log.isEnabledFor(logging.INFO):
                tell(f"round {number + 1} of {self._arguments.rounds}")
            try:
                for kernels in [None, *left][:: -1 if number % 2 else 1]:
                    if not self._add_run(kernels) and kernels is not None:
                        failed = Difference(float("inf"), "the program failed")
                        proofs[kernels] = Proof(False, failed, 0)
                        left.remove(kernels)
            except ProgramFailed as failure:
                if number < FEWEST_ROUNDS:
                    raise
                _log.warning("only %d rounds count, since without any kernel %s", number, failure)
                break
            # Only a second plain run shows whether the program's outputs repeat at all.
            if number:
                tolerance = self._arguments.tolerance
                proofs |= {k: proof_of(self.runs[None], self.runs[k], tolerance) for k in left}
        return proofs

    def _add_run(self, kernels: Kernels | None) -> bool:
        """False if the program fails with these kernels. Raises if it fails without them too, as
        when another program has filled the device.
        """
        try:
            self.runs[kernels].append(self._run(kernels))
        except ProgramFailed as failure:
            if kernels is None:
                raise
            self._run(None)
            _log.warning("with the kernels of %s, %s", ", ".join(kernels), failure)
            return False
        return True

    def _run(self, kernels: Kernels | None) -> Run:
        root, launch = self._arguments.dataset, Launch()
        if kernels is not None and (configs := self._launch.applying):
            chosen = {name: config for name in kernels if (config := configs.get(name))}
            launch.applying = ApplyConfigRegistry(per_definition=chosen)
            launch.targets = targets_of(root, kernels)
        running = measured(self._arguments.program, root, launch, step=self._arguments.step)
        if self._first is None:
            self._first = self._cleanup.enter_context(running)
            return Run(self._first[0], None)
        with running as found:
            return Run(found[0], difference(self._first, found))


def prove(arguments: Namespace) -> int:
    checked_targets(filter(None, [arguments.step]))
    launch, winners = launch_with_winners(arguments, lock=None)
    with contextlib.ExitStack() as cleanup:
        trials, everything = _Trials(arguments, launch, cleanup), (*sorted(winners.won),)
        whole = trials.compare([everything])[everything]
        before, after = trials.runs[None], trials.runs[everything]
        hits = after[0].log.hits if after else dict.fromkeys(everything, 0)
        has_failed = whole.outputs_agree is False or whole.verdict == "slower"
        each = dict.fromkeys(hits, whole) if len(hits) == 1 else {}
        if len(hits) > 1 and (has_failed or arguments.lock):
            tell(f"trying each of {len(hits)} kernels by itself")
            each = {k[0]: proof for k, proof in trials.compare([(name,) for name in hits]).items()}
    data = {
        "version": _VERSION,
        **_as_data(whole),
        "steps": len(before[0].log.steps),
        "peak_bytes": {
            "without": max(run.log.peak_bytes for run in before),
            "with": max((run.log.peak_bytes for run in after), default=None),
        },
        "kernels": [
            {
                "definition": name,
                "solutions": _solutions(winners.rows, name),
                "calls": count,
                "alone": _as_data(each[name]) if name in each else None,
            }
            for name, count in hits.items()
        ],
        "at_fault": [
            solution
            for name, proof in each.items()
            if has_failed and (proof.outputs_agree is False or proof.verdict == "slower")
            for solution in _solutions(winners.rows, name)
        ],
    }
    if arguments.json:
        print(json.dumps(data))
    else:
        show(map(plain, _lines(whole, each, data, has_failed)), sys.stdout)
    if arguments.lock:
        kept = {name for name, p in each.items() if p.outputs_agree and p.verdict == "faster"}
        rows = [row for row in winners.rows if row.definition in kept]
        save_file(arguments.lock, lock_text(rows).encode())
        tell(f"{arguments.lock}: keeps {len(kept)} of {len(hits)} kernels")
    return int(has_failed)


def _solutions(rows: list[Row], name: str) -> list[str]:
    return sorted({pick.solution for row in rows if row.definition == name for pick in row.picks()})


def _as_data(proof: Proof) -> dict[str, Any]:
    return {
        "outputs_agree": proof.outputs_agree,
        "verdict": proof.verdict,
        "speedup": proof.speedup and proof.speedup.factor,
        "interval": proof.speedup and [proof.speedup.low, proof.speedup.high],
        "step_ms": proof.times_ms and dict(zip(("without", "with"), proof.times_ms, strict=True)),
        "difference": proof.difference and finite(proof.difference.size),
        "tolerance": proof.tolerance,
    }


def _outputs(proof: Proof) -> str:
    if proof.difference is None:
        return "no outputs to compare; give --step a function that returns tensors"
    size, where = proof.difference
    if proof.outputs_agree is None and proof.outside_steps:
        names = ", ".join(proof.outside_steps)
        return f"the outputs say nothing of {names}, which ran in no step; name a wider --step"
    if proof.outputs_agree is None:
        return "the outputs can't be compared, as they differ from run to run without any kernel"
    amount = f"{size:.2g} of the norm, where {proof.tolerance:.2g} is allowed"
    if proof.outputs_agree:
        return f"the outputs agree, within {amount}"
    return f"the outputs differ: {where}" + (f", by {amount}" if finite(size) else "")


def _speed(proof: Proof) -> str:
    if not (speedup := proof.speedup):
        return "can't tell: the runs have no kind of step in common"
    return f"{proof.verdict}: {speedup.factor:.3f}x, from {speedup.low:.3f}x to {speedup.high:.3f}x"


def _lines(whole: Proof, each: dict[str, Proof], data: Any, has_failed: bool) -> Iterator[str]:
    yield _outputs(whole)
    if whole.outputs_agree is not False:
        yield _speed(whole)
    if whole.times_ms:
        yield "a step takes {} without the kernels, and {} with them".format(
            *map(format_time, whole.times_ms)
        )
        yield "peak memory is {:.1f} MB without them, and {:.1f} MB with them".format(
            *(size / 1e6 for size in data["peak_bytes"].values())
        )
    for kernel in data["kernels"]:
        name, solutions = kernel["definition"], ", ".join(kernel["solutions"])
        words = f"  {solutions} got {kernel['calls']} calls of {name}"
        if len(each) > 1:
            tell_of = _outputs if each[name].outputs_agree is False else _speed
            words += f"; alone, {tell_of(each[name])}"
        yield words
    if not data["kernels"]:
        yield 'no call got a kernel; "kernelgauge explain" and "kernelgauge apply" say why'
    elif has_failed:
        yield f"at fault: {', '.join(data['at_fault']) or 'no kernel by itself, only all together'}"

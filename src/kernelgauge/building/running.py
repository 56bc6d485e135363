"""Runs compilers, without a shell and within a time limit."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kernelgauge.building.blame import error_from
from kernelgauge.building.time_limit import TimeLimit
from kernelgauge.errors import UnavailableError

TIME_LIMIT_S = 600.0


def run(commands: Sequence[Sequence[str]], folder: Path, limit: TimeLimit) -> str:
    """Run the commands side by side, and return what they printed. The first's error goes first."""
    printed = []
    with contextlib.ExitStack() as stack:
        # Compilers leave their temporary files behind when they are killed.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
        environment = os.environ | {"LC_ALL": "C", "TMPDIR": Path(scratch).name}
        running = []
        for command in commands:
            # In memory, since on a full disk the compiler could not say that the disk is full.
            output = stack.enter_context(open(os.memfd_create("printed"), "rb"))  # noqa: PTH123
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            stack.callback(_kill_if_running, process)
            running.append((process, output))
        for process, output in running:
            try:
                status = limit.wait(process.pid, process.wait)
            except TimeoutError:
                if limit.was_stopped:
                    raise UnavailableError("a signal stopped the compiler; run it again") from None
                raise
            output.seek(0)
            printed.append(output.read(1 << 24).decode(errors="replace"))
            if status:
                raise error_from(printed[-1], status)
    return "".join(printed)


def _kill_if_running(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()

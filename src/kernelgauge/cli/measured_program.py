"""Runs a program to its end under measurement, for `prove`, `hotspots` and `trace --top`."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelgauge.cli.console import stop_as_on_ctrl_c
from kernelgauge.errors import InputError
from kernelgauge.runtime.config import Launch, Measuring, environment_for
from kernelgauge.runtime.measuring.log import Log, read_log

_LAST_LINES = 20


class ProgramFailed(InputError):
    pass


def require_program(program: Sequence[str]) -> None:
    if not shutil.which(name := program[0]):
        raise InputError(f'"{name}" is no program; write its command line, as in: -- python app.py')


@contextlib.contextmanager
def measured(
    program: Sequence[str], root: Path, launch: Launch, **settings: object
) -> Iterator[tuple[Log, Path]]:
    """The log of one run and the folder of its outputs, which lasts as long as the context."""
    stop_as_on_ctrl_c(signal.SIGTERM, signal.SIGHUP)
    with tempfile.TemporaryDirectory(prefix="kernelgauge-") as name:
        measuring = Measuring.model_validate({"folder": name, **settings})
        environment = environment_for(root, launch.model_copy(update={"measuring": measuring}))
        status = _run(program, environment, printed := Path(name, "printed"))
        if status:
            lines = printed.read_text(errors="replace").splitlines()[-_LAST_LINES:]
            how = f"with status {status}" if status > 0 else f"by signal {-status}"
            raise ProgramFailed(
                "\n".join([f"the program ended {how}; it must run to its end", *lines])
            )
        if (found := read_log(measuring.folder)) is None:
            raise InputError(
                f"the program made no call of {measuring.step} outside of compiled code; name the "
                "function that runs one step, as MODULE:NAME"
                if measuring.step
                else "the program called no torch.nn.Module and no compiled function; it must "
                "do so in a Python that has kernelgauge, and end without os._exit"
            )
        yield found


def _run(program: Sequence[str], environment: dict[str, str], printed: Path) -> int:
    """In a group of its own, so that an interrupt leaves none of its processes behind."""
    with printed.open("wb") as file:
        try:
            child = subprocess.Popen(
                program,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f'"{program[0]}" can\'t be run ({error.strerror})') from None
    try:
        return child.wait()
    except BaseException:
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        raise

"""`%%gpu_check`: a cell as a kernel, and its first line as the other arguments of `check`."""

import os
import re
import threading
from typing import Any

from kernelgauge.authoring import packing
from kernelgauge.checker.checker import Checker
from kernelgauge.checker.verdict import Verdict
from kernelgauge.errors import InputError

_EXAMPLE = "write, say, %%gpu_check reference, inputs=get_inputs"
_IDLE_S = 300
_FUNCTION = re.compile(r"^class (\w+)\([\w.]*\bFunction\)", re.MULTILINE)  # of torch.autograd


class CellChecker:
    """Stays warm from cell to cell, and gives the device's memory back once it has been idle."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._lock = shell, threading.Lock()
        self._checker: Checker | None = None
        self._started_in: object = None
        self._timer: threading.Timer | None = None

    def check(self, line: str, cell: str) -> Verdict:
        reference, settings = self._arguments(line)
        kernel = self._kernel(cell, settings)
        names = self._shell.user_ns
        if callable(reference) and "inputs" not in settings and "get_inputs" in names:
            settings = {"inputs": names["get_inputs"], "cases": names.get("CASES")} | settings
        if self._timer:
            self._timer.cancel()
        # Its processes keep the variables that they began with, such as TRITON_INTERPRET.
        surroundings = (dict(os.environ), os.getcwd())  # noqa: PTH109
        if surroundings != self._started_in:
            self._close()
        try:
            with self._lock:
                self._checker, self._started_in = self._checker or Checker(), surroundings
                return self._checker.check(kernel, reference, **settings)
        finally:
            self._timer = threading.Timer(_IDLE_S, self._close)
            self._timer.daemon = True
            self._timer.start()

    def _close(self) -> None:
        with self._lock:
            if self._checker:
                self._checker.close()
            self._checker = None

    def _arguments(self, line: str) -> tuple[Any, dict[str, Any]]:
        first, comma, rest = line.partition(",")
        if re.fullmatch(r"[\w./~-]+\.py", first.strip()):
            line = f"{first.strip()!r}{comma}{rest}"
        try:
            code = compile(f"(lambda *given, **named: (given, named))({line}\n)", "<line>", "eval")
        except SyntaxError as error:
            raise InputError(f"can't read {line!r}: {error.msg}; {_EXAMPLE}") from None
        given, settings = eval(code, self._shell.user_global_ns, self._shell.user_ns)
        references = [*given, *([settings.pop("reference")] if "reference" in settings else [])]
        if len(references) != 1:
            raise InputError(f"name one reference, and then any settings; {_EXAMPLE}")
        return references[0], settings

    def _kernel(self, cell: str, settings: dict[str, Any]) -> Any:
        """C++ and CUDA stay text. Python is run as any cell is, so its names stay defined."""
        if packing.suffix_of(cell) != ".py":
            return cell
        shell = self._shell
        source = shell.transform_cell(cell)
        file = shell.compile.cache(source)
        code = compile(shell.compile.ast_parse(source, file), file, "exec")
        named = settings.pop("entry", None)
        name = packing.entry_point({"cell.py": source}, "python", named).partition("::")[2]
        if not named and name not in code.co_names and len(found := _FUNCTION.findall(source)) == 1:
            name = found[0]
        # Otherwise a function of that name from an earlier cell would be checked in its place.
        if name not in code.co_names:
            raise InputError(f'the cell does not define "{name}"; define it, or give entry="NAME"')
        exec(code, shell.user_global_ns, shell.user_ns)
        if not callable(kernel := shell.user_ns.get(name)):
            raise InputError(f'"{name}" is no function; define it, or give entry="NAME"')
        return kernel

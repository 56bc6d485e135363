"""`%gpu_timeit`, `%%gpu_timeit`, `%%gpu_compare` and `%%gpu_check`.

A magic's line has flags, and after them code, which is kept to the letter.
"""

import ast
import functools
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    cell_magic,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from IPython.display import display

from kernelgauge.checker.verdict import Verdict
from kernelgauge.errors import InputError, KernelgaugeError
from kernelgauge.formats import Measurement
from kernelgauge.notebook.checking import CellChecker
from kernelgauge.notebook.html_output import comparison_html, measurement_html
from kernelgauge.timing.comparing import Comparison, compare_calls
from kernelgauge.timing.frameworks import gpu_of
from kernelgauge.timing.measuring import Method, call_of, measure_call
from kernelgauge.timing.sampling import Call

_VALUED = {
    "-n": "--n-repeat",
    "-w": "--n-warmup",
    **{name: name for name in ("--n-repeat", "--n-warmup", "--max-duration", "--cache", "--clock")},
}
# Anything else that begins with one dash is code, as in `-x`, unless a number follows: `-r 3`.
_FLAG = re.compile(
    r"\s*(--[a-z][\w-]*|-[oq]*[nw](?=[\d\s=$]|$)|-[oq]+(?=\s|$)|--(?=\s|$)|-[a-z]+(?=\s+\d))"
)
_VALUE = re.compile(r"(?:=|\s*)(\S+)")
_USAGE = "-n/--n-repeat, -w/--n-warmup, --max-duration, --cache, --clock, -o and -q"
_WARM_UPS_OF_A_COUNT = 10

_TIMEIT_SECONDS, _COMPARE_SECONDS = 0.5, 2.0
_KEPT = "__kernelgauge_value_{}__"


@dataclass(frozen=True)
class Request:
    method: Method
    returns: bool
    is_quiet: bool
    code: str


def parse_line(line: str, default_seconds: float, expand: Callable[[str], str] = str) -> Request:
    """`expand` fills in `$name` in a flag's value."""
    values: dict[str, str] = {}
    switches, at = "", 0
    while found := _FLAG.match(line, at):
        flag, at = found[1], found.end()
        if flag == "--":
            break
        if grouped := re.fullmatch("-([oq]*)([nw]?)", flag):  # as in `-qn 5`
            switches, flag = switches + grouped[1], f"-{grouped[2]}"
        if flag in _VALUED:
            if not (value := _VALUE.match(line, at)):
                raise InputError(f"{flag} needs a value")
            values[_VALUED[flag]], at = expand(value[1]), value.end()
        elif not grouped:
            raise InputError(f"{flag} is not a flag; the flags are {_USAGE}")
    method = _method(values, default_seconds)
    return Request(method, "o" in switches, "q" in switches, line[at:].strip())


def _method(values: dict[str, Any], default_seconds: float) -> Method:
    samples = _number(values, "--n-repeat", int, 1, "a whole number from 1")
    warm_ups = _number(values, "--n-warmup", int, 0, "a whole number from 0")
    seconds = _number(values, "--max-duration", float, math.ulp(0), "seconds above zero")
    if samples is not None:
        default_seconds = math.inf
        warm_ups = _WARM_UPS_OF_A_COUNT if warm_ups is None else warm_ups
    clock, cache = values.get("--clock", "auto"), values.get("--cache", "cold")
    return Method(clock, cache, seconds or default_seconds, samples, warm_ups)


def _number(
    values: dict[str, str], flag: str, kind: Callable[[str], Any], least: float, wanted: str
) -> Any:
    if flag not in values:
        return None
    try:
        number = kind(values[flag])
    except ValueError:
        number = math.nan
    if not number >= least:
        raise InputError(f"{flag} takes {wanted}, not {values[flag]}")
    return number


class _Source(NamedTuple):
    tree: ast.Module
    file: str
    """Under this name, tracebacks and Triton find the text."""


@magics_class
class GpuMagics(Magics):
    shell: Any

    @functools.cached_property
    def _checker(self) -> CellChecker:
        return CellChecker(self.shell)

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def gpu_timeit(
        self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None
    ) -> Measurement | None:
        """Time a statement, or a cell, on the GPU and on the host.

            %gpu_timeit [flags] statement
            %%gpu_timeit [flags] [untimed setup]

        -n, --n-repeat N   Make N timed calls. Default: until the median is known within 1%.
        -w, --n-warmup N   Make N untimed calls first. Default: 2, or 10 with -n.
        --max-duration S   Stop after S seconds. Default: 0.5, or no limit with -n.
        --cache cold|warm  Whether the GPU's L2 is evicted before each call. Default: cold.
        --clock NAME       auto, cupti, events or host.
        -o                 Return the measurement.
        -q                 Print nothing.
        """
        with _as_usage_error():
            request = parse_line(line, _TIMEIT_SECONDS, self.shell.var_expand)
            setup, timed = ("", request.code) if cell is None else (request.code, cell)
            parsed = self._parse(timed)
            if not parsed.tree.body:
                raise InputError("there is nothing to time; write, say, %gpu_timeit f(x)")
            namespace = self._set_up(setup, local_ns)
            gpu = _gpu_named_in([parsed], namespace)
            found = measure_call(call_of(_callable_of(*parsed, namespace)), gpu, request.method)
        _show(request, str(found), measurement_html(found))
        return found if request.returns else None

    @no_var_expand
    @needs_local_scope
    @cell_magic
    def gpu_compare(
        self, line: str, cell: str, local_ns: dict[str, Any] | None = None
    ) -> Comparison | None:
        """Time one statement per line, in turn, and compare each with the first.

            %%gpu_compare [flags] [untimed setup]

        The flags are those of %gpu_timeit, with 2 seconds by default. -o returns the comparison.
        """
        with _as_usage_error():
            request = parse_line(line, _COMPARE_SECONDS, self.shell.var_expand)
            lines = [(text.strip(), self._parse(text.strip())) for text in cell.splitlines()]
            lines = [(text, parsed) for text, parsed in lines if parsed.tree.body]
            if len(lines) < 2:
                raise InputError("write two or more statements to compare, one per line")
            namespace = self._set_up(request.code, local_ns)
            gpu = _gpu_named_in([parsed for _, parsed in lines], namespace)
            rivals: dict[str, Call] = {}
            for number, (text, parsed) in enumerate(lines, 1):
                name = f"{text}  # {number}" if text in rivals else text
                rivals[name] = call_of(_callable_of(*parsed, dict(namespace)))
            found = compare_calls(rivals, gpu, request.method)
        _show(request, str(found), comparison_html(found))
        return found if request.returns else None

    @no_var_expand
    @cell_magic
    def gpu_check(self, line: str, cell: str) -> Verdict | None:
        """Check the kernel that the cell defines against a reference, and time both.

            %%gpu_check [-o] [-q] reference[, inputs=function][, setting=value ...]

        The line has the arguments of kernelgauge.check after the kernel. A reference file's name
        needs no quotes. For a callable, inputs defaults to the notebook's get_inputs, and cases
        then to its CASES. -o returns the verdict, and -q prints nothing.
        """
        switches = re.match(r"(?:\s*-[oq]+(?=\s|$))*", line)
        assert switches is not None, "it matches an empty text too"
        with _as_usage_error():
            verdict = self._checker.check(line[switches.end() :].strip(), cell)
        if "q" not in switches[0]:
            display(verdict)  # type: ignore[no-untyped-call]
        return verdict if "o" in switches[0] else None

    def _parse(self, source: str) -> _Source:
        source = self.shell.transform_cell(source)
        file = self.shell.compile.cache(source)
        try:
            tree = self.shell.compile.ast_parse(source, file)
        except SyntaxError as error:
            raise InputError(
                f"can't read {(error.text or source).strip()!r}: {error.msg}; flags go before the "
                "code, and %%gpu_compare takes a whole statement per line"
            ) from None
        return _Source(self.shell.transform_ast(tree), file)

    def _set_up(self, setup: str, local_ns: dict[str, Any] | None) -> dict[str, Any]:
        """A copy of the user's names, so that what the timed code assigns stays inside it."""
        namespace = {**self.shell.user_global_ns, **self.shell.user_ns, **(local_ns or {})}
        tree, file = self._parse(setup)
        exec(compile(tree, file, "exec"), namespace)
        return namespace


def _gpu_named_in(sources: list[_Source], namespace: dict[str, Any]) -> int | None:
    nodes = (node for source in sources for node in ast.walk(source.tree))
    return gpu_of(namespace.get(node.id) for node in nodes if isinstance(node, ast.Name))


def _show(request: Request, text: str, html: str) -> None:
    if not request.is_quiet:
        display({"text/plain": text, "text/html": html}, raw=True)  # type: ignore[no-untyped-call]


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except KernelgaugeError as error:
        raise UsageError(str(error)) from None


def _callable_of(tree: ast.Module, file: str, namespace: dict[str, Any]) -> Callable[[], Any]:
    """Runs in `namespace`. Returns what it computed where the timer must wait for that."""
    if len(tree.body) == 1 and isinstance(only := tree.body[0], ast.Expr):
        expression = compile(ast.Expression(only.value), file, "eval")
        return functools.partial(eval, expression, namespace)
    if "jax" not in sys.modules:
        return functools.partial(exec, compile(tree, file, "exec"), namespace)
    tree = ast.fix_missing_locations(_KeepValues().visit(tree))
    code = compile(tree, file, "exec")
    named = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    assigned = {node.id for node in named if isinstance(node.ctx, ast.Store)}

    def run() -> list[Any]:
        exec(code, namespace)
        return [namespace.get(name) for name in assigned]

    return run


class _KeepValues(ast.NodeTransformer):
    """Gives a name to each value that would be dropped: JAX may not have computed it yet."""

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        name = ast.Name(_KEPT.format(f"{node.lineno}_{node.col_offset}"), ast.Store())
        return ast.copy_location(ast.Assign([name], node.value), node)

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_ClassDef = visit_AsyncFunctionDef = visit_FunctionDef

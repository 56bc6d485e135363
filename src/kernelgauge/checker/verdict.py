"""What `check` returns."""

import io
import statistics
from collections.abc import Sequence
from html import escape
from typing import Any

from rich.console import Console
from rich.text import Text

from kernelgauge.agents import verdicts
from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import Trace
from kernelgauge.report.output import plain, printable
from kernelgauge.report.run_table import is_implausible, label_of, render_one

_WIDTH = 200
# The classes keep MathJax from reading a dollar sign as mathematics.
_HTML = '<pre class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap">{}</pre>'
# These can be read on a light page and on a dark one.
_COLOURS = {"red": "#d64545", "green": "#2e9e52", "yellow": "#b8860b"}


class Verdict:
    """Whether a kernel is right, and how fast. It is true if the kernel passed."""

    def __init__(self, name: str, results: Sequence[Trace | Skip]) -> None:
        self._name, self._results = name, tuple(results)

    @property
    def traces(self) -> list[Trace]:
        """The result of each case that could be evaluated, in order."""
        return [result for result in self._results if isinstance(result, Trace)]

    @property
    def passed(self) -> bool:
        """Every case was evaluated, and none was rejected."""
        return self.reason is None

    @property
    def reason(self) -> str | None:
        """Why it did not pass, in a line: the first rejection, or else the first skip."""
        failures: list[Trace | Skip] = [t for t in self.traces if not t.is_successful()]
        for result in failures or [r for r in self._results if isinstance(r, Skip)]:
            if isinstance(result, Skip):
                words = f"not evaluated: {result.reason}"
            else:
                words = result.evaluation.log.partition("\n")[0] if result.evaluation else ""
            return f"{label_of(result.workload)}: {words}" if len(self._results) > 1 else words
        return None

    @property
    def speedup(self) -> float | None:
        """Over the reference, as the cases' geometric mean. None without a pass, without the
        reference's time, or for a time that the hardware does not allow.
        """
        evaluations = [trace.evaluation for trace in self.traces if trace.evaluation]
        if not self.passed or any(map(is_implausible, evaluations)):
            return None
        factors = [each.performance.speedup_factor for each in evaluations if each.performance]
        return statistics.geometric_mean(factors) if all(factors) else None

    @property
    def feedback(self) -> str:
        """A few lines for a person or a model: the verdict, and the times or what to fix."""
        return printable(verdicts.verdict(self._name, self._results, has_stubs=False))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """One line, as a failed `assert` shows it."""
        speedup = f"speedup={self.speedup:.2f}" if self.speedup else "speedup=None"
        return f"Verdict(passed={self.passed}, {speedup if self else f'reason={self.reason!r}'})"

    def __str__(self) -> str:
        return "\n".join(line.rstrip() for line in self._text().plain.splitlines())

    def __rich__(self) -> Text:
        return self._text()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        spans = []
        for words, style, _ in self._text().render(Console(file=io.StringIO())):
            rules = []
            if style and style.color and style.color.name in _COLOURS:
                rules.append(f"color:{_COLOURS[style.color.name]}")
            if style and (style.bold or style.dim):
                rules.append("font-weight:bold" if style.bold else "opacity:0.7")
            shown = escape(words)
            spans.append(f'<span style="{";".join(rules)}">{shown}</span>' if rules else shown)
        return _HTML.format("".join(spans))

    def _text(self) -> Text:
        """What the command `check` prints."""
        console, text = Console(file=io.StringIO(), width=_WIDTH, force_jupyter=False), plain("")
        for part in render_one(self._results):
            if isinstance(part, Text):
                text.append_text(part).append("\n")
            else:
                text.append_tokens((words, style) for words, style, _ in console.render(part))
        text.rstrip()
        return text

"""C++ source as tokens, with the user's own headers inlined, and tokens as source again."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

_TOKEN = re.compile(
    r"""
      (?P<newline>\n)
    | (?P<blank>[^\S\n]+ | //[^\n]* | /\*.*?\*/)
    | (?P<raw>(?:u8|[uUL])?R"(?P<fence>[^\s()\\]*)\(.*?\)(?P=fence)")
    | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'
    | \.?\d(?:[eEpP][+-]|'\w|[\w.])*
    | [\w$]+ | <<< | :: | -> | \#\# | \S
    """,
    re.VERBOSE | re.DOTALL,
)
_SPLICE = re.compile(r"\\[ \t]*\n")
# Their meaning depends on which file they are in, or on what else was compiled.
_POSITIONAL = {"__COUNTER__", "__has_include", "__BASE_FILE__", "__INCLUDE_LEVEL__", "include_next"}
_MOST_HEADERS = 64
OPENS_CONDITION = ("if", "ifdef", "ifndef")
CONTINUES_CONDITION = ("elif", "elifdef", "elifndef", "else", "endif")


class Declined(Exception):
    """The fast path can't vouch for this build. The message says why, for the result."""


class Token(NamedTuple):
    text: str
    file: str
    line: int
    is_spaced: bool = True
    """White space or a comment comes before it."""
    words: tuple["Token", ...] = ()
    """A directive is one token, "#", and these are what follows that."""

    @property
    def directive(self) -> str:
        return self.words[0].text if self.words else ""

    @property
    def header(self) -> str:
        """The name in an #include, and otherwise empty."""
        return spelled(self.words[1:])[1:-1] if self.directive == "include" else ""

    def replaced(self, text: str) -> "Token":
        """Any text, in this token's place."""
        return Token(text, self.file, self.line)


FindHeader = Callable[[Token], tuple[str, str] | None]
"""From an #include to the name and text of the user's file. None for a system header."""


def tokenize(text: str, file: str) -> list[Token]:
    pieces = _SPLICE.split(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
    text, splices = "".join(pieces) + "\n", [*itertools.accumulate(map(len, pieces[:-1]))]
    tokens: list[Token] = []
    on_line: list[Token] = []
    line, is_spaced = 1, True
    for match in _TOKEN.finditer(text):
        spliced = bisect.bisect_right(splices, match.start())
        if match["raw"] and bisect.bisect_left(splices, match.end()) > spliced:
            raise Declined("a line of a raw string ends in a backslash")
        if match["newline"]:
            if on_line and on_line[0].text == "#":
                on_line = [on_line[0]._replace(words=tuple(on_line[1:]))] if on_line[1:] else []
            tokens += on_line
            on_line = []
        elif not match["blank"]:
            on_line.append(Token(match[0], file, line + spliced, is_spaced))
        line += match[0].count("\n")
        is_spaced = bool(match["newline"] or match["blank"])
    return tokens


def with_headers(text: str, file: str, find: FindHeader) -> list[Token]:
    """The tokens of a file and of the user's headers, which is all that its object depends on."""
    numbers: dict[str, int] = {}

    def expand(text: str, chain: tuple[str, ...]) -> Iterator[Token]:
        if chain[-1] in chain[:-1] or len(numbers) > _MOST_HEADERS:
            raise Declined("its headers are too many, or include each other")
        tokens = tokenize(text, chain[-1])
        once = [token for token in tokens if spelled(token.words) == "pragma once"]
        number = numbers.setdefault(chain[-1], len(numbers))
        if once and once != tokens[:1] and not is_guard(tokens, 1):
            raise Declined("#pragma once is not at the top of its file")
        if once:
            guard = f"KERNELGAUGE_ONCE_{number}"
            start, end = (tokenize(t, "") for t in (f"#ifndef {guard}\n#define {guard}", "#endif"))
            tokens = [*start, *(token for token in tokens if token not in once), *end]
        for token in tokens:
            if token.directive == "include" and not re.match('[<"]', spelled(token.words[1:])):
                raise Declined("an #include names its file with a macro")
            if token.header and (found := find(token)):
                yield from expand(found[1], (*chain, found[0]))
            else:
                yield token

    tokens = list(expand(text, (file,)))
    if named := _POSITIONAL & names_in(tokens):
        raise Declined(f"it uses {min(named)}")
    if any(token.directive == "line" for token in tokens):
        raise Declined("it uses #line")
    return tokens


def is_guard(tokens: Sequence[Token], at: int) -> bool:
    """Whether this token is the #define of an include guard."""
    if not 0 < at < len(tokens):
        return False
    test, define = spelled(tokens[at - 1].words), spelled(tokens[at].words)
    return test.startswith("ifndef ") and define == test.replace("ifndef", "define", 1)


def flattened(tokens: Iterable[Token]) -> Iterator[Token]:
    """With each directive as its words, and without the names of headers."""
    for token in tokens:
        if not token.header:
            yield from token.words or (token,)


def names_in(tokens: Iterable[Token]) -> set[str]:
    return {token.text for token in flattened(tokens) if token.text.isidentifier()}


def spelled(tokens: Iterable[Token]) -> str:
    """On one line."""
    return "".join(f" {t.text}" if t.is_spaced else t.text for t in tokens).strip()


def render(tokens: Iterable[Token]) -> str:
    """Source in which each token is at its own file and line."""
    parts: list[str] = []
    file: str | None = None
    line = 0
    for token in tokens:
        if token.is_spaced and (token.file != file or token.line < line):
            file, line = token.file, token.line
            escaped = re.sub(r'["\\]', r"\\\g<0>", file).replace("\n", r"\n")
            parts.append(f'\n#line {line} "{escaped}"\n')
        elif token.is_spaced:
            parts.append("\n" * (token.line - line) or " ")
            line = token.line
        text = f"#{spelled(token.words)}\n" if token.words else token.text
        parts.append(text)
        line += text.count("\n")
        if token.directive in CONTINUES_CONDITION:  # a #line in a skipped branch had no effect
            file = None
    return "".join(parts) + "\n"


def renumbered(tokens: Iterable[Token]) -> tuple[list[Token], list[int]]:
    """The tokens on lines 1, 2, 3 and so on, and for each new line the old one."""
    moved: list[Token] = []
    old_lines, last = [0], None
    for token in tokens:
        if (token.file, token.line) != last:
            old_lines.append(token.line)
            last = token.file, token.line
        moved.append(token._replace(line=len(old_lines) - 1))
    return moved, old_lines

"""Cuts tokens into declarations, and reads from each what it declares. It resolves no names."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from kernelgauge.building.fast.tokens import (
    CONTINUES_CONDITION,
    OPENS_CONDITION,
    Declined,
    Token,
    names_in,
)

BRACKETS = {"(": ")", "[": "]", "{": "}"}
KERNEL_ATTRIBUTES = {"__launch_bounds__", "__cluster_dims__", "__maxnreg__", "__block_size__"}
_NOT_CALLS = KERNEL_ATTRIBUTES | {"__attribute__", "__align__", "alignas", "decltype", "noexcept"}
_CLASS_KEYS = {"struct", "class", "union", "enum"}
_NOT_FUNCTIONS = {"typedef", "using", "static_assert"}


@dataclass(eq=False)
class Declaration:
    tokens: list[Token]
    is_structure: bool = False
    """It is a directive, or the start or end of a namespace."""
    is_nested: bool = False
    """It is in a namespace."""
    head: list[str] = field(default_factory=list)
    """Its words before any initialiser or body, without what is in brackets of any kind."""
    names: list[str] = field(default_factory=list)
    """What it declares, and perhaps more. A kernel's name is the last."""
    is_function: bool = False
    body: int | None = None
    """Where a function's body starts, with any initialisers of members."""

    @property
    def is_class(self) -> bool:
        return not self.is_function and not _CLASS_KEYS.isdisjoint(self.head)


class Macros:
    """The macros that a source defines itself. All definitions of a name count at once."""

    def __init__(self, tokens: Iterable[Token]) -> None:
        self.bodies: dict[str, list[Token]] = {}
        for token in tokens:
            if token.directive == "define" and len(token.words) > 1:
                self.bodies.setdefault(token.words[1].text, []).extend(token.words[2:])

    def reach(self, words: Iterable[str]) -> set[str]:
        """The words, and all that they can expand to."""
        reached, pending = set(), list(words)
        while pending:
            if (word := pending.pop()) not in reached:
                reached.add(word)
                pending += (token.text for token in self.bodies.get(word, ()))
        return reached

    def expanded(self, tokens: Iterable[Token]) -> list[str]:
        """The words of code and of conditions, followed by those of the macros that they reach."""
        words: list[str] = []
        for token in tokens:
            if token.directive not in ("define", "undef", "include", "error", "warning"):
                words += (word.text for word in token.words or (token,))
        for name in sorted(self.reach(words) & self.bodies.keys()):
            words += [";", *(token.text for token in self.bodies[name])]
        return words


def closing(tokens: Sequence[Token], start: int) -> int:
    """Where the bracket at `start` ends. Each #if in it must leave the brackets as they were."""
    opened: list[int] = []
    conditions: list[int] = []
    for at in range(start, len(tokens)):
        token = tokens[at]
        if token.directive in OPENS_CONDITION:
            conditions.append(opened[-1])
        elif token.directive in CONTINUES_CONDITION:
            if conditions[-1:] != opened[-1:]:
                break
            if token.directive == "endif":
                conditions.pop()
        elif token.text in BRACKETS:
            opened.append(at)
        elif token.text in BRACKETS.values():
            if BRACKETS[tokens[opened.pop()].text] != token.text:
                break
            if not opened:
                if conditions:
                    break
                return at
    raise Declined(f"the brackets at {place(tokens[start])} do not pair up in each #if branch")


def place(token: Token) -> str:
    return f"{token.file.removeprefix('src/')}:{token.line}"


def declarations(tokens: Sequence[Token]) -> Iterator[Declaration]:
    """Those of a file, also in its namespaces, or of a class's body. They hold every token once."""
    at, scopes = 0, []
    while at < len(tokens):
        if length := _structure_length(tokens, at):
            found = Declaration(list(tokens[at : at + length]), is_structure=True)
            if found.tokens[-1].text == "{":
                scopes.append(found.tokens[0].text)
            elif found.tokens[-1].text == "}":
                del scopes[-1:]
        else:
            found = _declaration(tokens, at)
            found.is_nested = any(scope != "extern" for scope in scopes)
        at += len(found.tokens)
        yield found


def _structure_length(tokens: Sequence[Token], at: int) -> int:
    words = [token.text for token in tokens[at : at + 16]]
    if tokens[at].words or words[0] in ("}", ";"):
        return 1
    if words[0] in ("public", "private", "protected") and words[1:2] == [":"]:
        return 2
    if words[:3] == ["extern", '"C"', "{"]:
        return 3
    start = list(itertools.takewhile(lambda word: word.isidentifier() or word == "::", words))
    is_namespace = "namespace" in start[:2] and words[len(start) : len(start) + 1] == ["{"]
    return len(start) + 1 if is_namespace else 0


def _declaration(tokens: Sequence[Token], start: int) -> Declaration:
    found = Declaration([])
    at, angles, last_name, is_initialised = start, 0, "", False
    while at < len(tokens):
        word, before = tokens[at].text, tokens[at - 1].text if at > start else ""
        if tokens[at].words:
            raise Declined(f"the directive at {place(tokens[at])} is inside a declaration")
        if word in BRACKETS.values():
            if word != "}" or at == start:
                raise Declined(f"the bracket at {place(tokens[at])} closes nothing")
            break  # a macro's call, at the end of a namespace
        end = closing(tokens, at) if word in BRACKETS else at
        in_operator_name = "operator" in found.head and not found.is_function
        if word == ";":
            if not found.is_function and not is_initialised:
                found.names.append(last_name)
            at += 1
            break
        if is_initialised:
            is_initialised = word != ","
        elif word == "<" and before.isidentifier() and not in_operator_name:
            angles += 1
        elif angles:
            angles -= word == ">"
        elif word == "(" and before not in _NOT_CALLS and _NOT_FUNCTIONS.isdisjoint(found.head):
            if found.body is None:
                found.is_function = True
                found.names.append("operator" if in_operator_name else last_name)
            if found.head == [last_name] and last_name.startswith("TVM_FFI_DLL_EXPORT"):
                at = end + 1  # it needs no semicolon
                break
        elif word == ":" and found.is_function:
            found.body = found.body or at - start
        elif word == "{" and found.is_function:
            if found.body is None or before in (")", "}", "."):
                found.body = found.body or at - start
                at = end + 1
                break
        elif word in ("=", ",", "{", "[", ":", "(") and not (in_operator_name or found.is_function):
            found.names.append(last_name)
            is_initialised = word == "="
            if (word == "{" and "enum" in found.head) or (word == "(" and "typedef" in found.head):
                found.names += names_in(tokens[at:end])
        elif word not in BRACKETS:
            found.head.append(word)
            if word.isidentifier() and word not in _NOT_CALLS | {"final"}:
                last_name = word
        at = end + 1
    found.tokens = list(tokens[start:at])
    found.names = [name for name in found.names if name]
    return found

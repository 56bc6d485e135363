"""Writes CUDA's launches as C++, for the host half."""

from collections.abc import Iterable

from kernelgauge.building.fast.declarations import BRACKETS, closing, place
from kernelgauge.building.fast.tokens import Declined, Token, spelled


def with_plain_launches(tokens: Iterable[Token]) -> list[Token]:
    """`k<<<c>>>(a)` becomes `Launch{c} ? (void)0 : k(a)`, which is what nvcc makes of it.

    Unlike parentheses, braces leave the commas in sight of any macro around the launch.
    """
    done: list[Token] = []
    pending = list(tokens)
    at = 0
    while at < len(pending):
        token = pending[at]
        if token.directive == "define":
            token = token._replace(words=tuple(with_plain_launches(token.words)))
        if token.text != "<<<":
            done.append(token)
            at += 1
            continue
        start, end = _callee_start(done), at
        while [t.text for t in pending[end : end + 4]] != [">", ">", ">", "("]:
            if end == len(pending) or start is None:
                raise Declined(f"the launch at {place(token)} is of an unusual form")
            end = (closing(pending, end) if pending[end].text in BRACKETS else end) + 1
        callee = spelled(done[start:])
        done[start:] = [token.replaced("kernelgauge::Launch{"), *pending[at + 1 : end]]
        done.append(pending[end].replaced(f"}} ? (void)0 : {callee}"))
        at = end + 3
    return done


def _callee_start(tokens: list[Token]) -> int | None:
    """Where the name at the end of the tokens starts, with its namespace and template arguments."""
    at, angles, brackets = len(tokens) - 1, 0, 0
    while at >= 0 and (angles or tokens[at].text == ">"):
        word = tokens[at].text
        brackets += (word == ")") - (word == "(")
        if not brackets:
            angles += (word == ">") - (word == "<")
        at -= 1
    if at < 0 or not tokens[at].text.isidentifier():
        return None
    while at and tokens[at - 1].text in ("::", "##"):
        is_name = at > 1 and tokens[at - 2].text.isidentifier()
        at -= 2 if is_name and tokens[at - 2].text not in ("else", "return", "do") else 1
    return None if at and tokens[at - 1].text in (".", "->") else at

"""Evaluates axis expressions and constraints by walking their syntax. No code of theirs runs."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kernelgauge.errors import InputError

_LONGEST = 1000
_LARGEST = 2**64
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_UNARY: dict[type, Callable[[Any], Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (abs, all, any, int, len, max, min, sum)
}
_METHODS = ("all", "any", "item", "max", "min", "sum")


@dataclass(frozen=True)
class Operand:
    """An input tensor in a constraint. `read` gives its values as a numpy array, if recorded."""

    shape: tuple[int, ...]
    read: Callable[[], Any] | None = None


class NoValue(InputError):
    """The expression needs a tensor's values, and those are not recorded."""


@functools.lru_cache(maxsize=4096)
def syntax_of(source: str) -> ast.expr:
    if len(source) > _LONGEST:
        raise InputError(f"is longer than {_LONGEST} characters; shorten it")
    try:
        return ast.parse(source.strip(), mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise InputError(f"is not valid Python: {getattr(error, 'msg', error)}; fix it") from None
    except (RecursionError, MemoryError):
        raise InputError("is nested too deeply; simplify it") from None


def names_in_arithmetic(source: str) -> set[str]:
    """The names in an expression. Raises InputError unless it is only numbers and arithmetic."""
    allowed = (ast.BinOp, ast.UnaryOp, ast.USub, ast.UAdd, ast.Name, ast.Load, *_ARITHMETIC)
    nodes = list(ast.walk(syntax_of(source)))
    for node in nodes:
        is_number = isinstance(node, ast.Constant) and type(node.value) in (int, float)
        if not (is_number or isinstance(node, allowed)):
            raise InputError(f'"{source}" is not arithmetic; use numbers, axes and + - * / // % **')
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def value_of(source: str, names: Mapping[str, Any]) -> Any:
    """Raises InputError for anything but arithmetic, comparisons, indexing and reductions."""
    try:
        return _read(syntax_of(source), names)
    except InputError:
        raise
    except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f'"{source}" has no value ({error}); fix it') from None


def _read(node: ast.expr, names: Mapping[str, Any]) -> Any:
    value = _walk(node, names)
    if not isinstance(value, Operand):
        return value
    if value.read is None:
        raise NoValue(f"{ast.unparse(node)} is not recorded")
    return value.read()


def _walk(node: ast.expr, names: Mapping[str, Any]) -> Any:
    read = functools.partial(_read, names=names)
    match node:
        case ast.Constant(value=bool() | int() | float() as number):
            return number
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.Name(id=name):
            raise InputError(f'"{name}" has no value; name an axis or an input')
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(read, items))
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _UNARY:
            return _UNARY[type(sign)](read(operand))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _ARITHMETIC:
            return _calculate(type(sign), read(left), read(right))
        case ast.BoolOp(op=word, values=parts):
            return (all if isinstance(word, ast.And) else any)(map(read, parts))
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            return read(body if read(test) else otherwise)
        case ast.Compare(ops=signs) if all(type(sign) in _COMPARISONS for sign in signs):
            sides = [read(side) for side in (node.left, *node.comparators)]
            answers = (_COMPARISONS[type(s)](*sides[i : i + 2]) for i, s in enumerate(signs))
            return functools.reduce(operator.and_, answers)
        case ast.Attribute(value=owner, attr="shape"):
            return _shape(owner, names)
        case ast.Subscript(value=owner, slice=index):
            return read(owner)[read(index)]
        case ast.Slice(lower=start, upper=stop, step=step):
            return slice(*(part and read(part) for part in (start, stop, step)))
        case ast.Call(func=ast.Name(id="len"), args=[owner], keywords=[]):
            return _shape(owner, names)[0]
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(read, arguments))
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=[]) if name in _METHODS:
            value = read(owner)
            return getattr(value, name)() if hasattr(value, name) else value
    raise InputError(f'"{ast.unparse(node)}" is not arithmetic, a comparison or an index; drop it')


def _shape(node: ast.expr, names: Mapping[str, Any]) -> tuple[int, ...]:
    value = _walk(node, names)
    return tuple(value.shape) if hasattr(value, "shape") else (len(value),)


def _calculate(sign: type, left: Any, right: Any) -> Any:
    if isinstance(left, tuple) or isinstance(right, tuple):
        raise TypeError("a tuple is no number")
    if sign is ast.Pow and abs(right) > 64 and abs(left) > 1:
        raise OverflowError("the power is too large")
    result = _ARITHMETIC[sign](left, right)
    if isinstance(result, int) and abs(result) > _LARGEST:
        raise OverflowError("a number is too large")
    return result

"""A user's statements as a callable, compiled once."""

import ast
import functools
import sys
from collections.abc import Callable
from typing import Any

_KEPT = "__kernelgauge_value_{}__"


def callable_of(tree: ast.Module, file: str, namespace: dict[str, Any]) -> Callable[[], Any]:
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

"""Finds what Python does in a `when` block whatever its condition, since tracing always enters it.

A context manager cannot see a jump or an assignment, so the block's source is read.
"""

import ast
import functools
import itertools
import linecache
from collections.abc import Iterator
from types import FrameType


def mistake_in(frame: FrameType) -> str | None:
    """Describes one in the `with` statement that the frame is entering, if it has a source file."""
    linecache.checkcache(frame.f_code.co_filename)  # The module may have been reloaded.
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    block, later = _blocks(source).get(frame.f_lineno, (None, []))
    if block is None:
        return None
    if line := next(_jumps(block, is_in_loop=False), None):
        return (
            f"`return`, `break` and `continue` cannot leave a `when` block, as line {line} does; "
            "put what they would skip under the opposite condition"
        )
    for name in sorted(_assigned(block) & frame.f_locals.keys()):
        if _is_read_first(name, later):
            return (
                f"`{name}` is assigned in a `when` block and read after it; "
                "use `lang.where`, or carry it out in a `Variable`"
            )
    return None


@functools.lru_cache(maxsize=8)
def _blocks(source: str) -> dict[int, tuple[ast.With, list[ast.stmt]]]:
    """By each line of its head, a `with` statement and the statements that follow it."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    bodies = (x for node in ast.walk(tree) for _, x in ast.iter_fields(node) if type(x) is list)
    return {
        line: (node, body[place + 1 :])
        for body in bodies
        for place, node in enumerate(body)
        if isinstance(node, ast.With)
        for line in range(node.lineno, (node.items[-1].context_expr.end_lineno or 0) + 1)
    }


def _jumps(parent: ast.AST, is_in_loop: bool) -> Iterator[int]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            if isinstance(node, ast.Return) or not is_in_loop:
                yield node.lineno
        elif not isinstance(node, ast.FunctionDef):
            yield from _jumps(node, is_in_loop or isinstance(node, ast.For | ast.While))


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, use)}


def _assigned(block: ast.With) -> set[str]:
    assignments = (x for x in ast.walk(block) if isinstance(x, ast.Assign | ast.AugAssign))
    return set(itertools.chain.from_iterable(_names(x, ast.Store) for x in assignments))


def _is_read_first(name: str, statements: list[ast.stmt]) -> bool:
    """A statement that may assign the name ends the search, so a right kernel is not refused."""
    for statement in statements:
        if name in _names(statement, ast.Store):
            return isinstance(statement, ast.AugAssign)
        if name in _names(statement, ast.Load):
            return True
    return False

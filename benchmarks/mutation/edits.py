"""The small changes that can be made to one expression."""

import ast
import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)

OPERATORS: dict[type[ast.AST], tuple[type[Any], ...]] = {
    ast.Add: (ast.Sub, ast.Mult),
    ast.Sub: (ast.Add,),
    ast.Mult: (ast.Div, ast.Add),
    ast.Div: (ast.Mult,),
    ast.FloorDiv: (ast.Mult, ast.Mod),
    ast.Mod: (ast.FloorDiv,),
    ast.Pow: (ast.Mult,),
    ast.MatMult: (ast.Mult,),
    ast.BitXor: (ast.BitOr,),
    ast.BitAnd: (ast.BitOr,),
    ast.BitOr: (ast.BitAnd,),
    ast.And: (ast.Or,),
    ast.Or: (ast.And,),
    ast.Lt: (ast.LtE, ast.Gt),
    ast.LtE: (ast.Lt, ast.GtE),
    ast.Gt: (ast.GtE, ast.Lt),
    ast.GtE: (ast.Gt, ast.LtE, ast.Eq),
    ast.Eq: (ast.NotEq,),
    ast.NotEq: (ast.Eq,),
}
COMMUTATIVE = (ast.Add, ast.Mult, ast.BitAnd, ast.BitOr, ast.BitXor)
SIBLINGS = {
    "xp.sum": "xp.max",
    "xp.max": "xp.sum",
    "xp.exp": "xp.expm1",
    "xp.expm1": "xp.exp",
    "xp.erf": "xp.tanh",
    "xp.tanh": "xp.erf",
    "xp.log1p": "xp.log",
    "xp.any": "xp.all",
    "xp.tril": "xp.triu",
    "xp.minimum": "xp.maximum",
    "max": "min",
    "min": "max",
    "math.inf": "1e4",
    "math.nan": "0.0",
    "xp.int64": "'int32'",
    "'e4m3'": "'e5m2'",
    "'e5m2'": "'e4m3'",
    "'bottom_right'": "'top_left'",
    "True": "False",
    "False": "True",
}
MARKERS = {
    **dict.fromkeys(("xp.stored", "xp.slack", "xp.exponents", "xp.exact", "xp.cleared"), 0),
    "xp.chosen": 1,
}
"""They set the tolerance, and a kernel under test gets this one of their arguments unchanged."""
TOLERANCES_ONLY = (
    *("lse_roundings", "allows", "may_differ"),
    *("may_exclude", "may_hold", "_are_enough_without", "_last"),
)
"""Functions that only the markers use."""
CONTEXT = ("xp", "xp.shape", "shape", "maps")
"""Arguments that hold no data."""


def parts(node: ast.AST) -> list[ast.AST]:
    """The children of `node` that bear on what a kernel computes."""
    match node:
        case ast.FunctionDef():
            return [] if node.name in TOLERANCES_ONLY else [*node.body]
        case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
            return [value]
        case ast.Call() if _text(node.func) in MARKERS:
            return [node.args[MARKERS[_text(node.func)]]]
        case ast.keyword(arg="strict" | "device"):
            return []
    return [] if number(node) is not None else list(ast.iter_child_nodes(node))


def edits(node: ast.AST, parent: ast.AST, root: ast.AST) -> Iterator[ast.expr]:
    """Each expression that may stand in for `node`, in the function or assignment `root`."""
    if not isinstance(node, ast.expr):
        return
    if is_condition(node, parent):
        is_array = isinstance(parent, ast.Call)
        yield ast.UnaryOp(ast.Invert() if is_array else ast.Not(), node)
        yield from map(ast.Constant, (True, False))
    if sibling := SIBLINGS.get(ast.unparse(node)):
        yield _parsed(sibling)
    if (value := number(node)) is not None:
        yield from (_parsed(repr(other)) for other in _near(value))
        return
    match node:
        case ast.Name(id=name, ctx=ast.Load()):
            pairs = [pair for pair in _lookalikes(root) if name in pair and "_" not in pair]
            yield from (_parsed(second if name == first else first) for first, second in pairs)
        case ast.BinOp():
            yield from (_with(node, op=op()) for op in OPERATORS[type(node.op)])
            yield from (node.left, node.right)
            if not isinstance(node.op, COMMUTATIVE):
                yield _with(node, left=node.right, right=node.left)
        case ast.BoolOp():
            yield from (_with(node, op=op()) for op in OPERATORS[type(node.op)])
            yield from node.values
        case ast.Compare(ops=[old]):
            yield from (_with(node, ops=[op()]) for op in OPERATORS.get(type(old), ()))
        case ast.UnaryOp():
            yield node.operand
        case ast.Tuple() | ast.List() if isinstance(node.ctx, ast.Load):
            yield from (_with(node, elts=items) for items in _swaps(node.elts))
        case ast.Call() if _text(node.func) not in MARKERS:
            yield from [a for a in node.args if _is_data(a)][:1]
            if _text(node.func) != "xp.where":  # Its condition is negated instead.
                yield from (_with(node, args=args) for args in _swaps(node.args))


def number(node: ast.AST) -> float | None:
    """The value of a numeric literal, with its sign."""
    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
    return None


def _near(value: float) -> tuple[float, ...]:
    if isinstance(value, int):
        return value + 1, value - 1
    return (value + 1, float(f"{value * 1.01:.6g}")) if value else (1.0, 1e-3)


def _lookalikes(root: ast.AST) -> Iterator[tuple[str, str]]:
    """Neighbours that are easily mixed up: parameters of one type, or names unpacked together."""
    for node in ast.walk(root):
        match node:
            case ast.arguments():
                for a, b in itertools.pairwise([*node.args, *node.kwonlyargs]):
                    if a.annotation and b.annotation and _text(a.annotation) == _text(b.annotation):
                        yield a.arg, b.arg
            case ast.Tuple(ctx=ast.Store()):
                yield from itertools.pairwise(n.id for n in node.elts if isinstance(n, ast.Name))


def is_condition(node: ast.AST, parent: ast.AST) -> bool:
    match parent:
        case ast.If() | ast.IfExp():
            return node is parent.test
        case ast.Call() if _text(parent.func) == "xp.where":
            return node is parent.args[0]
    return False


def _swaps(items: list[ast.expr]) -> Iterator[list[ast.expr]]:
    """`items` with two neighbours exchanged."""
    for at, (first, second) in enumerate(itertools.pairwise(items)):
        if _is_data(first) and _is_data(second):
            yield [*items[:at], second, first, *items[at + 2 :]]


def _is_data(node: ast.expr) -> bool:
    is_word = isinstance(node, ast.Constant) and isinstance(node.value, str)
    is_many = isinstance(node, ast.Starred | ast.GeneratorExp)
    return not (is_word or is_many or _text(node) in CONTEXT)


def _text(node: ast.expr) -> str:
    return re.sub(r"^self\.(_(?=xp))?", "", ast.unparse(node))


def _parsed(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _with(node: Node, **fields: Any) -> Node:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed

"""Python that means one thing to Triton's compiler and another to its interpreter."""

import ast
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import interpreter_builder

from opspec_conformance._interpreter.handles import handle_of, tensor_of

_NAME = "_as_compiled"


def mend() -> None:
    # The interpreter does this at every call of a function. That takes most of its time, and
    # misses a name that was bound on import, as in `exp = tl.exp`.
    for function in (tl.zeros.fn, _uses_the_language):
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    tl.tensor.__index__ = lambda x: int(x.handle.data.item())  # 3.6's fails on NumPy 2.4.
    # It triples the work on integers, for assertions that only a debug build makes.
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    interpreter_builder.options = options
    setattr(interpreter, _NAME, _AsCompiled)  # Kernels see the interpreter's own names.
    interpreter.FunctionRewriter.ast_transformer = _Transformer()


def _uses_the_language() -> None:
    """The interpreter patches those of Triton's modules that a function's own module imports."""


class _Transformer(ast.NodeTransformer):
    def visit_Module(self, node: ast.Module) -> ast.AST:
        return interpreter.ASTTransformer().visit(self.generic_visit(node))

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        match node.iter:
            case ast.Call(ast.Name("range") | ast.Attribute(attr="range")):
                node.iter = _call("range", *node.iter.args, keywords=node.iter.keywords)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node.func:
            case ast.Name("min" | "max") if not node.keywords:
                return _call("extreme", node.func, *node.args)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = (ast.Lambda(nothing, value) for value in node.values)
        return _call("logical", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("negated", node.operand) if isinstance(node.op, ast.Not) else node


def _call(name: str, *args: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.Call:
    function = ast.Attribute(ast.Name(_NAME, ast.Load()), name, ast.Load())
    return ast.Call(function, list(args), keywords or [])


class _AsCompiled:
    @staticmethod
    def range(*bounds: Any, **options: Any) -> Iterator[Any]:
        """The variable of a loop is a tensor, as wide as its widest bound."""
        is_wide = any(isinstance(x, tl.tensor) and x.dtype.int_bitwidth > 32 for x in bounds)
        for index in tl.range(*bounds, **options):
            dtype = tl.int64 if is_wide or abs(index) >= 2**31 else tl.int32
            yield tensor_of(handle_of(np.array([index]), dtype), is_scalar=True)

    @staticmethod
    def extreme(function: Callable[..., Any], *operands: Any) -> Any:
        """On tensors, `min` and `max` are elementwise."""
        if function in (min, max) and any(isinstance(x, tl.tensor) for x in operands):
            return functools.reduce(tl.minimum if function is min else tl.maximum, operands)
        return function(*operands)

    @staticmethod
    def logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
        """On tensors, `and` and `or` are elementwise. Only a constant cuts them short."""
        tensors = []
        for operand in operands:
            value = operand()
            if isinstance(value, tl.tensor):
                tensors.append(value)
            elif bool(value) != is_and:
                return value
        join = tl.tensor.logical_and if is_and else tl.tensor.logical_or
        return functools.reduce(join, tensors) if tensors else value

    @staticmethod
    def negated(x: Any) -> Any:
        return x == 0 if isinstance(x, tl.tensor) else not x

"""Every mutant of the code that the references and their gradients reach."""

import ast
import collections
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from edits import TOLERANCES_ONLY, edits, is_condition, parts

from opspec import Contract
from opspec._contracts.primitives import ReferenceNamespace

OWN_FUNCTIONS = ("shift", "fp8", "quotient", "recur", "unit_inverse", "rows", "largest")
"""Those of `xp` that opspec defines. It also has `kept`, whose bits no contract fixes."""

Replacement = CodeType | float | tuple[float, ...]


class Definition(NamedTuple):
    """A function, a method or a constant: a float or a table of them."""

    module: ModuleType
    owner: Any
    name: str

    @property
    def value(self) -> Any:
        return getattr(self.owner, self.name)

    @property
    def stem(self) -> str:
        return self.module.__name__.rpartition(".")[2]

    @property
    def label(self) -> str:
        if self.owner is ReferenceNamespace:
            return f"xp.{self.name}"
        place = self.owner.__name__ if isinstance(self.owner, type) else None
        return ".".join(filter(None, (self.stem, place, self.name)))


@dataclass(frozen=True, eq=False)
class Mutant:
    name: str
    """Its definition and its change. Edits elsewhere in the file leave this as it is."""
    definition: Definition
    replacement: Replacement
    lines: frozenset[tuple[str, int]]
    """The statement that must run for it to matter. A constant has none."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Every caller sees the change, so tolerances must be derived outside this block."""
        _, holder, name = self.definition
        if isinstance(self.replacement, CodeType):
            holder, name = self.definition.value, "__code__"
        original = getattr(holder, name)
        setattr(holder, name, self.replacement)
        try:
            yield
        finally:
            setattr(holder, name, original)


@functools.cache
def reached_by(contract: Contract) -> list[Definition]:
    """The reference, the gradient, and all that they use in turn."""
    found = [_definition(f) for f in (contract.reference, contract.gradient) if f]
    for definition in found:
        if isinstance(definition.value, FunctionType):
            found += [used for used in dict.fromkeys(_used_by(definition)) if used not in found]
    return found


def mutants_of(definition: Definition) -> Iterator[Mutant]:
    root, filename = _source(definition), inspect.getfile(definition.module)
    is_function = isinstance(root, ast.FunctionDef)
    sources, names = {ast.unparse(root)}, collections.Counter[str]()
    for *ancestors, node in _live_paths(root):
        statement = [a for a in ancestors if isinstance(a, ast.stmt)][-1]
        span = range(statement.lineno, (statement.end_lineno or 0) + 1) if is_function else ()
        if is_condition(node, ancestors[-1]):
            shown, before = node, f"if {ast.unparse(node)}"
        else:
            before = ast.unparse(shown := _with_context(node, ancestors))
        for edit in edits(node, ancestors[-1], root):
            source = ast.unparse(_replaced(root, node, edit))
            if source in sources:
                continue
            sources.add(source)
            try:
                replacement = _compiled(source, definition)
            except (ArithmeticError, TypeError):  # A constant that would stop the import.
                continue
            change = f"{before} -> {ast.unparse(_replaced(shown, node, edit))}"
            names[change] += 1
            repeat = f" #{names[change]}" if names[change] > 1 else ""
            name = f"{definition.label}: {change}{repeat}"
            lines = frozenset((filename, line) for line in span)
            yield Mutant(name, definition, replacement, lines)


def _definition(function: Callable[..., Any]) -> Definition:
    module = inspect.getmodule(function)
    assert module is not None
    class_name, _, name = function.__qualname__.rpartition(".")
    return Definition(module, getattr(module, class_name) if class_name else module, name)


def _used_by(definition: Definition) -> Iterator[Definition]:
    module = definition.module
    owner: Any
    for *_, node in _live_paths(_source(definition)):
        match node:
            case ast.Name(id=name):
                owner = module
            case ast.Attribute(value=ast.Name(id="xp"), attr=name) if name in OWN_FUNCTIONS:
                yield _definition(getattr(ReferenceNamespace, name))
                continue
            case ast.Attribute(value=ast.Name(id=holder), attr=name):
                owner = vars(module).get(holder)
            case _:
                continue
        value = getattr(owner, name, None)
        if _is_constant(value) and getattr(owner, "__package__", None) == "opspec.ops":
            yield Definition(owner, owner, name)
        for member in vars(value).values() if isinstance(value, type) else [value]:
            if isinstance(member, FunctionType) and member.__module__.startswith("opspec.ops."):
                yield from [] if member.__name__ in TOLERANCES_ONLY else [_definition(member)]


def _is_constant(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, tuple) and value else value, float)


@functools.cache
def _source(definition: Definition) -> ast.stmt:
    def named(statements: list[ast.stmt], name: str) -> Any:
        return next(
            s
            for s in statements
            if name == (ast.unparse(s.targets[0]) if isinstance(s, ast.Assign) else _name(s))
        )

    body = ast.parse(inspect.getsource(definition.module)).body
    if isinstance(definition.owner, type):
        body = named(body, definition.owner.__name__).body
    return named(body, definition.name)


def _name(statement: ast.stmt) -> str | None:
    return statement.name if isinstance(statement, ast.FunctionDef | ast.ClassDef) else None


def _paths(path: list[ast.AST]) -> Iterator[list[ast.AST]]:
    """The path to each node below the last one of `path`."""
    for child in parts(path[-1]):
        yield [*path, child]
        yield from _paths([*path, child])


def _live_paths(root: ast.AST) -> list[list[ast.AST]]:
    """Without those into the value of a variable that only the markers read."""
    paths = [(path, _assigned(path)) for path in _paths([root])]
    read = {
        node.id
        for (*_, node), name in paths
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id != name
    }
    return [path for path, name in paths if name is None or name in read]


def _assigned(path: list[ast.AST]) -> str | None:
    """The local variable whose value the path leads into, if it is one alone."""
    for node in path[1:]:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]):
                return name
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                for target, value in zip(targets, values, strict=False):
                    if value in path and isinstance(target, ast.Name):
                        return target.id
    return None


def _with_context(node: ast.AST, ancestors: list[ast.AST]) -> ast.AST:
    """`node`, or enough around it to tell which one it is."""
    for ancestor in reversed(ancestors):
        is_phrase = isinstance(node, ast.expr) and not isinstance(node, ast.Name)
        if (is_phrase and len(ast.unparse(node)) >= 10) or isinstance(ancestor, ast.stmt):
            break
        node = ancestor
    return node


def _replaced(tree: Any, old: ast.AST, new: ast.AST) -> Any:
    if tree is old:
        return new
    if isinstance(tree, list):
        return [_replaced(item, old, new) for item in tree]
    if not isinstance(tree, ast.AST):
        return tree
    fields = {name: _replaced(value, old, new) for name, value in ast.iter_fields(tree)}
    return ast.copy_location(type(tree)(**fields), tree)


def _compiled(source: str, definition: Definition) -> Replacement:
    scope = dict(vars(definition.module))
    exec(source, scope)
    value = scope[definition.name]
    return value.__code__ if isinstance(value, FunctionType) else value

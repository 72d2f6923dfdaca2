"""The two files of `--against`, written as KernelBench's are, with some constants overridden."""

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

from opspec._base.suggestions import nearest
from opspec_conformance._runner import modules, user_file


class Source(NamedTuple):
    """`FILE.py:NAME`, or a folder of such files."""

    path: Path
    name: str

    @classmethod
    def parse(cls, text: str, default_name: str) -> Self:
        path, _, name = text.rpartition(":")
        source = (
            cls(Path(path), name) if path and name.isidentifier() else cls(Path(text), default_name)
        )
        if not (source.path.is_dir() or (source.path.is_file() and source.path.suffix == ".py")):
            raise ValueError(
                f"{text}: there is no Python file or folder {source.path}. Check the path."
            )
        return source

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"

    def files(self) -> list[Self]:
        paths = sorted(self.path.rglob("*.py")) if self.path.is_dir() else [self.path]
        return [self._replace(path=path) for path in paths]

    def load(self, constants: Mapping[str, Any]) -> ModuleType:
        """Run the file. Those of `constants` that it sets get their new values at once."""
        tree, body = modules.parsed(self.path), []
        for statement in tree.body:
            body.append(statement)
            for name in _assigned(statement) & constants.keys():
                override = ast.parse(f"{name} = {constants[name]!r}").body[0]
                body.append(ast.increment_lineno(override, statement.lineno - 1))
        tree.body = body
        return modules.executed(self.path.resolve(), tree)

    def instance(self, module: ModuleType, arguments: Sequence[Any], in_eval_mode: bool) -> Any:
        """The function or module that it names. A class is built from `arguments`."""
        if not callable(found := getattr(module, self.name, None)):
            own = [name for name, value in vars(module).items() if user_file.is_own(value, module)]
            raise ValueError(f"{self.path}: {nearest('function or class', self.name, own)}")
        function = found(*arguments) if isinstance(found, type) else found
        if in_eval_mode and hasattr(function, "eval"):
            function.eval()
        return function


def constants_in(path: Path) -> dict[str, Any]:
    """The names that the file sets at its top level, with the value of each that is a literal."""
    found: dict[str, Any] = {}
    for statement in modules.parsed(path).body:
        found |= dict.fromkeys(_assigned(statement))
        for target in _targets(statement):
            value = getattr(statement, "value", None)
            pairs: Any = [(target, value)]
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                pairs = zip(target.elts, value.elts, strict=False)
            found |= {name.id: _literal(x) for name, x in pairs if isinstance(name, ast.Name)}
    return found


def parse_settings(settings: Sequence[str]) -> dict[str, Any]:
    constants = {}
    for setting in settings:
        name, _, text = setting.partition("=")
        try:
            constants[name.strip()] = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError):
            raise ValueError(
                f"--set {setting}: expected NAME=VALUE with a Python literal, as in batch_size=4 "
                "or \"mode='max'\"."
            ) from None
    return constants


def _targets(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, ast.AnnAssign):
        return [statement.target]
    return statement.targets if isinstance(statement, ast.Assign) else []


def _assigned(statement: ast.stmt) -> set[str]:
    nodes = (node for target in _targets(statement) for node in ast.walk(target))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


def _literal(node: ast.expr | None) -> Any:
    """Its value if it is made of numbers and arithmetic alone, as `4 * 1024` is."""
    plain = (ast.Constant, ast.Tuple, ast.List, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)
    if node is None or not all(isinstance(part, (*plain, ast.Load)) for part in ast.walk(node)):
        return None
    return eval(compile(ast.Expression(node), "<constant>", "eval"))

"""`opspec/_signatures.pyi`, which gives `opspec.get` a type for each operator."""

import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "opspec"
STUB = PACKAGE / "_signatures.pyi"
OPTIONS = '*, backend: str | None = None, precision: Precision = "strict"'
HEADER = """\
# Written by `make generated` from the contracts. Do not edit.

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, overload

from opspec._kernel import Precision
from opspec._trees import Array
from opspec._weights import CompositionalWeights, MhaWeights
"""


def stub() -> str:
    imports, protocols, overloads = [], [], []
    for path in sorted((PACKAGE / "ops").glob("[!_]*.py")):
        op, module = path.stem, ast.parse(path.read_text(encoding="utf-8"))
        reference = next(n for n in module.body if isinstance(n, ast.FunctionDef) and n.name == op)
        reference.args.args[0] = ast.arg("self")
        used = {node.id for node in ast.walk(reference.args) if isinstance(node, ast.Name)}
        if types := sorted(used & defined_in(module)):
            imports.append(f"from opspec.ops.{op} import {', '.join(types)}")
        protocol = "_" + op.title().replace("_", "")
        protocols.append(f"class {protocol}(Protocol):")
        protocols.append(f"    def __call__({ast.unparse(reference.args)}) -> Any: ...")
        overloads.append(f'@overload\ndef get(name: Literal["{op}"], {OPTIONS}) -> {protocol}: ...')
    overloads.append(f"@overload\ndef get(name: str, {OPTIONS}) -> Callable[..., Any]: ...")
    return subprocess.run(
        [sys.executable, "-m", "ruff", "format", "--stdin-filename", STUB],
        input=HEADER + "\n".join(imports + protocols + overloads),
        capture_output=True,
        check=True,
        text=True,
    ).stdout


def defined_in(module: ast.Module) -> set[str]:
    """The module's classes and type aliases."""
    classes = {node.name for node in module.body if isinstance(node, ast.ClassDef)}
    return classes | {ast.unparse(n.target) for n in module.body if isinstance(n, ast.AnnAssign)}

"""`opspec/_signatures.pyi`, which gives `opspec.get` a type for each operator."""

import ast
import subprocess
import sys
import textwrap
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "opspec"
STUB = PACKAGE / "_signatures.pyi"
OPTIONS = '*, backend: str | None = None, precision: Precision = "strict"'
HEADER = """\
# Written by `make generated` from the contracts. Do not edit.

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

from opspec._base.trees import Array
from opspec._kernels.kernel import Precision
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
        protocols += (textwrap.indent(call, "    ") for call in calls(reference))
        overloads.append(f'@overload\ndef get(name: Literal["{op}"], {OPTIONS}) -> {protocol}: ...')
    overloads.append(f"@overload\ndef get(name: str, {OPTIONS}) -> Callable[..., Any]: ...")
    return subprocess.run(
        [sys.executable, "-m", "ruff", "format", "--stdin-filename", STUB],
        input=HEADER + "\n".join([*imports, '_Input = TypeVar("_Input")', *protocols, *overloads]),
        capture_output=True,
        check=True,
        text=True,
    ).stdout


def calls(reference: ast.FunctionDef) -> list[str]:
    """The signatures of `__call__`. Its results have the type of its first array."""
    assert reference.returns is not None
    result = ast.unparse(reference.returns).replace("Array", "_Input")
    parameters = ast.unparse(reference.args)
    if "_Input" in result:
        parameters = parameters.replace("Array", "_Input", 1)
    flag = "return_lse: bool=False"
    if flag not in parameters:
        return [f"def __call__({parameters}) -> {result}: ..."]
    forms = {
        "Literal[False] = False": result,
        "Literal[True]": f"tuple[{result}, {result}]",
        "bool": "Any",
    }
    return [
        f"@overload\ndef __call__({parameters}) -> {returns}: ...".replace(
            flag, f"return_lse: {kind}"
        )
        for kind, returns in forms.items()
    ]


def defined_in(module: ast.Module) -> set[str]:
    """The module's classes and type aliases."""
    classes = {node.name for node in module.body if isinstance(node, ast.ClassDef)}
    return classes | {ast.unparse(n.target) for n in module.body if isinstance(n, ast.AnnAssign)}

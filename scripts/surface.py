"""`tests/public_api.txt`: every public name, signature and flag."""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import typer.main

from opspec._dispatch import registry
from opspec_conformance._cli import app

HEADER = "# Written by `make generated`. It must keep all that the lists in `releases/` hold."
MODULES = (
    *("opspec", "opspec.converters", "opspec.plugin", "opspec.validation"),
    *("opspec_conformance", "opspec_conformance.cases", "opspec_conformance.pytest_plugin"),
    *("opspec_torch.nn", "opspec_torch.optim", "opspec_torch.transformers"),
    *("opspec_tf.layers", "opspec_tf.optimizers"),
    *("opspec_paddle.nn", "opspec_paddle.optimizer", "opspec_paddle.passes"),
    "opspec_hpu",
)


def listing() -> str:
    lines = [HEADER]
    for name, contract in registry.contracts().items():
        lines.append(f"operator {name}{bare(contract.signature)}")
    for name, command in sorted(typer.main.get_command(app).commands.items()):  # type: ignore[attr-defined]
        flags = [flag for p in command.params for flag in (*p.opts, *p.secondary_opts)]
        lines.append(f"opspec {name} {' '.join(flags)}".strip())
    for path in MODULES:
        module = importlib.import_module(path)
        for name in sorted(module.__all__):
            lines += described(f"{path}.{name}", getattr(module, name))
    return "\n".join(lines) + "\n"


def described(name: str, value: Any) -> Iterator[str]:
    if not inspect.isclass(value):
        yield name + (bare(inspect.signature(value)) if inspect.isroutine(value) else "")
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("opspec")]
    members = {key: m for base in reversed(ours) for key, m in vars(base).items()}
    maker = members.get("__init__") or members.get("__new__")
    yield name + (bare(inspect.signature(getattr(maker, "__func__", maker)), 1) if maker else "")
    for key, member in sorted(members.items()):
        function = getattr(member, "__func__", member)
        if not key.startswith("_") and inspect.isfunction(function):
            yield f"{name}.{key}{bare(inspect.signature(function), 1)}"
        elif not key.startswith("_") and hasattr(member, "__get__"):
            yield f"{name}.{key}"


def bare(signature: inspect.Signature, skipped: int = 0) -> str:
    def plain(p: inspect.Parameter) -> inspect.Parameter:
        is_function = inspect.isroutine(p.default)  # Its `repr` holds an address.
        return p.replace(annotation=p.empty, default=... if is_function else p.default)

    return str(inspect.Signature(list(map(plain, signature.parameters.values()))[skipped:]))

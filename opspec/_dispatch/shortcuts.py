"""A function written for one family of calls, which checks its guards and runs the chosen kernel.

For `rms_norm(x, weight, eps=1e-5)` it serves every size and every `eps`, and tests about this:

    type(arg2) is float and recognizer(arg0, arg1) and modes() == (False, 2)
    arg1_0 == arg0_2 and arg2 >= 0.0 and arg0_0 * arg0_1 * arg0_2 < 1048576

Loops over the arguments would take three times as long, which a token's hundreds of calls feel.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from opspec._base.call import ArrayInfo, Call
from opspec._base.trees import Arguments
from opspec._contracts.contract import Contract
from opspec._dispatch import caveats
from opspec._dispatch.guards import Guarded, Guards
from opspec._dispatch.kernel_choice import BACKENDS_VARIABLE, choose
from opspec._kernels.bound import BoundKernel
from opspec._kernels.kernel import Precision

Shortcut: TypeAlias = Callable[[Sequence[Any], Arguments], Any]

MISSED = object()
"""What a shortcut returns for a call that is not of its family."""
CONSTANTS = frozenset([type(None), bool, int, float, str])

# `os.environ.get` takes a microsecond to find that a variable is not set.
_ENVIRONMENT, _BACKENDS = vars(os.environ)["_data"], os.environ.encodekey(BACKENDS_VARIABLE)

_SOURCE = """\
def shortcut(args, kwargs):
    try:
        if len(args) != {positional} or len(kwargs) != {named}:
            return MISSED
        {unpacking}
        if not ({kinds}):
            return MISSED
        {shapes}
        if not ({conditions}):
            return MISSED
    except Exception:
        return MISSED
    {run}
"""


def can_have_shortcut(chosen: BoundKernel, call: Call, values: Sequence[Any]) -> bool:
    """Whether running the call needs no `Call`, and its arrays are not inside lists."""
    contract, framework = chosen.contract, chosen.framework
    if contract.in_place or chosen.kernel.caveat:
        return False
    needs_call = chosen.is_differentiated(call) or _has_value_rules(contract, call)
    if needs_call and chosen.direct_function(call) is None:
        return False
    leaves = [leaf for value in values if type(value) is tuple for leaf in value]
    kinds = {type(value) for value in values} - {tuple, *framework.plain_types}
    return framework.provides("recognizer") and kinds.union(map(type, leaves)) <= CONSTANTS


def _has_value_rules(contract: Contract, call: Call) -> bool:
    keys = (key if isinstance(key, tuple) else (key,) for key in contract.value_rules)
    return any(all(name in call.arrays for name in key) for key in keys)


def shortcut_for(
    chosen: BoundKernel,
    call: Call,
    args: Sequence[Any],
    kwargs: Arguments,
    choice: tuple[str | None, Precision],
) -> Shortcut | None:
    """`None` if a rule cannot run on `Guarded` numbers. `choice` is the backend and precision."""
    writer = _Writer(chosen, call, args, kwargs)
    try:
        chosen.contract.validate(writer.traced)
        if choose(writer.traced, chosen.framework.name, *choice)[0] is not chosen:
            return None
        direct = chosen.direct_function(writer.traced)
    except Exception:
        return None
    return writer.compiled(direct, is_strict=choice[1] == "strict")


class _Writer:
    def __init__(
        self, chosen: BoundKernel, call: Call, args: Sequence[Any], kwargs: Arguments
    ) -> None:
        self.chosen, self.call, self.counts = chosen, call, (len(args), len(kwargs))
        self.guards = Guards()
        self.unpacking: list[str] = []
        self.arrays: dict[str, Any] = {}
        self.kinds: list[str] = []
        self.shapes: list[str] = []
        self.sources = {name: self.guards.name(value) for name, value in call.options.items()}

        traced, positional = dict(call.arguments), chosen.contract.positional
        given = [(positional[index], f"args[{index}]", value) for index, value in enumerate(args)]
        given += [(name, f"kwargs[{name!r}]", value) for name, value in kwargs.items()]
        for index, (name, place, value) in enumerate(given):
            self.sources[name] = variable = f"arg{index}"
            self.unpacking.append(f"{variable} = {place}")
            if name in call.arrays:
                traced[name] = self._array(variable, value, call.arrays[name])
            else:
                traced[name] = self._option(variable, value)
        self.traced = Call(call.op, traced)

    def _array(self, variable: str, array: Any, info: ArrayInfo) -> ArrayInfo:
        framework, name = self.chosen.framework, self.guards.name
        self.arrays[variable] = array
        sizes = [f"{variable}_{axis}" for axis in range(info.ndim)]
        self.shapes.append(f"[{', '.join(sizes)}] = {variable}.shape")
        shape = (Guarded(self.guards, *pair) for pair in zip(sizes, info.shape, strict=True))
        strides: Any = info.strides and tuple(
            Guarded(self.guards, f"{name(framework.describe)}({variable}).strides[{axis}]", stride)
            for axis, stride in enumerate(info.strides)
        )
        return replace(info, shape=tuple(shape), strides=strides)

    def _option(self, variable: str, value: Any) -> Any:
        name = self.guards.name
        if value is None or type(value) is bool:
            self.kinds.append(f"{variable} is {value}")
        elif type(value) in (int, float):
            self.kinds.append(f"type({variable}) is {type(value).__name__}")
            return Guarded(self.guards, variable, value)
        else:  # Unlike `==`, this tells (1, 2) from (1.0, 2).
            self.kinds.append(f"repr({variable}) == {name(repr(value))}")
        return value

    def compiled(self, direct: Callable[..., Any] | None, is_strict: bool) -> Shortcut:
        framework, name = self.chosen.framework, self.guards.name
        recognizer = framework.recognizer(tuple(self.arrays.values()))
        kinds = [
            *self.kinds,
            f"{name(recognizer)}({', '.join(self.arrays)})",
            # Before any size is read, which a tracer would record.
            f"{name(framework.modes)}() == {name(framework.modes())}",
        ]
        conditions = [
            *self.guards.conditions,
            f"{name(_ENVIRONMENT)}.get({name(_BACKENDS)}) == {name(_ENVIRONMENT.get(_BACKENDS))}",
        ]
        source = _SOURCE.format(
            positional=self.counts[0],
            named=self.counts[1],
            unpacking="; ".join(self.unpacking),
            kinds=" and ".join(kinds),
            shapes="; ".join(self.shapes),
            conditions=" and ".join(conditions),
            run="\n    ".join(self._run(direct, is_strict)),
        )
        scope = {"MISSED": MISSED, **self.guards.constants}
        exec(compile(source, f"<opspec's shortcut to {self.chosen.label}>", "exec"), scope)
        return scope["shortcut"]

    def _run(self, direct: Callable[..., Any] | None, is_strict: bool) -> list[str]:
        chosen, call, name, sources = self.chosen, self.call, self.guards.name, self.sources
        passed = [sources[each] for each in chosen.forward.positional]
        passed += [f"{own}={sources[each]}" for own, each in chosen.forward.named(call.arguments)]
        function = direct or chosen.kernel.function
        if type(function) is partial and not function.keywords:  # Python calls Python more quickly.
            passed = [*map(name, function.args), *passed]
            function = function.func
        lines = [f"return {name(function)}({', '.join(passed)})"]
        context = chosen.framework.plain_arithmetic
        if direct is None and not isinstance(context(call.device), nullcontext):
            lines = [f"with {name(context)}({name(call.device)}): {lines[0]}"]
        if _has_value_rules(chosen.contract, call):  # The full path has the message.
            lines = [f"try: {lines[0]}", "except ValueError: return MISSED"]
        if is_strict and caveats.depends_on_settings(chosen, call):
            lines.insert(0, f"{name(caveats.warn_of_settings)}({name(chosen)}, {name(call)})")
        return lines

"""Kernels made of other kernels."""

from dataclasses import replace
from typing import Any

from opspec._base.call import Call
from opspec._base.trees import Array
from opspec._dispatch import registry
from opspec._kernels.kernel import Kernel
from opspec.ops import mha


def compose_mha(attention: Kernel, linear: Kernel) -> Kernel:
    """An `mha` kernel that runs `attention` between four calls of `linear`.

    It has the name and priority of `attention`, and takes the calls that both accept. Its
    gradients come from the framework's autograd.
    """
    attend, project = registry.bind(attention, "mha"), registry.bind(linear, "mha")
    contract = registry.contract("mha")

    def run_linear(x: Array, weight: Array, bias: Array | None) -> Array:
        return project.run({"x": x, "weight": weight, "bias": bias})

    def run_attention(q: Array, k: Array, v: Array, **options: Any) -> Any:
        return attend.run({"q": q, "k": k, "v": v, **options})

    xp = attend.framework.namespace()

    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = contract.bind(args, kwargs)
        return mha.compose(xp, attend.framework.shape, run_linear, run_attention, **arguments)

    def declines(call: Call) -> str | None:
        for part in mha.linear_calls(call):
            reason = project.declines(part)
            if reason is not None:
                return reason
        return attend.declines(mha.attention_call(call))

    def defers(call: Call) -> str | None:
        return attention.defers(mha.attention_call(call)) if attention.defers else None

    def caveat(call: Call) -> str | None:
        parts = (linear, mha.linear_calls(call)[0]), (attention, mha.attention_call(call))
        for kernel, part in parts:
            if kernel.caveat and (found := kernel.caveat(part)):
                return found
        return None

    def has_run_on(device: str) -> bool:
        return not (attend.is_unproven(device) or project.is_unproven(device))

    precision = attention.precision if linear.precision == "strict" else linear.precision
    return replace(
        attention,
        op="mha",
        function=function,
        precision=precision,
        declines=declines,
        defers=defers,
        backward=None,
        caveat=caveat if linear.caveat or attention.caveat else None,
        has_run_on=has_run_on,
    )

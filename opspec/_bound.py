"""A kernel joined to its contract and its framework: the form in which it is run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opspec._binding import Binding
from opspec._call import Call
from opspec._contract import Contract
from opspec._dropout import with_seed
from opspec._framework import Framework
from opspec._gradients import run_with_gradient
from opspec._kernel import Kernel, Objection
from opspec._operands import SizeUnknown
from opspec._signals import uninterrupted
from opspec._sizes import describe
from opspec._trees import Arguments, Array


class BoundKernel:
    def __init__(
        self, kernel: Kernel, contract: Contract, framework: Framework, backend: str
    ) -> None:
        self.kernel = kernel
        self.contract = contract
        self.framework = framework
        self.backend = backend
        self.label = f"{backend}/{kernel.name}"
        self.forward = Binding(contract, kernel.function)
        self.backward = None
        if kernel.backward is not None:
            self.backward = Binding(contract, kernel.backward, leading=2, extras=("needs",))
        self.joins_autograd = self.backward is not None and framework.provides("custom_gradient")

    def declines(self, call: Call) -> str | None:
        """The reason why the kernel cannot run `call`, if there is one."""
        kernel = self.kernel
        if call.dtype not in kernel.dtypes:
            return f"it does not take {call.dtype}"
        if not self.runs_on(call.device):
            return f"it does not run on {call.device}"
        return self.forward.objection(call.arguments) or _ask(kernel.declines, call)

    def defers(self, call: Call) -> str | None:
        """The reason why another kernel should run `call`, if there is one."""
        return _ask(self.kernel.defers, call)

    def runs_on(self, device: str) -> bool:
        return self.kernel.devices is None or device.partition(":")[0] in self.kernel.devices

    def is_unproven(self, device: str) -> bool:
        """Whether the kernel would run on `device`, but never has on such hardware."""
        has_run_on = self.kernel.has_run_on
        return has_run_on is not None and self.runs_on(device) and not has_run_on(device)

    def run(self, arguments: Arguments, call: Call | None = None) -> Any:
        """Run a call that the kernel accepts. Passing its `call` saves describing it again."""
        if self.joins_autograd:
            call = call or describe(self.contract.name, self.framework, arguments)
            if self._is_differentiated(call):
                return run_with_gradient(self, arguments, call)
        if self.contract.in_place:
            return uninterrupted(self.forward, arguments)
        return self.forward(arguments)

    def runner(self, call: Call) -> Callable[[Arguments], Any]:
        """`run` for many calls like `call`, with all that they share worked out now."""
        if self.joins_autograd and self._is_differentiated(call):
            return lambda arguments: run_with_gradient(self, arguments, call)
        run = self.forward.for_calls_like(call.arguments)
        return functools.partial(uninterrupted, run) if self.contract.in_place else run

    def _is_differentiated(self, call: Call) -> bool:
        return any(self.contract.has_gradient(path) for path in call.needs_gradient)

    def for_backward(self, arguments: Arguments) -> Arguments:
        """The arguments for a forward pass that the kernel's own `backward` will follow."""
        saves = {name: on for name, on in self.contract.saves.items() if name in self.forward.takes}
        return {**with_seed(self.framework, arguments), **saves}

    def gradients(
        self, cotangent: Any, result: Any, arguments: Arguments, needs: Sequence[str]
    ) -> Mapping[str, Array]:
        """Run the kernel's own `backward`, on the arguments that `for_backward` gave."""
        assert self.backward is not None
        result = result if self.kernel.reads_result else None
        gradients = self.backward({**arguments, "needs": tuple(needs)}, cotangent, result)
        if not isinstance(gradients, dict) or not all(path in gradients for path in needs):
            got = list(gradients) if isinstance(gradients, dict) else type(gradients).__name__
            raise TypeError(
                f"The backward of {self.label} must return a dict with the keys {list(needs)}, "
                f"got {got}."
            )
        return gradients


def _ask(rule: Objection | None, call: Call) -> str | None:
    try:
        return None if rule is None else rule(call) or None
    except SizeUnknown:
        return "it needs a size that the graph does not know yet"

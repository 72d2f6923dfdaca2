"""A kernel joined to its contract and its framework: the form in which it is run."""

import functools
from collections.abc import Callable
from typing import Any

from opspec._adapters.framework import Framework
from opspec._adapters.operands import SizeUnknown
from opspec._adapters.symbolic_sizes import describe
from opspec._base.call import Call
from opspec._base.signals import uninterrupted
from opspec._base.tracer_marks import runs_eagerly
from opspec._base.trees import Arguments, arrays_of
from opspec._contracts.contract import Contract
from opspec._kernels.direct import DirectPasses, direct_of
from opspec._kernels.kernel import DeclineRule, Kernel
from opspec._kernels.passes import KernelPasses


class BoundKernel(KernelPasses):
    """A kernel as dispatch sees it: which calls it takes, and how to run one."""

    def __init__(
        self, kernel: Kernel, contract: Contract, framework: Framework, backend: str
    ) -> None:
        super().__init__(kernel, contract, framework, backend)
        self._direct, self._direct_backward = direct_of(kernel.function), direct_of(kernel.backward)

    def declines(self, call: Call) -> str | None:
        """The reason why the kernel cannot run `call`, if there is one."""
        kernel = self.kernel
        if call.dtype not in kernel.dtypes:
            return f"it does not take {call.dtype}"
        if not self.runs_on(call.device):
            return f"it does not run on {call.device}"
        return self.forward.declines(call.arguments) or _ask(kernel.declines, call)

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
        goes_directly = self._may_go_directly(arguments)
        if self.joins_autograd or goes_directly:
            call = call or describe(self.contract.name, self.framework, arguments)
            if goes_directly:
                return self.runner(call)(arguments)
            if self.is_differentiated(call):
                return self.run_with_gradient(arguments, call)
        if self.contract.in_place:
            return uninterrupted(self.forward, arguments)
        return self.forward(arguments)

    def runner(self, call: Call) -> Callable[[Arguments], Any]:
        """`run`, specialised ahead of time for eager calls with the same metadata as `call`."""
        direct = self.direct_function(call)
        if direct is None and self.is_differentiated(call):
            return lambda arguments: self.run_with_gradient(arguments, call)
        run = self.forward.for_calls_like(call.arguments, direct)
        return functools.partial(uninterrupted, run) if self.contract.in_place else run

    def is_differentiated(self, call: Call) -> bool:
        """Whether autograd is to call the kernel's own `backward`."""
        return self.joins_autograd and any(
            self.contract.has_gradient(p) for p in call.needs_gradient
        )

    def direct_function(self, call: Call) -> Callable[..., Any] | None:
        """A quicker stand-in for the kernel's function, for eager calls like `call`."""
        framework = self.framework
        forward = self._direct and self._direct(call, framework)
        if forward is None or not self.is_differentiated(call):
            return forward
        direct = self._direct_backward if framework.provides("recognizer") else None
        backward = direct and direct(call, framework)
        return backward and DirectPasses(self, call, forward, backward)

    def _may_go_directly(self, arguments: Arguments) -> bool:
        framework = self.framework
        if self._direct is None or not runs_eagerly() or framework.modes() is None:
            return False
        return all(type(array) in framework.plain_types for array in arrays_of(arguments).values())


def _ask(rule: DeclineRule | None, call: Call) -> str | None:
    try:
        return None if rule is None else rule(call) or None
    except SizeUnknown:
        return "it needs a size that the graph does not know yet"

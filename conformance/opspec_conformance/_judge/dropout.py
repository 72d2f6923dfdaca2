"""Finding which elements a kernel drops, since the contract leaves that to the kernel."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec._contracts.dropout import with_seed
from opspec._kernels.bound import BoundKernel
from opspec_conformance._judge.execution import Execution
from opspec_conformance._judge.prepared_case import PreparedCase
from opspec_conformance._oracles.evaluation import ContractError
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._results import Finding
from opspec_conformance._tolerances.formats import Values
from opspec_conformance._tolerances.mask_statistics import Mask, judge_mask


def seeded(kernel: BoundKernel, inputs: Inputs) -> AbstractContextManager[Any]:
    """A context in which a random call without a seed gives the same result each time."""
    return kernel.framework.seeded(1234) if inputs.uses_generator else nullcontext()


def _another(seed: int) -> tuple[int, str]:
    """A seed one bit away: the top one of a seed that 32 bits cannot hold, or else the lowest."""
    if seed < 2**32:
        return seed ^ 1, "another seed"
    bit = seed.bit_length() - 1
    return seed - 2**bit, f"the seed without its bit {bit}"


@dataclass(frozen=True)
class MaskProbe:
    kernel: BoundKernel
    case: PreparedCase
    execution: Callable[[Inputs], Execution]
    is_given_a_seed: bool
    """For a kernel's own `backward`, opspec draws the seed that both passes use."""

    def judge(self) -> tuple[Values, Iterable[Finding]]:
        """The elements that the kernel keeps, and what is wrong with its choice of them."""
        contract, arguments = self.kernel.contract, self.case.inputs.arguments
        assert contract.seed is not None
        assert contract.dropout_rate is not None
        mask = self._mask(arguments)
        if self.case.inputs.uses_generator:
            other, other_is = self._mask(arguments, calls=2), "the next call"
        else:
            seed, other_is = _another(int(arguments[contract.seed]))
            other = self._mask(arguments | {contract.seed: seed})
        return mask.kept, judge_mask(mask, other, arguments[contract.dropout_rate], other_is)

    def is_repeatable(self) -> bool:
        """Whether the probes have seen the mask that the case's own call used."""
        kernel, framework, inputs = self.kernel, self.kernel.framework, self.case.inputs
        # NumPy has no one generator, so a kernel that takes a seed need not follow the global one.
        is_free = framework.name == "numpy" and kernel.contract.seed in kernel.forward.takes
        if self.is_given_a_seed or not (inputs.uses_generator and is_free):
            return True
        with seeded(kernel, inputs):
            untouched = framework.draw_seed(None)
        with seeded(kernel, inputs):
            self.execution(inputs).run()
            return bool(framework.draw_seed(None) != untouched)

    def _mask(self, arguments: Arguments, calls: int = 1) -> Mask:
        """Call the kernel `calls` times in a row, and return the last mask."""
        contract, framework = self.kernel.contract, self.kernel.framework

        def run(probe: Arguments) -> Values:
            with seeded(self.kernel, self.case.inputs):
                for _ in range(calls):
                    dtypes = self.case.inputs.result_dtypes
                    execution = self.execution(
                        Inputs(contract, probe, (), {}, result_dtypes=dtypes)
                    )
                    if self.is_given_a_seed:
                        execution.arguments = with_seed(contract, framework, execution.arguments)
                    outputs = execution.run()
            return next(iter(outputs.values()))

        if self.case.checks.dropout_mask is None:
            problem = (
                "it has dropout, whose mask the suite must find. Give its Cases `dropout_mask`."
            )
            raise ContractError(contract, problem)
        found = self.case.checks.dropout_mask(run, arguments)
        if isinstance(found, Mask):
            return found
        kept = np.asarray(found, bool)
        return Mask(kept, np.ones_like(kept), tuple(f"axis {axis}" for axis in range(kept.ndim)))

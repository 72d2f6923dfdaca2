"""What one dtype's run can afford of the cases that cross sizes with options."""

from dataclasses import dataclass
from typing import NamedTuple

from opspec import Contract
from opspec_conformance._cases.case import OVERHEAD, Case
from opspec_conformance._cases.factors import Choice
from opspec_conformance._cases.narrowed import Narrowed
from opspec_conformance._cases.reach import can_be_made
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._tolerances.formats import TESTED_DTYPES


class Limits(NamedTuple):
    """The first two are on the cost of a size class's plainest case."""

    patterns: int
    """Within this a class meets every value. Beyond, it meets only the mixed values of options."""
    options: int
    """Beyond this it is left out."""
    unshared: int
    """The dtypes share out a class's cases if these cost more in all, unless it is a last one."""

    def divided(self, by: int) -> "Limits":
        return Limits(*(limit // by for limit in self))


@dataclass(frozen=True)
class Allotment:
    contract: Contract
    dtype: str
    space: Narrowed
    limits: Limits

    def case(self, choice: Choice) -> Case:
        return Case(self.contract, self.dtype, self.space.whole.non_defaults(choice))

    def can_make(self, choice: Choice) -> bool:
        return can_be_made(self.case(choice), self.limits.options)

    def share(self, choices: list[Choice], beyond: int = 0) -> list[Choice]:
        """This dtype's part of them, if they cost more than `beyond` in all."""
        if sum(max(self.space.cost_of(choice), OVERHEAD) for choice in choices) <= beyond:
            return choices
        own = suite_for(self.contract).cases.dtypes
        dtypes = [dtype for dtype in TESTED_DTYPES if dtype in own] or [self.dtype]
        turn = dtypes.index(self.dtype) if self.dtype in dtypes else 0
        return choices[turn :: len(dtypes)]

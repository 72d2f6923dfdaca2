"""The cases that a plugin brings with its own contract."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from opspec import Contract
from opspec._trees import Arguments
from opspec_conformance import _faults
from opspec_conformance._draw import Draw, shared_factors
from opspec_conformance._space import Choice, Factor, Space
from opspec_conformance._suite import Suite


@dataclass(frozen=True)
class Cases:
    """The suite adds its own factors: layouts, earlier calls, graphs and gradients.

    Args:
        factors: By name, each from `size` or `option`. Case ids leave out a factor's first
            value, so never change that one.
        build: `build(choice, draw)` gives the operator's arguments by name, from a dict with a
            value for each factor. Arrays come from `draw.stored(draw.normal(shape))`.
        valid: Whether a choice is a case.
        edges: Choices that every level runs. Factors that one leaves out have their first value.
    """

    factors: Mapping[str, Factor]
    build: Callable[[Choice, Draw], Arguments]
    _: KW_ONLY
    valid: Callable[[Choice], bool] = lambda choice: True
    edges: Sequence[Choice] = ()


def as_suite(cases: Cases, contract: Contract) -> Suite:
    shared = shared_factors(*contract.differentiable)
    if taken := sorted(cases.factors.keys() & {*shared, "repeats"}):
        raise ValueError(f"{contract.name}: the suite has its own factor {taken[0]}. Rename yours.")
    sizes = [name for name, factor in cases.factors.items() if factor.is_size]

    def cost(choice: Choice) -> int:
        return math.prod(choice[name] for name in sizes)

    space = Space({**cases.factors, **shared}, cost, cases.valid, cases.edges)
    return Suite(space=space, build=cases.build, faults=list(_faults.general_faults(contract)))

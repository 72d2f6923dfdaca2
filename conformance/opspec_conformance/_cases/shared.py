"""The factors that the suite adds to every operator's own."""

from collections.abc import Mapping
from functools import cache

from opspec import Contract
from opspec_conformance._cases.factors import Factor, option, size
from opspec_conformance._cases.layouts import COMPOUND_LAYOUTS, LAYOUTS
from opspec_conformance._oracles.inputs import GRAPH_CALLS

REPEATS = size(0, longest=0)
"""The factor "repeats": how many rows a huge case has, or 0."""

POSITIONS = ("first", "last", "leading", "trailing")
CROSSED_ONLY = ("only", "memory", "position")
"""They have an effect only beside other factors, which the crossing of sizes supplies."""


@cache
def shared_factors(*differentiable: str) -> dict[str, Factor]:
    """How the arrays lie in memory, what other calls surround this one, and its gradients."""
    calls = ["refilled", "interleaved", "twice"] if differentiable else ["refilled"]
    common = {
        "layout": option(
            *("dense", "mixed", "transposed", "swapped"),
            alone=(*LAYOUTS[2:], *COMPOUND_LAYOUTS, "any"),
            full_only=["far"],
            crossed=("mixed", *LAYOUTS, "expanded", "swapped_spaced"),
        ),
        "calls": option("alone", alone=calls, full_only=GRAPH_CALLS, crossed=()),
    }
    if not differentiable:
        return common
    each = differentiable if len(differentiable) > 1 else ()
    upstreams = ("ones", "sparse", "zeros", "first", *LAYOUTS)
    return common | {
        "gradients": option("all", "off", *each, crossed=["off"]),
        # A layout is the cotangents' too.
        "upstream": option("normal", alone=upstreams, crossed=["ones"]),
    }


def optional_factors(
    contract: Contract, own: Mapping[str, Factor], is_built_in: bool
) -> dict[str, Factor]:
    """Those that an operator goes without, if it has its own factor of the same name.

    "only" gives the layout to one argument alone. "memory" passes one array for two arguments, or
    views of one buffer. "position" moves special values.
    """
    arrays = [name for name in contract.parameters if _may_be_array(contract, name, own.get(name))]
    # One argument's values may be outside what a third party's operator takes for another.
    twins = ["first_two", "last_two"][: max(len(contract.differentiable) - 1, 0) * is_built_in]
    factors = {
        "only": option(None, alone=arrays if arrays[1:] else (), needs="layout", crossed=()),
        "memory": option("own", alone=[*twins, "packed", "flat"] if arrays[1:] else (), crossed=()),
        "position": option("random", alone=POSITIONS, crossed=()),
    }
    return {name: f for name, f in factors.items() if f.alone and name not in own}


def _may_be_array(contract: Contract, name: str, factor: Factor | None) -> bool:
    """A factor chooses an array by words, and an option by its values."""
    if factor is None:
        return name not in contract.defaults or name in contract.differentiable
    is_worded = all(value is None or isinstance(value, str) for value in factor.values)
    return is_worded and contract.defaults.get(name) is None

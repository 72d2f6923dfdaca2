"""From what a function takes, and what its author fixes, to the values that factors may have."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opspec._base.suggestions import nearest
from opspec._base.trees import is_array
from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import check_value
from opspec_conformance._cases.factors import SAME
from opspec_conformance._cases.narrowed import Constraints
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._declaration import declaration_of


def constraints_for(kernel: BoundKernel) -> Constraints:
    declaration = declaration_of(kernel.kernel.function)
    fixed, sizes, gradients = declaration.fixed, declaration.sizes, declaration.gradients
    contract, binding = kernel.contract, kernel.forward
    factors = suite_for(contract).space.factors
    constraints: dict[str, Sequence[Any]] = {}
    for name in contract.defaults.keys() & factors.keys():
        if name not in binding.takes:
            constraints[name] = [factors[name].baseline]
        elif name in binding.needs_value and factors[name].baseline is None:
            constraints[name] = factors[name].values[1:]
    for name in contract.parameters:
        if name not in contract.defaults and name not in binding.takes:
            raise TypeError(
                f"{kernel.kernel.name} has no parameter {name}, which {contract.name} always "
                f"passes. Add it, or say fixed={{{name!r}: ...}}."
            )
    if not gradients and "gradients" in factors:
        constraints["gradients"] = ["off"]

    for name, value in fixed.items():
        if name not in factors:
            raise ValueError(f"fixed: {nearest('option', name, factors)}")
        if is_array(value) and not isinstance(value, np.generic):
            raise TypeError(
                f"fixed: {name} is an array. Use assert_conforms for arrays of your own."
            )
        is_pair = any(isinstance(own, tuple) for own in factors[name].values)
        is_list = isinstance(value, list) and not (is_pair and all(map(np.isscalar, value)))
        constraints[name] = [_plain(each) for each in (value if is_list else [value])]
    size_names = [name for name, factor in factors.items() if factor.is_size and name != "repeats"]
    for name, values in sizes.items():
        if name not in size_names:
            raise ValueError(f"sizes: {nearest('size', name, size_names)}")
        constraints[name] = [_plain(v) for v in ([values] if np.isscalar(values) else values)]
    for name in (*fixed, *sizes):
        if not constraints[name]:
            raise ValueError(f"The values of {name} are an empty list. Give at least one.")
        for value in constraints[name]:
            check_value(name, factors[name], value)

    # Whoever sets the depth of q means that of v too.
    for name, factor in factors.items():
        if factor.follows in sizes and not factor.is_feature:
            constraints.setdefault(name, [SAME])
    return {name: constraints[name] for name in factors if name in constraints}


def left_out(kernel: BoundKernel) -> Iterator[str]:
    """What the function's parameters cannot express."""
    contract = kernel.contract
    if lacking := [name for name in contract.parameters if name not in kernel.forward.takes]:
        yield f"{', '.join(lacking)}: the function has no such parameter."
    if needed := [n for n in kernel.forward.needs_value if contract.defaults.get(n, ...) is None]:
        yield f"calls without {', '.join(needed)}: the parameter has no default."


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value

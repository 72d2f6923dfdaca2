"""The kernels that test the suite itself: correct ones must pass, and faulty ones must fail."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from opspec import Contract, Kernel
from opspec._adapters.numpy import NUMPY
from opspec._base.trees import Arguments, arrays_of, map_arrays
from opspec._contracts.contract import name_results, pack_results
from opspec._contracts.dropout import with_seed
from opspec._contracts.primitives import Namespace, ReferenceNamespace
from opspec._kernels.kernel import Precision
from opspec_conformance._oracles.inputs import Inputs, numpy_call
from opspec_conformance._tolerances.formats import FORMATS, TESTED_DTYPES, Values

Arrays = dict[str, Any]


def _unchanged(first: Any, *_: Any) -> Any:
    return first


@dataclass(frozen=True, eq=False)
class TestKernel:
    """A NumPy kernel: the reference in float32, with some of its steps replaced.

    Its `xp` has the storage dtype as `xp.dtype`, and `xp.narrow(x)` rounds to that.
    """

    __test__ = False  # pytest would collect it by its name.

    name: str
    _: KW_ONLY
    forward: Callable[..., Any] | None = None
    gradient: Callable[..., Arrays] | None = None
    xp: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Replacements for functions of `xp`. Each receives the unchanged `xp` first."""
    arguments: Callable[[Arguments], Arguments] = _unchanged
    """Changes the arguments of both passes, while they have their own dtypes and strides."""
    backward_arguments: Callable[[Arguments], Arguments] = _unchanged
    cotangents: Callable[[Arrays], Arrays] = _unchanged
    results: Callable[[Arrays, Arguments], Arrays] = _unchanged
    """Changes the results, by name, before they are rounded. It sees the original arguments."""
    gradients: Callable[[Arrays, Arguments], Arrays] = _unchanged
    rounding: Callable[[Values, str], Values] = np.asarray
    precision: Precision = "strict"

    def kernel(self, contract: Contract) -> Kernel:
        run = _Run(self, contract)
        return Kernel(
            contract.name,
            run.forward,
            framework="numpy",
            devices=["cpu"],
            dtypes=TESTED_DTYPES,
            precision=self.precision,
            backward=run.backward if contract.gradient else None,
            name=self.name,
        )


@dataclass(frozen=True, eq=False)
class Fault(TestKernel):
    """A faulty kernel. Its name is the kind of fault, and after a colon the variety."""

    mistake: str
    """What is wrong and how to mend it, for a kernel's author."""
    _: KW_ONLY
    similarity: Literal["values", "places", "size", "cases"] = "values"
    """What other kernels with this mistake have in common with this one: the same wrong values,
    the same wrong elements, errors of about the same size, or only the cases in which they fail."""
    siblings: tuple["Fault", ...] = ()
    """The same mistake with other constants, which only diagnosis tries."""
    is_convention: bool = False
    """Whether some framework does this on purpose, so that it is a difference and no error."""
    changes_mask: bool = False
    """Whether the mistake is in dropout's mask itself."""
    workaround: Callable[[Inputs], Inputs | None] | None = None
    """If given, a kernel has this mistake when this change to a failing call makes it pass."""


class _Run:
    def __init__(self, recipe: TestKernel, contract: Contract) -> None:
        self.recipe, self.contract = recipe, contract

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        recipe = self.recipe
        given = with_seed(self.contract, NUMPY, self.contract.bind(args, kwargs))
        call = numpy_call(self.contract, given)
        expected = self.contract.results(call)
        arguments = _widened(recipe.arguments(given))
        returned = (recipe.forward or self.contract.reference)(self._xp(call.dtype), **arguments)
        results = recipe.results(name_results(list(expected), returned), _widened(given))
        infos = arrays_of(expected)
        results = map_arrays(lambda path, x: recipe.rounding(x, infos[path].dtype), results)
        if not self.contract.in_place:
            return pack_results(results)
        targets = arrays_of(given)
        for path, values in arrays_of(results).items():
            targets[path][...] = values
        return None

    def backward(
        self, cotangent: Any, result: Any, *args: Any, needs: Sequence[str], **kwargs: Any
    ) -> Arrays:
        recipe = self.recipe
        given = self.contract.bind(args, kwargs)
        call = numpy_call(self.contract, given)
        arguments = _widened(recipe.backward_arguments(recipe.arguments(given)))
        cotangents = recipe.cotangents(name_results(list(self.contract.results(call)), cotangent))
        gradient = recipe.gradient or self.contract.gradient
        assert gradient is not None
        found = gradient(self._xp(call.dtype), pack_results(_widened(cotangents)), **arguments)
        # A fault that loses an argument gives it a zero gradient.
        zeros = {path: np.zeros(call.arrays[path].shape, np.float32) for path in needs}
        found = recipe.gradients(zeros | found, _widened(given))
        return {path: recipe.rounding(found[path], call.arrays[path].dtype) for path in needs}

    def _xp(self, dtype: str) -> Namespace:
        unchanged, changed = _TestNamespace(dtype), _TestNamespace(dtype)
        for name, function in self.recipe.xp.items():
            setattr(changed, name, partial(function, unchanged))
        return changed


class _TestNamespace(ReferenceNamespace):
    def __init__(self, dtype: str) -> None:
        super().__init__(NUMPY)
        self.dtype = dtype
        self.notes: dict[str, Any] = {}
        """What one replaced function leaves for another, within a pass."""

    def narrow(self, x: Values) -> Values:
        return np.asarray(x).astype(self.dtype).astype(np.float32)


def _widened(trees: Arguments) -> Arguments:
    return map_arrays(lambda _, x: x.astype(np.float32) if x.dtype.name in FORMATS else x, trees)

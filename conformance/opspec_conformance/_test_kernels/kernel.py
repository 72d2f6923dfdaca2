"""The kernels that test the suite itself: correct ones must pass, and faulty ones must fail."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from opspec import Contract, Kernel
from opspec._adapters.numpy import NUMPY
from opspec._base.formats import ALL_FLOAT_DTYPES, FLOAT_DTYPES
from opspec._base.trees import Arguments, arrays_of, map_arrays
from opspec._contracts.contract import EveryOption, name_results, pack_results
from opspec._contracts.dropout import with_seed
from opspec._contracts.primitives import Namespace, ReferenceNamespace
from opspec._kernels.kernel import Precision
from opspec_conformance._oracles.inputs import Inputs, gradient_name, is_gradient, numpy_call
from opspec_conformance._tolerances.formats import TESTED_DTYPES, Values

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

    @np.errstate(all="ignore")
    def outputs(self, inputs: Inputs, like: str) -> dict[str, Values]:
        """The results on dense copies of `inputs`, or the gradients if `like` names one."""
        run, contract = _Run(self, inputs.contract), inputs.contract
        arguments = map_arrays(lambda _, x: x.copy(), inputs.arguments)
        if is_gradient(like):
            given = map_arrays(lambda _, x: x.copy(), inputs.cotangents)
            cotangent = pack_results(dict.fromkeys(inputs.results) | given)
            found = run.backward(cotangent, None, needs=inputs.needs, **arguments)
            return {gradient_name(path): np.asarray(x) for path, x in found.items()}
        returned = run.forward(**arguments)
        if contract.in_place:
            return arrays_of({name: arguments[name] for name in inputs.results})
        return arrays_of(name_results(list(inputs.results), returned))

    def derivative(self, inputs: Inputs, path: str, index: tuple[int, ...]) -> float:
        """One element of the gradient of its own results, by differences in float64."""
        wide = _widened(inputs.arguments, "float64")
        x = arrays_of(wide)[path]
        middle, sides = float(x[index]), []
        step = 1e-6 * abs(middle) or 1e-10
        for x[index] in (middle + step, middle - step):
            sides.append(self.outputs(replace(inputs, arguments=wide), ""))
        with np.errstate(all="ignore"):
            changes = (
                np.nansum((sides[0][name] - sides[1][name]) * cotangent.astype(np.float64))
                for name, cotangent in inputs.cotangents.items()
            )
            slope = np.asarray(sum(changes) / (2 * step))
            return float(slope.astype(inputs.call.arrays[path].dtype))


@dataclass(frozen=True, eq=False)
class Fault(TestKernel):
    """A faulty kernel. Its name is the kind of fault, and after a colon the variety."""

    mistake: str
    """What is wrong and how to mend it, for a kernel's author."""
    _: KW_ONLY
    similarity: Literal["values", "places", "finite", "cure", "loss"] = "values"
    """What shows that another kernel has this mistake: the same wrong values; the same wrong
    elements; finite values where both should give NaN; that `workaround` cures it; or that it
    cures values that were lost to NaN, infinity or zero."""
    siblings: tuple["Fault", ...] = ()
    """The same mistake with other constants, which only diagnosis tries."""
    is_convention: bool = False
    """Whether some framework does this on purpose, so that it is a difference and no error."""
    changes_mask: bool = False
    """Whether the mistake is in dropout's mask itself."""
    workaround: Callable[[Inputs], Inputs | None] | None = None
    """A change to a call that avoids the mistake, or `None` if there is nothing to avoid. Where
    two kernels fail with different values, a cure shows that they share the mistake."""
    family: Callable[[float], "Fault"] | None = None
    """A like mistake with any factor, which diagnosis fits. It is no mistake at 1."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Options with which a kernel that has this fault is right."""
    is_complete: bool = False
    """Whether its gradients are those of its results, as autograd's would be."""

    @property
    def leaves_gradient_behind(self) -> bool:
        """Whether it changes the results, but keeps the contract's formula for the gradient."""
        changes = bool(self.forward or self.xp) or {self.arguments, self.results} != {_unchanged}
        return changes and self.gradient is None and not self.is_complete

    def beside(self, other: "Fault") -> "Fault":
        """Both mistakes at once. Where they replace the same step, this one's stands."""
        return replace(
            self,
            forward=self.forward or other.forward,
            gradient=self.gradient or other.gradient,
            xp={**other.xp, **self.xp},
            arguments=lambda a: self.arguments(other.arguments(a)),
            backward_arguments=lambda a: self.backward_arguments(other.backward_arguments(a)),
            cotangents=lambda c: self.cotangents(other.cotangents(c)),
            results=lambda r, a: self.results(other.results(r, a), a),
            gradients=lambda g, a: self.gradients(other.gradients(g, a), a),
        )


class _Run:
    def __init__(self, recipe: TestKernel, contract: Contract) -> None:
        self.recipe, self.contract = recipe, contract

    def forward(self, *args: Any, **kwargs: EveryOption) -> Any:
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
        self.dtype = dtype if dtype in FLOAT_DTYPES else "float32"
        self.notes: dict[str, Any] = {}
        """What one replaced function leaves for another, within a pass."""

    def cleared(self, x: Values, keep: Values) -> Values:
        return x

    def narrow(self, x: Values) -> Values:
        return np.asarray(x).astype(self.dtype).astype(np.float32)


def _widened(trees: Arguments, least: str = "float32") -> Arguments:
    def widen(_: str, x: Values) -> Values:
        return (
            x.astype(x.dtype if x.itemsize > 4 else least)
            if x.dtype.name in ALL_FLOAT_DTYPES
            else x
        )

    return map_arrays(widen, trees)

"""The contract: all that opspec knows of one operator."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeAlias

from opspec._base.call import ArrayInfo, Call
from opspec._base.suggestions import nearest
from opspec._base.trees import Arguments, Array, arrays_of, root, with_arrays

Parts: TypeAlias = Mapping[str, Callable[[Call], Sequence[Call]]]

EveryOption: TypeAlias = Annotated[Any, "the later options too"]
"""The annotation of a kernel's `**options` that handles whatever its contract has."""


class Contract:
    """An operator's signature, argument rules and reference.

    Args:
        reference: `reference(xp, *arrays, **options)`. Its name, its docstring and the rest of
            its signature are the operator's.
        validate: Raises `TypeError` or `ValueError` for a `Call` that the operator refuses.
        results: Gives the `ArrayInfo` of each result of a valid `Call`, by name. The operator
            returns a sole result bare, and several as a tuple.
        gradient: `gradient(xp, cotangent, *arrays, **options)`, giving a dict from the path of
            each differentiable array to its gradient. `cotangent` is shaped like the result.
        differentiable: The parameters that have gradients.
        autograd: False if the fallback must use `gradient`, not autograd through the reference.
        in_place: If true, the results are the new values of the arguments of the same names. The
            reference returns them; the operator and its kernels write them, and return nothing.
        value_rules: By parameter, `rule(call, values)`, which raises for a NumPy array that the
            operator refuses. They run only in eager calls on the CPU, and not for `None`. Under a
            tuple of parameters, the rule gets the values of each.
        autocast: The parameters that a framework's autocast lowers to 16 bits.
        under_autocast: `under_autocast(xp, operator, *arrays, **options)` then gives the result,
            from the lowered arguments. Autocast is off inside it.
        saves: Options that make a kernel return what its `backward` needs.
        cases: What the conformance suite runs: an `opspec_conformance.cases.Cases`, or the name
            of a module whose `CASES` is one. A plugin gives the name, which imports nothing.
        seed: If the operator is random, the parameter that holds its seed. Where a call leaves
            that `None`, one is drawn from the framework's generator.
        dropout_rate: If that randomness is dropout, the parameter that holds the rate. With
            neither declared, a parameter `seed` beside `dropout` or `rate` is taken for dropout's.
        multiplies_matrices: Whether TF32 settings would round its float32 operands. By default,
            whether it has `autocast` parameters.
        dtype_from: The array whose dtype is the call's, if that is not the first, as where token
            ids come before a table. It then counts as the first input. Where all arrays are
            quantised, "dtype" names an option of that name.
        loops: Whether the reference calls `xp.recur`. In a graph the fallback then uses `gradient`,
            and is one opaque operation if the framework has such.
        pools: Arrays of which a call reads only a part, such as a cache. The reference gets them
            in their own dtype, and reads them with `xp.rows`.
        later_options: Options that were added after the operator's release. A kernel's
            `**options` does not take them: it declines such calls until it names the option.
        version: Rises when the operator's meaning is corrected.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        *,
        validate: Callable[[Call], None],
        results: Callable[[Call], dict[str, Any]],
        gradient: Callable[..., dict[str, Array]] | None = None,
        differentiable: Sequence[str] = (),
        autograd: bool = True,
        in_place: bool = False,
        value_rules: Mapping[Any, Callable[..., None]] | None = None,
        autocast: Sequence[str] = (),
        saves: Mapping[str, Any] | None = None,
        cases: object = None,
        version: int = 1,
        under_autocast: Callable[..., Any] | None = None,
        seed: str | None = None,
        dropout_rate: str | None = None,
        multiplies_matrices: bool | None = None,
        dtype_from: str | None = None,
        loops: bool = False,
        pools: Sequence[str] = (),
        later_options: Sequence[str] = (),
    ) -> None:
        self.name = reference.__name__
        self.doc = inspect.getdoc(reference) or ""
        self.reference = reference
        self.validate = validate
        self.results = results
        self.gradient = gradient
        self.differentiable = tuple(differentiable)
        self.autograd = autograd
        self.loops = loops
        self.in_place = in_place
        self.value_rules = dict(value_rules or {})
        self.autocast = tuple(autocast)
        self.under_autocast = under_autocast
        self.saves = dict(saves or {})
        self.cases = cases
        self.version = version
        self.pools = tuple(pools)
        self.later_options = tuple(later_options)
        declared = multiplies_matrices
        self.multiplies_matrices = bool(autocast) if declared is None else declared

        signature = inspect.signature(reference)
        _, *parameters = signature.parameters.values()
        returns = None if in_place else signature.return_annotation
        self.signature = signature.replace(parameters=parameters, return_annotation=returns)
        self.parameters = tuple(p.name for p in parameters)
        self.positional = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._named_tuples = {
            p.name: p.annotation for p in parameters if hasattr(p.annotation, "_fields")
        }
        self.seed, self.dropout_rate = _randomness(self.parameters, seed, dropout_rate)
        if dtype_from is not None and dtype_from not in self.parameters:
            raise ValueError(f"dtype_from: {nearest('parameter', dtype_from, self.parameters)}")
        self._order = tuple(sorted(self.parameters, key=lambda name: name != dtype_from))

    def __repr__(self) -> str:
        return f"<Contract {self.name}, version {self.version}>"

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Name every argument, with defaults filled in: `dtype_from`, then the rest in order."""
        if len(args) > len(self.positional):
            raise TypeError(
                f"{self.name}: got {len(args)} positional arguments, but takes only "
                f"{', '.join(self.positional)}. Pass the others by name."
            )
        given = {self.positional[index]: value for index, value in enumerate(args)}
        for name, value in kwargs.items():
            if name not in self.parameters:
                raise TypeError(f"{self.name}: {nearest('argument', name, self.parameters)}")
            if name in given:
                raise TypeError(f"{self.name}: got {name} twice. Pass it by position or by name.")
            given[name] = value
        for name in self.parameters:
            if name not in given and name not in self.defaults:
                raise TypeError(f"{self.name}: the argument {name} is missing.")
        return {n: given[n] if n in given else self.defaults[n] for n in self._order}

    def has_gradient(self, path: str) -> bool:
        return root(path) in self.differentiable

    def is_random(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the results of a call depend on its seed."""
        rate = self.dropout_rate
        return self.seed is not None and (rate is None or arguments[rate] > 0)


class Composite(Contract):
    """An operator made of others, so that their kernels can be composed into one of its own.

    Args:
        parts: By each part's name, a function from a `Call` to the calls that it makes of that
            part. The last part is the main one.
        compose: `compose(xp, shape, *functions, **arguments)` runs the operator on a function
            for each part, to which it passes every argument.
    """

    def __init__(self, reference: Any, parts: Parts, compose: Any, **contract: Any) -> None:
        super().__init__(reference, **contract)
        self.parts, self.compose = parts, compose


def _randomness(
    parameters: Sequence[str], seed: str | None, rate: str | None
) -> tuple[str | None, str | None]:
    if seed is None and rate is None:  # Released contracts say so only by their parameters' names.
        rate = next((name for name in ("dropout", "rate") if name in parameters), None)
        return ("seed", rate) if rate and "seed" in parameters else (None, None)
    if seed not in parameters:
        raise ValueError(f"seed: {nearest('parameter', seed, parameters)}")
    if rate is not None and rate not in parameters:
        raise ValueError(f"dropout_rate: {nearest('parameter', rate, parameters)}")
    return seed, rate


def like_input(call: Call) -> dict[str, ArrayInfo]:
    """The `results` of an operator that keeps its first input's shape."""
    return {"y": ArrayInfo(next(iter(call.arrays.values())).shape, call.dtype)}


def name_results(names: Sequence[str], returned: Any) -> dict[str, Any]:
    """Pair what an operator returned with the names of its results."""
    return dict(zip(names, (returned,) if len(names) == 1 else returned, strict=True))


def pack_results(results: Mapping[str, Any]) -> Any:
    """The inverse of `name_results`."""
    values = tuple(results.values())
    return values[0] if len(values) == 1 else values


def pack_outputs(results: Mapping[str, Any], outputs: Sequence[Array]) -> Any:
    """What an operator returns, from the infos of its `results` and their arrays in a flat list."""
    return pack_results(with_arrays(results, dict(zip(arrays_of(results), outputs, strict=True))))

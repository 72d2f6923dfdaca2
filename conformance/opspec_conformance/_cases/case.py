"""A case: named, seeded, and rebuilt from its id alone.

An id is `OP/DTYPE/FACTOR=VALUE,...`, with "plain" if every factor is at its baseline, and
`@SEED` after it unless the seed is 0.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from opspec import Contract
from opspec._base.formats import FLOAT_DTYPES, FORMATS
from opspec._base.suggestions import nearest
from opspec._base.trees import Arguments, arrays_of, map_arrays, root, with_arrays
from opspec._dispatch import registry
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, Factor, Space
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._judge.prepared_case import PreparedCase
from opspec_conformance._judge.sharing import largest_group
from opspec_conformance._oracles.evaluation import ContractError
from opspec_conformance._oracles.inputs import Inputs, numpy_call
from opspec_conformance._tolerances.formats import Values

LARGEST_COST = 2**26
"""Deriving tolerances takes about 200 bytes for each unit of cost."""

OVERHEAD = 12_000
"""What any case takes to judge, in the units of its cost."""

_SMALL_COST = 16_000
_FREE_REPEATS = 256
_ELEMENTS_A_COST = 4  # Attention discounts its inputs so, beside its scores.
_LONGEST_ID = 1000
_LONGEST_SHOWN = 60
_WORDS = {"none": None, "true": True, "false": False}


@dataclass(frozen=True, eq=False)
class Case:
    contract: Contract
    dtype: str
    non_defaults: Choice
    seed: int = 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Case) and (self.contract, self.id) == (other.contract, other.id)

    def __hash__(self) -> int:
        return hash(self.id)

    @cached_property
    def id(self) -> str:
        factors = _spelt(self.non_defaults)
        return f"{self.contract.name}/{self.dtype}/{factors or 'plain'}" + (
            f"@{self.seed}" if self.seed else ""
        )

    @property
    def space(self) -> Space:
        return suite_for(self.contract).space

    @cached_property
    def choice(self) -> Choice:
        return self.space.baseline | self.non_defaults

    @cached_property
    def cost(self) -> int:
        return self.space.cost_of(self.choice)

    @property
    def cost_if_not_empty(self) -> int:
        """An empty axis makes the cost 0, but the arrays that lack it are as large as ever."""
        choice, cost = self.space.resolved(self.choice), self.cost
        if empty := [n for n in _sizes(self) if choice[n] == 0 and n != "repeats"]:
            with suppress(Exception):  # The operator's `cost` was promised only valid choices.
                cost = max(cost, self.space.cost(choice | dict.fromkeys(empty, 1)))
        return cost

    @property
    def option_count(self) -> int:
        """How many factors other than sizes are off their baseline."""
        return sum(not self.space.factors[name].is_size for name in self.non_defaults)

    @property
    def is_huge(self) -> bool:
        return "repeats" in self.non_defaults

    def changed(self, **factors: Any) -> "Case | None":
        """The case with these values instead, if there is one."""
        choice = self.choice | factors
        if not self.space.allows(choice):
            return None
        return Case(self.contract, self.dtype, self.space.non_defaults(choice), self.seed)

    @classmethod
    @lru_cache(4096)
    def parse(cls, text: str, own: Contract | None = None) -> "Case":
        """`own` is a contract that need not be installed."""
        if len(text) > _LONGEST_ID:
            raise ValueError(
                f"{_shown(text)} is not a case id: it has {len(text):,} characters. "
                f"Use at most {_LONGEST_ID:,}."
            )
        match = re.fullmatch(r"(\w+)/(\w+)/([^@]+)(?:@([0-9]+))?", text.strip())
        if match is None:
            raise ValueError(
                f"{text!r} is not a case id. One reads softmax/float32/width=17, or "
                "softmax/float32/plain@3 with a seed."
            )
        op, dtype, factors, seed = match.groups()
        contract = own if own and own.name == op else registry.contract(op)
        suite = suite_for(contract)
        space = suite.space
        if dtype not in suite.dtypes:
            raise ValueError(f"In the case {text}: {nearest('dtype', dtype, suite.dtypes)}")
        given: Choice = {}
        for item in [] if factors == "plain" else factors.split(","):
            name, _, value = item.partition("=")
            if name not in space.factors:
                raise ValueError(f"In the case {text}: {nearest('factor', name, space.factors)}")
            if name in given:
                raise ValueError(f"In the case {text}: {name} is given twice. Keep one value.")
            listed = {as_text(own): own for own in space.factors[name].values}
            given[name] = listed.get(value, from_text(value))
            check_value(name, space.factors[name], given[name])
        case = cls(contract, dtype, space.non_defaults(space.baseline | given), int(seed or 0))
        with _blaming_unusual_values(case):
            is_allowed = space.allows(space.baseline | given)
        if not is_allowed:
            raise ValueError(
                f"{text} is not a case: its factors do not go together. "
                f"Change {_spelt(_clashing(space, given), ' or ')}."
            )
        check_cost(case)
        return case

    def build(self, most: int = LARGEST_COST) -> Inputs:
        """It refuses an array of more than about `most` elements."""
        with _blaming_unusual_values(self):
            return self._inputs(_BoundedDraw(self, most))

    def has_special_places(self) -> bool:
        """Whether the factor "position" would change it."""
        draw = _BoundedDraw(self, LARGEST_COST)
        suite_for(self.contract).cases.build(self.space.resolved(self.choice), draw)
        return draw.has_placed

    def _inputs(self, draw: Draw) -> Inputs:
        contract, choice = self.contract, self.space.resolved(self.choice)
        memory = self.space.suites_part(choice).get("memory", "own")
        arguments = contract.bind((), suite_for(contract).cases.build(choice, draw))
        arguments = map_arrays(lambda path, array: draw.laid_out(array, root(path)), arguments)
        if memory in ("first_two", "last_two"):
            arguments = _with_twins(contract, arguments, memory)
        call = numpy_call(contract, arguments)
        contract.validate(call)
        if call.dtype not in FORMATS:
            problem = (
                f"the first array, {next(iter(call.arrays))}, is {call.dtype}, and cases need one "
                f"of {', '.join(FORMATS)}. Name a floating parameter as Contract(dtype_from=...)."
            )
            raise ContractError(contract, problem)
        wanted = "off" if choice["calls"] == "refilled" else choice.get("gradients", "off")
        needs = tuple(
            path
            for path in call.arrays
            if contract.has_gradient(path) and wanted in ("all", root(path))
        )
        cotangents = draw.cotangents(arrays_of(contract.results(call))) if needs else {}
        calls = choice["calls"]
        return Inputs(contract, arguments, needs, cotangents, draw.repeats, calls, memory=memory)

    def prepared(self) -> PreparedCase:
        """Its arrays and tolerances, cached for recent small cases and for the last large one."""
        return _prepare_small(self) if self.cost <= _SMALL_COST else _prepare_large(self)


def _with_twins(contract: Contract, arguments: Arguments, which: str) -> Arguments:
    """With one array in the place of two that are alike, if there are such."""
    data = {path: x for path, x in arrays_of(arguments).items() if contract.has_gradient(path)}
    alike = list(largest_group(data, lambda x: (x.dtype, x.shape)))
    pair = alike[:2] if which == "first_two" else alike[-2:]
    return with_arrays(arguments, dict.fromkeys(pair, data[pair[0]]) if pair else {})


def _prepare(case: Case) -> PreparedCase:
    prepared = suite_for(case.contract).prepare(case.id, case.build())
    # To save time, large cases are called twice only while they have at most one option.
    return replace(prepared, is_repeated=case.cost <= _SMALL_COST or case.option_count <= 1)


_prepare_small, _prepare_large = lru_cache(128)(_prepare), lru_cache(1)(_prepare)


def check_dtype(dtype: str, known: Collection[str] = FLOAT_DTYPES) -> None:
    if dtype not in known:
        raise ValueError(nearest("dtype", dtype, known))


def check_cost(case: Case) -> None:
    with _blaming_unusual_values(case):
        cost = case.cost_if_not_empty * max(case.choice.get("repeats", 0) // _FREE_REPEATS, 1)
    if cost > LARGEST_COST:
        raise _too_large(case, cost)


def check_value(name: str, factor: Factor, value: Any) -> None:
    """A word must be one of the factor's values, but any number of the right type will do."""
    if remedy := _remedy(factor.values, value, factor.is_size):
        raise ValueError(f"{name} cannot be {_shown(value)} in a case. Use {remedy}.")


def _remedy(values: Sequence[Any], value: Any, is_size: bool) -> str | None:
    """What to use in place of `value`, unless it is like one of `values`."""
    takes_fractions = any(type(own) is float for own in values)

    def kind(value: Any) -> str:
        if is_size and type(value) is int and value >= 0:
            return "a whole number"
        if not is_size and type(value) in (int, float):
            return "a number" if type(value) is float or takes_fractions else "an integer"
        return "a pair" if isinstance(value, tuple) else _shown(value)

    kinds = dict.fromkeys(map(kind, values))
    if kind(value) not in kinds:
        return " or ".join(kinds)
    if value in values:
        return None
    if isinstance(value, tuple):
        parts = [part for own in values if isinstance(own, tuple) for part in own]
        remedies = (_remedy(parts, part, is_size) for part in value)
        return next((f"{remedy} for each part" for remedy in remedies if remedy), None)
    if is_size and type(value) is int and value > LARGEST_COST:
        return f"smaller sizes: an array may have at most {LARGEST_COST:,} elements"
    if type(value) is int and not -(2**63) <= value < 2**64:
        return "an integer that fits in 64 bits"
    return "a finite number" if type(value) is float and not math.isfinite(value) else None


def _too_large(case: Case, elements: int) -> ValueError:
    return ValueError(
        f"The case {case.id} has about {elements:,} elements, and tolerances are derived for at "
        f"most {LARGEST_COST:,}. Use smaller sizes than {_spelt(_unusual(case) or _sizes(case))}."
    )


class _BoundedDraw(Draw):
    """It refuses a huge array before making it, since an operator's `cost` may overlook an axis."""

    def __init__(self, case: Case, most: int) -> None:
        super().__init__(case.id, case.dtype, case.space.suites_part(case.choice))
        self._case, self._most = case, most

    def normal(self, shape: tuple[int, ...], spread: float = 1.0, mean: float = 0.0) -> Values:
        return super().normal(self._checked(shape), spread, mean)

    def chance(self, shape: tuple[int, ...], probability: float) -> Values:
        return super().chance(self._checked(shape), probability)

    def _checked(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        elements = math.prod(map(int, np.atleast_1d(shape)))
        if elements > self._most and elements > _ELEMENTS_A_COST * self._case.cost:
            raise _too_large(self._case, elements)
        return shape


@contextmanager
def _blaming_unusual_values(case: Case) -> Iterator[None]:
    """An operator's cases were written for the values that its factors list. Others may fail."""
    try:
        yield
    except Exception as error:
        unusual = _unusual(case)
        if not unusual or isinstance(error, ContractError) or case.id in str(error):
            raise
        usual = {name: case.space.factors[name].baseline for name in unusual}
        raise ValueError(
            f"The case {case.id} cannot be made: {str(error).rstrip('.')}. Change "
            f"{_spelt(unusual, ' or ')}, as to {_spelt(usual, ' or ')}."
        ) from error


def _unusual(case: Case) -> Choice:
    factors = case.space.factors
    return {n: value for n, value in case.non_defaults.items() if value not in factors[n].values}


def _sizes(case: Case) -> Choice:
    return {n: value for n, value in case.choice.items() if case.space.factors[n].is_size}


def _clashing(space: Space, given: Choice) -> Choice:
    """The factors without any one of which it would be a case, or else all of them."""
    found = {}
    for name, value in given.items():
        with suppress(Exception):
            if space.allows(space.baseline | given | {name: space.factors[name].baseline}):
                found[name] = value
    return found or given


def _spelt(choice: Choice, joint: str = ",") -> str:
    return joint.join(f"{name}={as_text(value)}" for name, value in choice.items())


def _shown(value: Any) -> str:
    if type(value) is int and value.bit_length() > 128:  # Python refuses to print the longest.
        return f"a number of about {math.log10(abs(value)):.0f} digits"
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return "..".join(map(as_text, value))
    return str(value).lower()


def from_text(text: str) -> Any:
    if ".." in text:
        return tuple(map(from_text, text.split("..")))
    if text.isascii() and re.match(r"-?\d", text):
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
    return _WORDS.get(text, text)

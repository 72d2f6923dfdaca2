"""A case: named, seeded, and rebuilt from its id alone.

An id is `OP/DTYPE/FACTOR=VALUE,...`, with "plain" if every factor is at its baseline, and
`@SEED` after it unless the seed is 0.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from opspec import Contract
from opspec._base.suggestions import nearest
from opspec._base.trees import arrays_of, map_arrays, root
from opspec._dispatch import registry
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, Factor, Space
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._judge.prepared_case import PreparedCase
from opspec_conformance._oracles.evaluation import ContractError
from opspec_conformance._oracles.inputs import Inputs, numpy_call
from opspec_conformance._tolerances.formats import FORMATS

LARGEST_COST = 2**26
"""Deriving tolerances takes about 200 bytes for each unit of cost."""

_SMALL_COST = 16_000
_FREE_REPEATS = 256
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
        factors = ",".join(f"{name}={as_text(value)}" for name, value in self.non_defaults.items())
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
        return self.space.cost(self.space.resolved(self.choice))

    @property
    def is_huge(self) -> bool:
        return "repeats" in self.non_defaults

    @classmethod
    @lru_cache(4096)
    def parse(cls, text: str, own: Contract | None = None) -> "Case":
        """`own` is a contract that need not be installed."""
        match = re.fullmatch(r"(\w+)/(\w+)/([^@]+)(?:@(\d+))?", text.strip())
        if match is None:
            raise ValueError(f"{text!r} is not a case id. One reads softmax/float32/width=17.")
        op, dtype, factors, seed = match.groups()
        contract = own if own and own.name == op else registry.contract(op)
        suite = suite_for(contract)
        space = suite.space
        if dtype not in suite.cases.dtypes:
            raise ValueError(f"In the case {text}: {nearest('dtype', dtype, suite.cases.dtypes)}")
        choice = space.baseline
        for item in [] if factors == "plain" else factors.split(","):
            name, _, value = item.partition("=")
            if name not in space.factors:
                raise ValueError(f"In the case {text}: {nearest('factor', name, space.factors)}")
            listed = {as_text(own): own for own in space.factors[name].values}
            choice[name] = listed.get(value, from_text(value))
            check_value(name, space.factors[name], choice[name])
        if not space.allows(choice):
            raise ValueError(f"{text} is not a case: its factors do not go together.")
        case = cls(contract, dtype, space.non_defaults(choice), int(seed or 0))
        check_cost(case)
        return case

    def build(self) -> Inputs:
        contract, choice = self.contract, self.space.resolved(self.choice)
        draw = Draw(self.id, self.dtype, choice)
        arguments = contract.bind((), suite_for(contract).cases.build(choice, draw))
        arguments = map_arrays(lambda _, array: draw.laid_out(array), arguments)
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
        return Inputs(contract, arguments, needs, cotangents, draw.repeats, choice["calls"])

    def prepared(self) -> PreparedCase:
        """Its arrays and tolerances, cached for recent small cases and for the last large one."""
        return _prepare_small(self) if self.cost <= _SMALL_COST else _prepare_large(self)


def _prepare(case: Case) -> PreparedCase:
    return suite_for(case.contract).prepare(case.id, case.build())


_prepare_small, _prepare_large = lru_cache(256)(_prepare), lru_cache(1)(_prepare)


def check_dtype(dtype: str) -> None:
    if dtype not in FORMATS:
        raise ValueError(nearest("dtype", dtype, FORMATS))


def check_cost(case: Case) -> None:
    cost = case.cost * max(case.choice.get("repeats", 0) // _FREE_REPEATS, 1)
    if cost > LARGEST_COST:
        raise ValueError(
            f"The case {case.id} has about {cost:,} elements, and tolerances are derived for "
            f"at most {LARGEST_COST:,}. Use smaller sizes."
        )


def check_value(name: str, factor: Factor, value: Any) -> None:
    """A word must be one of the factor's values, but any number of the right type will do."""
    takes_fractions = any(type(own) is float for own in factor.values)

    def kind(value: Any) -> Any:
        if factor.is_size and type(value) is int and value >= 0:
            return "a whole number"
        if not factor.is_size and type(value) in (int, float):
            return "a number" if type(value) is float or takes_fractions else "an integer"
        return "a pair" if isinstance(value, tuple) else repr(value)

    kinds = dict.fromkeys(map(kind, factor.values))
    if kind(value) not in kinds:
        raise ValueError(f"{name} cannot be {value!r} in a case. Use {' or '.join(kinds)}.")


def as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return "..".join(map(as_text, value))
    return str(value).lower()


def from_text(text: str) -> Any:
    if ".." in text:
        return tuple(map(from_text, text.split("..")))
    if re.match(r"-?\d", text):
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
    return _WORDS.get(text, text)

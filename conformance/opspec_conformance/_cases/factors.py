"""The factors that an operator's cases are made of."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from opspec_conformance._cases.layouts import BROADCASTS
from opspec_conformance._oracles.inputs import GRAPH_CALLS

Choice: TypeAlias = dict[str, Any]
"""A value for each factor."""

SAME = "same"
SIZE_CLASSES = tuple(2**power for power in (8, 10, 12, 14, 15, 16))
"""Kernels switch algorithm at such sizes. Each axis is tried just past each of them."""


@dataclass(frozen=True)
class Factor:
    """One thing that cases vary. Case ids omit the baseline, so it must never change."""

    mixed: tuple[Any, ...]
    """The values that are combined with other factors'. The first is the baseline."""
    alone: tuple[Any, ...] = ()
    """Values that are tried only beside baselines, and in edge cases."""
    full_only: tuple[Any, ...] = ()
    """Values that only the full level tries."""
    is_size: bool = False
    needs: str | None = None
    """Another factor that must be off its baseline for this one to have any effect."""
    follows: str | None = None
    """The size that it equals when its value is "same"."""
    is_feature: bool = False
    """Whether it still varies when the user sets only the size that it follows."""
    longest: int = SIZE_CLASSES[-1]
    """The last size class that it is taken past."""
    typical: tuple[Any, ...] = ()
    """Its sizes in real models, for which kernels have their fastest paths."""
    crossed: tuple[Any, ...] = ()
    """The values that are tried with each size class."""
    blinding: tuple[Any, ...] = ()
    """Values beside which other factors' faults may not show, such as a window of a few keys."""

    @property
    def baseline(self) -> Any:
        return self.mixed[0]

    @property
    def values(self) -> tuple[Any, ...]:
        return self.mixed + self.alone + self.full_only


def option(
    *mixed: Any,
    alone: Sequence[Any] = (),
    full_only: Sequence[Any] = (),
    needs: str | None = None,
    dear: Sequence[Any] = (),
    crossed: Sequence[Any] | None = None,
    blinding: Sequence[Any] = (),
) -> Factor:
    """A factor whose values are tried in pairs with all others'.

    One that is named after an argument starts with that argument's default. `dear` is another
    name for `full_only`.

    The values in `crossed` are tried with each size class of each axis: by default the mixed ones,
    and the words in `alone`. Those in `blinding`, and "zeros", share as few cases as can be.
    """
    if crossed is None:
        crossed = [*mixed[1:], *(value for value in alone if isinstance(value, str))]
    return Factor(
        mixed,
        tuple(alone),
        (*full_only, *dear),
        needs=needs,
        crossed=tuple(crossed),
        blinding=(*blinding, "zeros"),
    )


def size(
    *mixed: Any,
    alone: Sequence[int] = (),
    follows: str | None = None,
    longest: int = SIZE_CLASSES[-1],
    typical: Sequence[Any] = (),
) -> Factor:
    """It is also tried just past 2**8, 2**10 and so on, up to just past `longest`.

    The other axes are then tiny, but for a few cases in which they are `typical` of real models.
    """
    return Factor(
        mixed, tuple(alone), is_size=True, follows=follows, longest=longest, typical=tuple(typical)
    )


def around(*tiles: int) -> tuple[int, ...]:
    """The sizes `n - 1`, `n` and `n + 1`, for each tile width `n`."""
    return tuple(tile + step for tile in tiles for step in (-1, 0, 1))


@dataclass(frozen=True)
class Space:
    """An operator's factors, and which of their combinations are cases. `Cases` has the details.

    `valid` and `cost` receive choices in which "same" has been resolved.
    """

    factors: Mapping[str, Factor]
    cost: Callable[[Choice], int]
    valid: Callable[[Choice], bool]
    edges: Sequence[Choice]
    large: Sequence[Choice]
    full: Sequence[Choice]
    """Those with `repeats` are huge, and run only in float32."""
    shrinkable: Sequence[str]
    uses_generator: Callable[[Choice], bool]
    """Whether the call is random and has no seed."""
    shared: Collection[str]
    """The factors that are the suite's, and not the operator's."""
    is_built_in: bool
    """Otherwise `cost` and `valid` may hold only for the values that the factors list."""

    @property
    def baseline(self) -> Choice:
        return {name: factor.baseline for name, factor in self.factors.items()}

    def resolved(self, choice: Choice) -> Choice:
        return {
            name: choice[self.factors[name].follows or name] if value == SAME else value
            for name, value in choice.items()
        }

    def allows(self, choice: Choice) -> bool:
        draws = self.uses_generator(choice)
        calls, shared = choice["calls"], self.suites_part(choice)
        if choice["layout"] in BROADCASTS:  # An operator that rules out one means both.
            choice = choice | {"layout": "broadcast"}
        # A broadcast cannot be written to, and a first call moves the generator on.
        if calls == "refilled" and (choice["layout"] == "broadcast" or draws):
            return False
        if calls in GRAPH_CALLS and draws:  # Each graph has a generator.
            return False
        if calls == "twice" and choice["gradients"] == "off":
            return False
        if shared.get("memory", "own") != "own" and not self._is_ordinary(choice):
            return False
        # The gradient of an argument needs that argument, and so does its layout.
        named = (shared.get(name) or "" for name in ("gradients", "only"))
        has_them = all(choice.get(name, "") is not None for name in named)
        return has_them and self.valid(self.resolved(choice))

    def _is_ordinary(self, choice: Choice) -> bool:
        """A pattern made for one argument may not suit another that is given the same array."""
        words = (name for name, value in choice.items() if isinstance(value, str))
        own = (name for name in words if name not in self.shared)
        is_plain = (choice["layout"], choice["calls"]) == ("dense", "alone")
        return is_plain and all(choice[name] in self.factors[name].mixed for name in own)

    def suites_part(self, choice: Choice) -> Choice:
        return {name: choice[name] for name in self.shared}

    def cost_of(self, choice: Choice) -> int:
        return self.cost(self.resolved(choice))

    def non_defaults(self, choice: Choice) -> Choice:
        """The factors that are off their baseline and have an effect."""

        def matters(name: str) -> bool:
            factor = self.factors[name]
            differs = not same_value(choice[name], factor.baseline)
            return differs and (factor.needs is None or matters(factor.needs))

        return {name: choice[name] for name in self.factors if matters(name)}


def same_value(a: Any, b: Any) -> bool:
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)

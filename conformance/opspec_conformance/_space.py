"""The factors that an operator's cases are made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Choice: TypeAlias = dict[str, Any]
"""A value for each factor."""

SAME = "same"
GRAPH_CALLS = ("traced", "compiled")


@dataclass(frozen=True)
class Factor:
    """One thing that cases vary. Case ids omit the baseline, so it must never change."""

    mixed: tuple[Any, ...]
    """The values that are combined with other factors'. The first is the baseline."""
    alone: tuple[Any, ...] = ()
    """Values that are tried only beside baselines, and in edge cases."""
    dear: tuple[Any, ...] = ()
    """Values that only the full level tries."""
    is_size: bool = False
    needs: str | None = None
    """It matters only when this factor is off its baseline."""
    follows: str | None = None
    """The size that it equals when it is "same", as it stays if the user sets only that one."""

    @property
    def baseline(self) -> Any:
        return self.mixed[0]

    @property
    def values(self) -> tuple[Any, ...]:
        return self.mixed + self.alone + self.dear


def option(
    *mixed: Any, alone: Sequence[Any] = (), dear: Sequence[Any] = (), needs: str | None = None
) -> Factor:
    """A factor whose values are tried in pairs with all others'.

    One that is named after an argument starts with that argument's default.
    """
    return Factor(mixed, tuple(alone), tuple(dear), needs=needs)


def size(*mixed: Any, alone: Sequence[int] = (), follows: str | None = None) -> Factor:
    return Factor(mixed, tuple(alone), is_size=True, follows=follows)


def around(*tiles: int) -> tuple[int, ...]:
    """Each tile width, and one less and one more."""
    return tuple(tile + step for tile in tiles for step in (-1, 0, 1))


@dataclass(frozen=True)
class Space:
    """An operator's factors, and which of their combinations are cases.

    `valid` and `cost` receive choices in which "same" has been resolved.
    """

    factors: Mapping[str, Factor]
    cost: Callable[[Choice], int]
    """About how many elements the reference's largest intermediates have."""
    valid: Callable[[Choice], bool] = lambda choice: True
    edges: Sequence[Choice] = ()
    """Combinations that are known to break kernels. Every level runs them."""
    large: Sequence[Choice] = ()
    """Slower ones, for `standard` and `full`."""
    full: Sequence[Choice] = ()
    """For `full` alone. Those with `repeats` are huge, and run only in float32."""
    spare: Sequence[str] = ()
    """Sizes that shrink, in this order, to pay for a large one."""

    @property
    def baseline(self) -> Choice:
        return {name: factor.baseline for name, factor in self.factors.items()}

    def resolved(self, choice: Choice) -> Choice:
        return {
            name: choice[self.factors[name].follows or name] if value == SAME else value
            for name, value in choice.items()
        }

    def allows(self, choice: Choice) -> bool:
        if choice["calls"] == "refilled" and not _can_be_refilled(choice):
            return False
        if choice["calls"] in GRAPH_CALLS and _draws_seed(choice):  # Each graph has a generator.
            return False
        # The gradient of an argument needs that argument.
        return choice.get(choice.get("gradients", ""), "") is not None and self.valid(
            self.resolved(choice)
        )

    def departures(self, choice: Choice) -> Choice:
        """The factors that are off their baseline, and matter."""

        def matters(name: str) -> bool:
            factor = self.factors[name]
            departs = not same_value(choice[name], factor.baseline)
            return departs and (factor.needs is None or matters(factor.needs))

        return {name: choice[name] for name in self.factors if matters(name)}


def _can_be_refilled(choice: Choice) -> bool:
    """A broadcast cannot be written to, and the earlier call would move the generator on."""
    return choice["layout"] != "broadcast" and not _draws_seed(choice)


def _draws_seed(choice: Choice) -> bool:
    return choice.get("seed", 0) is None and choice.get("dropout", choice.get("rate")) != 0


def same_value(a: Any, b: Any) -> bool:
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)

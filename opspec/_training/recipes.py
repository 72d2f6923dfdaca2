"""How fp8 scales and loss scales follow a training run."""

from dataclasses import dataclass
from typing import Any, Literal

from opspec._base.tracer_marks import unconverted
from opspec._contracts import Call, check

LONGEST_HISTORY = 1024


@dataclass(frozen=True, kw_only=True)
class DelayedScaling:
    """Quantise each tensor with a scale taken from its magnitudes in earlier steps.

    Args:
        margin: The scale is `largest / amax / 2**margin`.
        interval: The scales change once in so many steps.
        format: "hybrid" is e4m3 with gradients in e5m2, and "e4m3" is e4m3 throughout.
        history: How many updates' maxima are kept, up to 1024.
        algorithm: Whether amax is their "max", or the "most_recent".
        power_of_two: Round each scale down to a power of two.
        reduce_amax: Take the maxima over all replicas, which must all run the same layers.
    """

    margin: int = 0
    interval: int = 1
    format: Literal["hybrid", "e4m3"] = "hybrid"
    history: int = LONGEST_HISTORY
    algorithm: Literal["max", "most_recent"] = "max"
    power_of_two: bool = False
    reduce_amax: bool = True

    def __post_init__(self) -> None:
        call = Call("DelayedScaling", vars(self))
        check.integer(call, "margin", 0, 126)
        check.integer(call, "interval", 1, 2**31 - 1)
        check.word(call, "format", ("hybrid", "e4m3"))
        check.integer(call, "history", 1, LONGEST_HISTORY)
        check.word(call, "algorithm", ("max", "most_recent"))
        check.flag(call, "power_of_two")
        check.flag(call, "reduce_amax")


@dataclass(frozen=True)
class Fp8Setting:
    """The arguments of an `fp8_autocast`. Equal settings let a tracer reuse its graph."""

    recipe: DelayedScaling
    group: Any


class fp8_autocast:
    """A context in which opspec's layers take their linear maps in fp8.

    It holds for every thread, because some frameworks run their replicas in threads.

    Args:
        recipe: By default, `DelayedScaling()`.
        enabled: False turns fp8 off, inside another such context too.
        group: The framework's group of replicas that use the same scales. By default, all.
    """

    @unconverted
    def __init__(
        self, recipe: DelayedScaling | None = None, *, enabled: bool = True, group: Any = None
    ) -> None:
        if not isinstance(recipe, DelayedScaling | None):
            raise TypeError(
                f"fp8_autocast: recipe must be an opspec.DelayedScaling, got {recipe!r}. "
                "Pass `enabled` by name."
            )
        self._setting = Fp8Setting(recipe or DelayedScaling(), group) if enabled else None

    @unconverted
    def __enter__(self) -> None:
        _open.append(self._setting)

    @unconverted
    def __exit__(self, *_: object) -> None:
        # Replicas' threads do not leave in the order in which they entered.
        _open.pop(max(index for index, setting in enumerate(_open) if setting is self._setting))


_open: list[Fp8Setting | None] = []


def current_fp8() -> Fp8Setting | None:
    """The `recipe` and the `group` of the innermost `fp8_autocast`, or `None` if fp8 is off."""
    return _open[-1] if _open else None


@dataclass(frozen=True, kw_only=True)
class LossScaling:
    """Dynamic loss scaling, for an optimiser. `opspec show update_loss_scale` gives the rule."""

    initial_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    backoff_interval: int = 1
    min_scale: float = 0.0

    def __post_init__(self) -> None:
        from opspec.ops import update_loss_scale  # Importing opspec loads no operator.

        call = Call("LossScaling", vars(self))
        check.number(call, "initial_scale", 2.0**-126)
        update_loss_scale.validate_options(call)

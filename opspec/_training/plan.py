"""A layer without its framework: options, the arrays that it keeps, and its forward pass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, NamedTuple, Self

from numpy.typing import NDArray

from opspec._base.tracer_marks import frame_fallback, unconverted
from opspec._contracts import Array, Call, check
from opspec._dispatch.operators import get
from opspec._dispatch.registry import framework_of
from opspec._training import fp8
from opspec._training.options import check_keys
from opspec._training.recipes import current_fp8


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    kind: Literal["weight", "bias", "gain"]
    """A weight is (in, out), and starts as its framework's do. The others start at 0 and 1."""
    bound: float | None = None
    """If given, it starts uniform within this bound instead."""


@dataclass(frozen=True)
class LayerPlan(ABC):
    """A framework's layer keeps `parameters` and `state` as attributes, and calls `forward`."""

    title: ClassVar[str]

    @classmethod
    def of(cls, **options: Any) -> Self:
        """The plan, or an error that names an unknown option."""
        check_keys(cls.title, options, (field.name for field in fields(cls)))
        return cls(**options)

    def summary(self) -> str:
        """The options that are not at their defaults, for a layer's `repr`."""
        options = vars(self).items()
        return ", ".join(f"{k}={v!r}" for k, v in options if v != getattr(type(self), k, ...))

    @abstractmethod
    def parameters(self) -> dict[str, Parameter]:
        """What is trained, by name."""

    def state(self) -> dict[str, NDArray[Any]]:
        """The first values of what is saved but not trained. It must keep its dtypes."""
        return {
            name: values
            for prefix in self._fp8_maps()
            for name, values in zip(fp8.Scales.names(prefix), fp8.initial_scales(), strict=True)
        }

    def _fp8_maps(self) -> list[str]:
        weights = (name for name, p in self.parameters().items() if p.kind == "weight")
        return [name.removesuffix("weight") for name in weights]

    def _project(self, layer: Any, training: bool, prefix: str, x: Array, biased: bool) -> Array:
        weight = getattr(layer, f"{prefix}weight")
        bias = getattr(layer, f"{prefix}bias") if biased else None
        setting = current_fp8()
        if setting is None:
            return get("linear")(x, weight, bias)
        state = fp8.Scales(*[getattr(layer, name) for name in fp8.Scales.names(prefix)])
        framework = framework_of(self.title, {"x": x})
        return fp8.linear_in_fp8(framework, setting, state, training, x, weight, bias)

    def _check_input(self, name: str, x: Array, axes: str, width: int) -> None:
        shape = framework_of(self.title, {name: x}).describe(x).shape
        has_rank = len(shape) == 3 if axes != "..." else len(shape) > 0
        if not has_rank or (shape[-1] is not None and shape[-1] != width):
            raise ValueError(f"{self.title}: {name} must be ({axes}, {width}), got shape {shape}.")


def linear_map(prefix: str, rows: int, columns: int, biased: bool) -> dict[str, Parameter]:
    weight = {f"{prefix}weight": Parameter((rows, columns), "weight")}
    return weight | {f"{prefix}bias": Parameter((columns,), "bias")} if biased else weight


@dataclass(frozen=True)
class LinearPlan(LayerPlan):
    """`x @ weight + bias`, with `weight` as (width, out_width)."""

    title: ClassVar[str] = "Linear"
    width: int
    out_width: int
    use_bias: bool = True

    def __post_init__(self) -> None:
        call = Call(self.title, vars(self))
        check.integer(call, "width", 1)
        check.integer(call, "out_width", 1)
        check.flag(call, "use_bias")

    def parameters(self) -> dict[str, Parameter]:
        return linear_map("", self.width, self.out_width, self.use_bias)

    @unconverted
    def forward(self, layer: Any, training: bool, x: Array) -> Array:
        frame_fallback()(recursive=True)
        self._check_input("x", x, "...", self.width)
        return self._project(layer, training, "", x, self.use_bias)

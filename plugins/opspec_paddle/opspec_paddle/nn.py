"""opspec's layers as Paddle layers. docs/guides/training.md lists their options."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypedDict, Unpack

import paddle
from paddle import ParamAttr, Tensor, nn

from opspec import DelayedScaling, MhaWeights
from opspec.plugin import (
    CompositionalOptions,
    CompositionalPlan,
    LayerRegistry,
    LinearPlan,
    MultiHeadOptions,
    MultiHeadPlan,
    current_fp8,
)
from opspec_paddle import memory
from opspec_paddle.private_api import KeepsBufferDtypes, to_param_attr

__all__ = [
    "CompositionalAttention",
    "Linear",
    "MultiHeadAttention",
    "build_attention",
    "register_attention",
]

_REGISTRY = LayerRegistry()
register_attention, build_attention = _REGISTRY.register, _REGISTRY.build

_PADDLE_OPTIONS = ("weight_attr", "bias_attr", "dtype")
_RECIPE = tuple(vars(DelayedScaling()))


class _PaddleOptions(TypedDict, total=False):
    weight_attr: Any
    bias_attr: Any
    dtype: Any


class _LinearOptions(_PaddleOptions, total=False):
    use_bias: bool


class _MultiHeadOptions(_PaddleOptions, MultiHeadOptions):
    pass


class _CompositionalOptions(_PaddleOptions, CompositionalOptions):
    pass


@paddle.jit.marker.unified
class _Body(nn.Layer):
    """A layer's forward pass, which the default mode of `to_static` takes as one operation.

    `to_static` reuses a graph while the arguments stay the same, so `training` and the fp8
    context are passed as arguments.
    """

    def __init__(self, owner: "_Layer") -> None:
        super().__init__()
        object.__setattr__(self, "owner", owner)  # Not as a sublayer.

    def forward(self, training: bool, fp8: Any, inputs: Any, options: dict[str, Any]) -> Any:
        return self.owner.plan.forward(self.owner, training, *inputs, **options)


class _Layer(KeepsBufferDtypes):
    def __init__(self, make_plan: Callable[..., Any], **options: Any) -> None:
        weight_attr, bias_attr, dtype = (options.pop(name, None) for name in _PADDLE_OPTIONS)
        dtype = dtype or paddle.get_default_dtype()
        super().__init__(dtype=dtype)
        if bias_attr is False and options.setdefault("use_bias", False):
            raise ValueError("Got bias_attr=False and use_bias=True. Keep one.")
        self.plan = make_plan(**options)
        object.__setattr__(self, "_body", _Body(self))
        for name, (shape, kind, bound) in self.plan.parameters().items():
            attr, start = weight_attr if kind == "weight" else bias_attr, None
            if name.startswith("norm_"):
                attr = nn.initializer.Constant(float(kind == "gain"))
            elif bound is not None:
                start = nn.initializer.Uniform(-bound, bound)
            attr = _attr_for(name, attr, is_shared=not isinstance(self.plan, LinearPlan))
            made = self.create_parameter(list(shape), attr, dtype, kind == "bias", start)
            setattr(self, name, made)
        for name, values in self.plan.state().items():
            if paddle.in_dynamic_mode():
                self.register_buffer(name, paddle.to_tensor(values))
            else:
                start = nn.initializer.Constant(values.flat[0].item())
                attr = ParamAttr(initializer=start, trainable=False)
                setattr(self, name, self.create_parameter(values.shape, attr, values.dtype.name))

    def _run(self, *inputs: Tensor | None, **options: Any) -> Any:
        fp8 = current_fp8()
        key = None if fp8 is None else [fp8.group, *[getattr(fp8.recipe, n) for n in _RECIPE]]
        return self._body(self.training, key, inputs, options)

    def extra_repr(self) -> str:
        return self.plan.summary()


def _attr_for(name: str, given: Any, is_shared: bool) -> ParamAttr:
    """The `ParamAttr` of one parameter. Where several use `given`, each gets a name of its own."""
    attr = copy.copy(to_param_attr(given))
    if is_shared and attr.name is not None:
        attr.name = f"{attr.name}.{name}"
    return attr


class Linear(_Layer):
    """`x @ weight + bias`, in fp8 under `opspec.fp8_autocast`. `weight` is (width, out_width)."""

    def __init__(self, width: int, out_width: int, **options: Unpack[_LinearOptions]) -> None:
        super().__init__(LinearPlan.of, width=width, out_width=out_width, **options)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x)


@register_attention("multi_head")
class MultiHeadAttention(_Layer):
    """Self or cross attention, with the options of `opspec.plugin.MultiHeadPlan`."""

    def __init__(self, width: int, heads: int, **options: Unpack[_MultiHeadOptions]) -> None:
        super().__init__(MultiHeadPlan.of, width=width, heads=heads, **options)

    def forward(self, x: Tensor, context: Tensor | None = None, **options: Any) -> Any:
        """Takes `attention`'s options, `attention_mask` and `padding_mask` (true is visible)."""
        return self._run(x, context, **options)

    @classmethod
    def from_layer(cls, layer: nn.MultiHeadAttention, **options: Any) -> Self:
        """A copy of a Paddle attention layer, with its weights, dropout and training mode."""
        if not isinstance(layer, nn.MultiHeadAttention):
            raise TypeError(f"layer must be a paddle.nn.MultiHeadAttention, got {type(layer)}.")
        maps = (layer.q_proj, layer.k_proj, layer.v_proj, layer.out_proj)
        tensors = [getattr(linear, part) for part in ("weight", "bias") for linear in maps]
        weights = MhaWeights(*(None if t is None else memory.to_numpy(t) for t in tensors))
        own = {name: options.pop(name) for name in _PADDLE_OPTIONS if name in options}
        options = {"dropout": layer.dropout, **options}
        plan, values = MultiHeadPlan.holding(weights, layer.num_heads, **options)
        made = cls(**vars(plan), **{"dtype": weights.output.dtype.name, **own})
        for name, value in values.items():
            parameter = getattr(made, name)
            parameter.set_value(memory.from_numpy(value).astype(parameter.dtype))
        return made if layer.training else made.eval()


@register_attention("compositional")
class CompositionalAttention(_Layer):
    """Compositional attention, with the options of `opspec.plugin.CompositionalPlan`.

    `in_projection` is a layer that replaces the projections of the query, the key and the value.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        in_projection: nn.Layer | None = None,
        **options: Unpack[_CompositionalOptions],
    ) -> None:
        make_plan = partial(CompositionalPlan.around, in_projection)
        super().__init__(make_plan, width=width, heads=heads, **options)
        self.in_projection = in_projection

    def forward(
        self, query: Tensor, key: Tensor | None = None, value: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Takes `seed`, `attention_mask` and `padding_mask` (true is visible)."""
        return self._run(query, key, value, **options)

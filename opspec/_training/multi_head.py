"""The multi-head attention layer."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from opspec._adapters.framework import Framework
from opspec._base.tracer_marks import frame_fallback, unconverted
from opspec._contracts import Array, Call, check
from opspec._dispatch.operators import get
from opspec._dispatch.registry import framework_of
from opspec._training.plan import LayerPlan, Parameter, linear_map
from opspec._weights import MhaWeights
from opspec.ops.attention import Causal, validate_causal


class MultiHeadOptions(TypedDict, total=False):
    """The keywords of `MultiHeadPlan`, for type checkers."""

    depth: int | None
    out_width: int | None
    cross: bool
    context_width: int | None
    causal: Causal
    dropout: float
    use_bias: bool
    batch_first: bool
    input_norm: bool
    norm_eps: float
    return_bias: bool
    return_normalized: bool


@dataclass(frozen=True)
class MultiHeadPlan(LayerPlan):
    """Multi-head attention, with its projections packed head by head.

    Args:
        width: Of the input.
        heads: How many there are.
        depth: The width of a head; by default `width / heads`.
        out_width: By default `width`.
        cross: Take keys and values from a second input, the context.
        context_width: By default `width`.
        causal: As for `attention`.
        dropout: On the attention weights, in training.
        use_bias: In every projection.
        batch_first: If false, inputs and outputs are (length, batch, width).
        input_norm: Pass the input, but not the context, through a layer norm with `norm_eps`.
        return_bias: Leave the output bias for the caller to add, and return it second.
        return_normalized: Also return the input after its norm, last.
    """

    title: ClassVar[str] = "MultiHeadAttention"
    width: int
    heads: int
    _: KW_ONLY
    depth: int | None = None
    out_width: int | None = None
    cross: bool = False
    context_width: int | None = None
    causal: Causal = False
    dropout: float = 0.0
    use_bias: bool = True
    batch_first: bool = True
    input_norm: bool = False
    norm_eps: float = 1e-5
    return_bias: bool = False
    return_normalized: bool = False

    def __post_init__(self) -> None:
        call = Call(self.title, vars(self))
        for name in ("width", "heads", "depth", "out_width", "context_width"):
            if call[name] is not None or name in ("width", "heads"):
                check.integer(call, name, 1)
        for name in ("cross", "use_bias", "batch_first", "input_norm"):
            check.flag(call, name)
        validate_causal(call)
        check.number(call, "dropout", 0, 1)
        check.number(call, "norm_eps", 0)
        if self.depth is None and self.width % self.heads:
            problem = f"heads must divide width={self.width}, got {self.heads}. Or give depth."
            check.refuse(call, problem)
        if self.context_width is not None and not self.cross:
            check.refuse(call, f"context_width={self.context_width} needs cross=True.")
        for name, needed in (("return_bias", "use_bias"), ("return_normalized", "input_norm")):
            if check.flag(call, name) and not call[needed]:
                check.refuse(call, f"{name}=True needs {needed}=True.")

    @property
    def _depth(self) -> int:
        return self.depth or self.width // self.heads

    def parameters(self) -> dict[str, Parameter]:
        inner, biased = self.heads * self._depth, self.use_bias
        if self.cross:
            found = linear_map("query_", self.width, inner, biased)
            found |= linear_map("kv_", self.context_width or self.width, 2 * inner, biased)
        else:
            found = linear_map("qkv_", self.width, 3 * inner, biased)
        found |= linear_map("output_", inner, self.out_width or self.width, biased)
        if self.input_norm:
            found["norm_weight"] = Parameter((self.width,), "gain")
            found["norm_bias"] = Parameter((self.width,), "bias")
        return found

    @unconverted
    def forward(
        self,
        layer: Any,
        training: bool,
        x: Array,
        context: Array | None = None,
        *,
        attention_mask: Array | None = None,
        padding_mask: Array | None = None,
        **options: Any,
    ) -> Any:
        """`attention_mask` is the `mask` of `attention`, and `options` are its others.

        `padding_mask` is boolean, (batch, keys) in either layout, and true for a real key.
        """
        frame_fallback()(recursive=True)
        self._check_inputs(x, context, options)
        framework = framework_of(self.title, {"x": x})
        xp = framework.namespace()
        if self.input_norm:
            x = get("layer_norm")(x, layer.norm_weight, layer.norm_bias, eps=self.norm_eps)

        def heads_of(prefix: str, source: Array, parts: int) -> list[Array]:
            packed = self._project(layer, training, prefix, source, self.use_bias)
            shape = (*framework.shape(packed)[:2], self.heads, parts, self._depth)
            order = (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
            unpacked = xp.unstack(xp.reshape(packed, shape), axis=3)
            return [xp.permute_dims(part, order) for part in unpacked]

        if self.cross:
            q, k, v = heads_of("query_", x, 1) + heads_of("kv_", context, 2)
        else:
            q, k, v = heads_of("qkv_", x, 3)
        mask = with_padding(self.title, framework, attention_mask, padding_mask)
        options = {"causal": self.causal, "dropout": self.dropout, **options}
        if not training:
            options["dropout"] = 0.0
        attended = get("attention")(q, k, v, mask=mask, **options)
        attended = xp.permute_dims(attended, (0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        joined = xp.reshape(attended, (*framework.shape(attended)[:2], self.heads * self._depth))
        adds_bias = self.use_bias and not self.return_bias
        y = self._project(layer, training, "output_", joined, adds_bias)

        extras = [xp.astype(layer.output_bias, y.dtype, copy=False)] if self.return_bias else []
        extras += [x] if self.return_normalized else []
        return (y, *extras) if extras else y

    def _check_inputs(self, x: Array, context: Array | None, options: dict[str, Any]) -> None:
        axes = "batch, length" if self.batch_first else "length, batch"
        self._check_input("x", x, axes, self.width)
        if self.cross and context is None:
            raise TypeError(f"{self.title}: with cross=True it needs a context. Pass one.")
        if context is not None and not self.cross:
            raise TypeError(f"{self.title}: got a context. Build the layer with cross=True.")
        if context is not None:
            self._check_input("context", context, axes, self.context_width or self.width)
        for name in ("mask", "return_lse"):
            if name in options:
                advice = " Pass attention_mask or padding_mask." if name == "mask" else ""
                raise TypeError(f"{self.title}: it takes no {name}.{advice}")

    @classmethod
    def holding(
        cls, weights: MhaWeights, heads: int, **options: Any
    ) -> tuple[Self, dict[str, NDArray[Any]]]:
        """The plan that fits another layer's `weights`, as NumPy arrays, and its parameters."""
        query, key, value, output = weights[:4]
        if not key.shape == value.shape == (len(key), query.shape[1]):
            raise ValueError(
                f"{cls.title}: keys and values need one input width and the depth of the queries, "
                f"got weights of shapes {query.shape}, {key.shape} and {value.shape}. "
                'Use opspec.get("mha") or opspec.get("attention") for these.'
            )
        cross = options.pop("cross", len(key) != len(query))
        if fixed := options.keys() & {"depth", "out_width", "context_width", "use_bias"}:
            raise TypeError(f"{cls.title}: {min(fixed)} follows from the layer. Leave it out.")
        plan = cls.of(
            width=len(query),
            heads=heads,
            depth=query.shape[1] // heads,
            out_width=output.shape[1],
            cross=cross,
            context_width=len(key) if cross or len(key) != len(query) else None,
            use_bias=any(bias is not None for bias in weights[4:]),
            **options,
        )
        maps = {"query_": [0], "kv_": [1, 2]} if cross else {"qkv_": [0, 1, 2]}
        biases = [
            np.zeros_like(weight[0]) if bias is None else bias
            for weight, bias in zip(weights[:4], weights[4:], strict=True)
        ]
        values = {"output_weight": output, "output_bias": biases[3]}
        for prefix, parts in maps.items():
            values[f"{prefix}weight"] = _packed([weights[part] for part in parts], heads)
            values[f"{prefix}bias"] = _packed([biases[part] for part in parts], heads)
        return plan, {name: values[name] for name in plan.parameters() if name in values}


def _packed(parts: list[Any], heads: int) -> NDArray[Any]:
    leading = parts[0].shape[:-1]
    by_head = [part.reshape(*leading, heads, -1) for part in parts]
    return np.stack(by_head, axis=-2).reshape(*leading, -1)


def with_padding(
    title: str, framework: Framework, mask: Array | None, padding: Array | None
) -> Array | None:
    """One mask for `attention`, which also hides the keys where `padding` is false."""
    if mask is not None and len(getattr(mask, "shape", ())) == 3:  # (batch, length, keys)
        mask = framework_of(title, {"attention_mask": mask}).namespace().expand_dims(mask, axis=1)
    if padding is None:
        return mask
    xp = framework.namespace()
    info = framework_of(title, {"padding_mask": padding}).describe(padding)
    if info.dtype != "bool" or info.ndim != 2:
        raise TypeError(
            f"{title}: padding_mask must be boolean and (batch, keys), true for a real key; got "
            f"{check.describe(info)}. If 0 marks padding, pass padding_mask != 0."
        )
    batch, keys = framework.shape(padding)
    padding = xp.reshape(padding, (batch, 1, 1, keys))
    if mask is None:
        return padding
    other = framework.describe(mask)
    pairs = zip(other.shape[::-1], (info.shape[1], None, None, info.shape[0]), strict=False)
    if any(a is not None and b is not None and a != 1 and b != 1 and a != b for a, b in pairs):
        raise ValueError(
            f"{title}: attention_mask of shape {other.shape} and padding_mask of shape "
            f"{info.shape} must have the same batch and keys."
        )
    if "float" in other.dtype:
        return xp.where(padding, mask, xp.full_like(mask, -math.inf))
    return xp.logical_and(padding, mask) if other.dtype == "bool" else mask  # To be refused.

"""The compositional attention layer."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar, Self, TypedDict

from opspec._adapters.framework import Framework
from opspec._base.tracer_marks import frame_fallback, unconverted
from opspec._contracts import Array, Call, check
from opspec._dispatch.operators import get
from opspec._dispatch.registry import framework_of
from opspec._training.multi_head import with_padding
from opspec._training.plan import LayerPlan, Parameter
from opspec._training.recipes import current_fp8
from opspec._weights import CompositionalWeights
from opspec.ops._maps import join_heads, split_heads
from opspec.ops.attention import Causal, validate_causal
from opspec.ops.compositional_attention import Scorer

_INPUTS = ("query", "key", "value")


class CompositionalOptions(TypedDict, total=False):
    """The keywords of `CompositionalPlan`, for type checkers."""

    rules: int | None
    value_width: int | None
    selection_width: int | None
    scorer: Scorer
    q_compose: bool
    projections: str
    use_bias: bool
    causal: Causal
    dropout: float


@dataclass(frozen=True)
class CompositionalPlan(LayerPlan):
    """The operator `compositional_attention`, with its weights.

    Args:
        width: Of the inputs and the output.
        heads: How many searches there are. They split `width`.
        rules: How many sets of values there are; by default `heads`. They split `value_width`.
        value_width: Of all rules together; by default `width`.
        selection_width: Of the query that chooses a rule; by default `width / heads`.
        scorer: "linear", "nonlinear" or "qk".
        q_compose: Make that query from each head's own, and not from the input.
        projections: "shared" has one map for queries, keys and values, and "separate" three.
            With "custom", the layer's `in_projection(query, key, value)` returns all three.
        use_bias: In every map.
        causal: As for `attention`.
        dropout: On the attention weights, in training.
    """

    title: ClassVar[str] = "CompositionalAttention"
    width: int
    heads: int
    _: KW_ONLY
    rules: int | None = None
    value_width: int | None = None
    selection_width: int | None = None
    scorer: Scorer = "linear"
    q_compose: bool = False
    projections: str = "shared"
    use_bias: bool = True
    causal: Causal = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        call = Call(self.title, vars(self))
        for name in ("width", "heads", "rules", "value_width", "selection_width"):
            if call[name] is not None or name in ("width", "heads"):
                check.integer(call, name, 1)
        check.word(call, "scorer", ("linear", "nonlinear", "qk"))
        check.word(call, "projections", ("shared", "separate", "custom"))
        check.flag(call, "q_compose")
        check.flag(call, "use_bias")
        validate_causal(call)
        check.number(call, "dropout", 0, 1)
        values = self.value_width or self.width
        for parts, count, whole, size in (
            ("heads", self.heads, "width", self.width),
            ("rules", self._rules, "value_width", values),
        ):
            if size % count:
                check.refuse(call, f"{parts} must divide {whole}={size}, got {count}.")
        if self.projections == "shared" and values != self.width:
            check.refuse(call, f'value_width={values} needs projections="separate".')

    @classmethod
    def around(cls, in_projection: object, **options: Any) -> Self:
        """The plan of a layer that has this `in_projection`, which may be `None`."""
        plan = cls.of(**({} if in_projection is None else {"projections": "custom"}) | options)
        if (plan.projections == "custom") != (in_projection is not None):
            raise ValueError(
                f'{cls.title}: projections="custom" and in_projection go together, got '
                f"{plan.projections!r} and {in_projection!r}."
            )
        return plan

    @property
    def _rules(self) -> int:
        return self.rules or self.heads

    def _shapes(self) -> dict[str, tuple[int, int]]:
        width, depth, values = self.width, self.width // self.heads, self.value_width or self.width
        rule, selector = values // self._rules, self.selection_width or depth
        inputs = {"query": (width, width), "key": (width, width), "value": (width, values)}
        count = {"custom": 0, "shared": 1, "separate": 3}[self.projections]
        scorers = {
            "linear": {"score": (rule + selector, 1)},
            "nonlinear": {"hidden": (rule + selector, selector), "score": (selector, 1)},
            "qk": {"score": (rule, selector)},
        }
        return {
            **{name: inputs[name] for name in _INPUTS[:count]},
            "selection": (depth, selector) if self.q_compose else (width, self.heads * selector),
            **scorers[self.scorer],
            "output": (self.heads * rule, width),
        }

    def parameters(self) -> dict[str, Parameter]:
        """The parameters are initialised as in the authors' implementation, in xFormers."""
        found = {}
        for name, (rows, columns) in self._shapes().items():
            gain = math.sqrt(0.5) if self.scorer == "qk" and name != "output" else 1
            bound = rows**-0.5 if name in _INPUTS else gain * math.sqrt(6 / (rows + columns))
            found[f"{name}_weight"] = Parameter((rows, columns), "weight", bound)
            if self.use_bias:
                bias_bound = None if name == "output" else rows**-0.5
                found[f"{name}_bias"] = Parameter((columns,), "bias", bias_bound)
        return found

    def _fp8_maps(self) -> list[str]:
        # The scorer's maps are too narrow to gain anything.
        return [f"{name}_" for name in self._shapes() if name in (*_INPUTS, "output")]

    @unconverted
    def forward(
        self,
        layer: Any,
        training: bool,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        *,
        attention_mask: Array | None = None,
        padding_mask: Array | None = None,
        seed: int | Array | None = None,
    ) -> Array:
        """`key` is by default `query`, and `value` is `key`. The masks are as for multi-head."""
        frame_fallback()(recursive=True)
        key = query if key is None else key
        inputs = (query, key, key if value is None else value)
        for name, x in zip(_INPUTS, inputs, strict=True):
            self._check_input(name, x, "batch, length", self.width)
        framework = framework_of(self.title, {"query": query})
        options = {
            "mask": with_padding(self.title, framework, attention_mask, padding_mask),
            "causal": self.causal,
            "dropout": self.dropout if training else 0.0,
            "seed": seed,
        }
        if self.projections == "custom" or current_fp8() is not None:
            return self._by_parts(layer, training, framework, inputs, options)
        return get("compositional_attention")(
            *inputs,
            self._weights(layer),
            heads=self.heads,
            rules=self._rules,
            scorer=self.scorer,
            q_compose=self.q_compose,
            **options,
        )

    def _own_name(self, name: str) -> str:
        return "query" if name in _INPUTS and self.projections == "shared" else name

    def _weights(self, layer: Any) -> CompositionalWeights:
        names = [*_INPUTS, *self._shapes()]
        found = {name: getattr(layer, f"{self._own_name(name)}_weight") for name in names}
        if self.use_bias:
            found |= {f"{n}_bias": getattr(layer, f"{self._own_name(n)}_bias") for n in names}
        return CompositionalWeights(**found)

    def _by_parts(
        self,
        layer: Any,
        training: bool,
        framework: Framework,
        inputs: tuple[Array, ...],
        options: dict[str, Any],
    ) -> Array:
        """The operator, composed of smaller ones so that its projections can be custom or fp8."""
        xp, shape = framework.namespace(), framework.shape

        def linear(name: str, x: Array) -> Array:
            bias = getattr(layer, f"{name}_bias") if self.use_bias else None
            return get("linear")(x, getattr(layer, f"{name}_weight"), bias)

        project = partial(self._project, layer, training, biased=self.use_bias)
        if self.projections == "custom":
            q, k, v = layer.in_projection(*inputs)
        elif self.projections == "separate":
            q, k, v = [project(f"{n}_", x) for n, x in zip(_INPUTS, inputs, strict=True)]
        else:  # In one call, so that the shared map's fp8 scales advance once a step.
            joint = project("query_", xp.concat(inputs, axis=1))
            length, end = shape(inputs[0])[1], shape(inputs[0])[1] + shape(inputs[1])[1]
            q, k, v = joint[:, :length], joint[:, length:end], joint[:, end:]
        q = split_heads(xp, shape, xp.multiply(q, (self.width // self.heads) ** -0.5), self.heads)
        k = split_heads(xp, shape, k, self.heads)
        v = xp.broadcast_to(xp.expand_dims(v, axis=1), (*shape(k)[:3], v.shape[2]))
        retrieved = get("attention")(q, k, v, scale=1.0, **options)
        retrieved = xp.reshape(retrieved, (*shape(q)[:3], self._rules, v.shape[3] // self._rules))
        if self.q_compose:
            selector = linear("selection", q)
        else:
            selector = split_heads(xp, shape, linear("selection", inputs[0]), self.heads)
        scores = self._scores(framework, linear, retrieved, xp.expand_dims(selector, axis=3))
        mixture = get("softmax")(scores, axis=-2)
        mixed = xp.astype(xp.sum(xp.multiply(mixture, retrieved), axis=-2), q.dtype, copy=False)
        return project("output_", join_heads(xp, shape, mixed))

    def _scores(
        self, framework: Framework, linear: Callable[..., Array], retrieved: Array, selector: Array
    ) -> Array:
        xp, width = framework.namespace(), selector.shape[4]
        if self.scorer == "qk":
            products = xp.multiply(linear("score", retrieved), selector)
            return xp.multiply(xp.sum(products, axis=-1, keepdims=True), width**-0.5)
        each = xp.broadcast_to(selector, (*framework.shape(retrieved)[:4], width))
        both = xp.concat([retrieved, each], axis=-1)
        if self.scorer == "nonlinear":
            hidden = linear("hidden", both)
            both = xp.where(hidden == 0, 0.0, xp.clip(hidden, 0.0, None))  # With no slope at 0.
        return linear("score", both)

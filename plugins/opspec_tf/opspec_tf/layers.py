"""opspec's layers as Keras layers. docs/guides/training.md lists their options."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypedDict, Unpack

import keras
import tensorflow as tf
from tensorflow import Tensor

from opspec import MhaWeights
from opspec.plugin import (
    CompositionalOptions,
    CompositionalPlan,
    LayerRegistry,
    LinearPlan,
    MultiHeadOptions,
    MultiHeadPlan,
)
from opspec_tf.private_api import keras_mask

__all__ = [
    "CompositionalAttention",
    "Linear",
    "MultiHeadAttention",
    "build_attention",
    "register_attention",
]

_REGISTRY = LayerRegistry()
register_attention, build_attention = _REGISTRY.register, _REGISTRY.build

_serializable = keras.saving.register_keras_serializable("opspec")
_BASE_OPTIONS = ("activity_regularizer", "autocast", "dtype", "name", "trainable")
_WEIGHT_ARGS = {
    f"{target}_{option}": module
    for target in ("kernel", "bias")
    for option, module in (
        ("initializer", keras.initializers),
        ("regularizer", keras.regularizers),
        ("constraint", keras.constraints),
    )
}


class _KerasOptions(TypedDict, total=False):
    activity_regularizer: Any
    autocast: Any
    dtype: Any
    name: Any
    trainable: Any
    kernel_initializer: Any
    kernel_regularizer: Any
    kernel_constraint: Any
    bias_initializer: Any
    bias_regularizer: Any
    bias_constraint: Any


class _LinearOptions(_KerasOptions, total=False):
    use_bias: bool


class _MultiHeadOptions(_KerasOptions, MultiHeadOptions):
    pass


class _CompositionalOptions(_KerasOptions, CompositionalOptions):
    pass


class _Layer(keras.layers.Layer):
    """A layer that is given its widths, and so makes its weights without waiting for `build`."""

    def __init__(self, make_plan: Callable[..., Any], **options: Any) -> None:
        super().__init__(**{name: options.pop(name) for name in _BASE_OPTIONS if name in options})
        given = {name: options.pop(name, None) for name in _WEIGHT_ARGS}
        self._weight_args = {k: _WEIGHT_ARGS[k].get(v) for k, v in given.items() if v is not None}
        self.plan = make_plan(**options)
        self.supports_masking = True
        for name, parameter in self.plan.parameters().items():
            setattr(self, name, self._add_parameter(name, *parameter))
        for name, values in self.plan.state().items():
            start = keras.initializers.Constant(values.flat[0].item())
            settings = {"name": name, "trainable": False, "autocast": False}
            setattr(self, name, self.add_weight(values.shape, start, values.dtype.name, **settings))

    def _add_parameter(
        self, name: str, shape: tuple[int, ...], kind: str, bound: float | None
    ) -> keras.Variable:
        prefix = "kernel_" if kind == "weight" else "bias_"
        chosen = {
            option.removeprefix(prefix): value
            for option, value in self._weight_args.items()
            if option.startswith(prefix) and not name.startswith("norm_")
        }
        start = chosen.get("initializer")
        if isinstance(start, keras.Initializer):  # A shared instance repeats its numbers.
            chosen["initializer"] = start.from_config(start.get_config())
        elif start is None and bound is not None:
            chosen["initializer"] = keras.initializers.RandomUniform(-bound, bound)
        elif start is None:
            chosen["initializer"] = {"weight": "glorot_uniform", "gain": "ones"}.get(kind, "zeros")
        # Float32 weights stay uncast: the operators take them, and fp8 is then rounded only once.
        return self.add_weight(shape, name=name, autocast=self.dtype != "float32", **chosen)

    def build(self, input_shape: Any) -> None:
        pass

    def get_config(self) -> dict[str, Any]:
        args = {name: _WEIGHT_ARGS[name].serialize(v) for name, v in self._weight_args.items()}
        return {**super().get_config(), **vars(self.plan), **args}


class _Attention(_Layer):
    def __init__(self, make_plan: Callable[..., Any], seed: int | None, **options: Any) -> None:
        super().__init__(make_plan, **options)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed) if self.plan.dropout else None

    def _seed_for(self, training: bool | None, given: Any) -> Any:
        if given is not None or not training or self.seed_generator is None:
            return given
        seed, count = tf.unstack(tf.cast(self.seed_generator.next(), tf.int64))
        # The replicas' generators are in step, but their examples need masks of their own.
        context = tf.distribute.get_replica_context()
        replica = tf.cast(context.replica_id_in_sync_group if context else 0, tf.int64)
        return tf.bitwise.bitwise_xor(seed * 2**32, replica * 2**48 + count)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "seed": self.seed}


@_serializable
class Linear(_Layer):
    """`x @ weight + bias`, in fp8 under `opspec.fp8_autocast`. `weight` is (width, out_width)."""

    def __init__(self, width: int, out_width: int, **options: Unpack[_LinearOptions]) -> None:
        super().__init__(LinearPlan.of, width=width, out_width=out_width, **options)

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        return self.plan.forward(self, bool(training), x)


@register_attention("multi_head")
@_serializable
class MultiHeadAttention(_Attention):
    """Self or cross attention, with the options of `opspec.plugin.MultiHeadPlan`."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        seed: int | None = None,
        **options: Unpack[_MultiHeadOptions],
    ) -> None:
        super().__init__(MultiHeadPlan.of, seed, width=width, heads=heads, **options)

    def call(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        # Keras refuses tensors and other values together in one `**options`.
        bias: Tensor | None = None,
        key_lengths: Tensor | None = None,
        segments: tuple[Tensor, Tensor] | None = None,
        seed: int | Tensor | None = None,
        training: bool | None = None,
        **options: Any,
    ) -> Any:
        """True in a mask means visible. `padding_mask` defaults to the keys' Keras mask."""
        if padding_mask is None:
            padding_mask = keras_mask(x if context is None else context)
            if padding_mask is not None and not self.plan.batch_first:
                padding_mask = tf.transpose(padding_mask)
        return self.plan.forward(
            self,
            bool(training),
            x,
            context,
            attention_mask=attention_mask,
            padding_mask=padding_mask,
            bias=bias,
            key_lengths=key_lengths,
            segments=segments,
            seed=self._seed_for(training, seed),
            **options,
        )

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        extras = [None] * self.plan.return_bias + [previous_mask] * self.plan.return_normalized
        return (previous_mask, *extras) if extras else previous_mask

    @classmethod
    def from_layer(cls, layer: keras.layers.MultiHeadAttention, **options: Any) -> Self:
        """A copy of a Keras attention layer, with its weights, dropout and dtype policy."""
        weights, config = _weights_of(layer), layer.get_config()
        own = {key: options.pop(key) for key in (*_BASE_OPTIONS, *_WEIGHT_ARGS) if key in options}
        own = {"dtype": layer.dtype_policy, "trainable": layer.trainable, **own}
        seed = options.pop("seed", config["seed"])
        options = {"dropout": config["dropout"], **options}
        plan, values = MultiHeadPlan.holding(weights, config["num_heads"], **options)
        made = cls(**vars(plan), seed=seed, **own)
        for name, value in values.items():
            getattr(made, name).assign(value)
        return made


def _weights_of(layer: keras.layers.MultiHeadAttention) -> MhaWeights:
    if not isinstance(layer, keras.layers.MultiHeadAttention):
        raise TypeError(f"layer must be a keras.layers.MultiHeadAttention, got {type(layer)}.")
    if not layer.built:
        raise ValueError(f"layer {layer.name!r} has no weights yet. Call it or build it first.")
    maps = (layer.query_dense, layer.key_dense, layer.value_dense, layer.output_dense)
    config = layer.get_config()
    unmatched = {
        "a gate": config.get("use_gate"),
        "a sliding_window": config.get("sliding_window") is not None,
        "inputs that are not (batch, length, width)": maps[0].equation != "abc,cde->abde",
        "other attention_axes": tuple(config["attention_axes"] or (1,)) != (1,),
        "an output_shape of several axes": len(maps[3].kernel.shape) != 3,
    }
    for feature, is_present in unmatched.items():
        if is_present:
            raise ValueError(f"layer has {feature}, which opspec's lacks. Keep Keras's for it.")
    *inputs, output = (keras.ops.convert_to_numpy(dense.kernel) for dense in maps)
    matrices = [kernel.reshape(len(kernel), -1) for kernel in inputs]
    matrices.append(output.reshape(-1, output.shape[-1]))
    biases = [dense.bias.numpy().reshape(-1) for dense in maps if dense.bias is not None]
    return MhaWeights(*matrices, *biases)


@register_attention("compositional")
@_serializable
class CompositionalAttention(_Attention):
    """Compositional attention, with the options of `opspec.plugin.CompositionalPlan`.

    `in_projection` is a layer that replaces the projections of the query, the key and the value.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        in_projection: keras.Layer | None = None,
        seed: int | None = None,
        **options: Unpack[_CompositionalOptions],
    ) -> None:
        make_plan = partial(CompositionalPlan.around, in_projection)
        super().__init__(make_plan, seed, width=width, heads=heads, **options)
        self.in_projection = in_projection

    def call(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        seed: int | Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        """True in a mask means visible. `padding_mask` defaults to the keys' Keras mask."""
        if padding_mask is None:
            padding_mask = keras_mask(query if key is None else key)
        return self.plan.forward(
            self,
            bool(training),
            query,
            key,
            value,
            attention_mask=attention_mask,
            padding_mask=padding_mask,
            seed=self._seed_for(training, seed),
        )

    def get_config(self) -> dict[str, Any]:
        projection = keras.saving.serialize_keras_object(self.in_projection)
        return {**super().get_config(), "in_projection": projection}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        projection = keras.saving.deserialize_keras_object(config["in_projection"])
        return cls(**{**config, "in_projection": projection})

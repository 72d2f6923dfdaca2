"""The named tuples that callers put weights in. Importing them loads no operator."""

from numbers import Integral
from typing import NamedTuple

from opspec._base.tracer_marks import frame_fallback, unconverted
from opspec._base.trees import Array
from opspec._dispatch.registry import framework_of


class MhaWeights(NamedTuple):
    """The four linear maps of `mha`. Each weight is (in, out), with its columns head by head."""

    query: Array
    key: Array
    value: Array
    output: Array
    query_bias: Array | None = None
    key_bias: Array | None = None
    value_bias: Array | None = None
    output_bias: Array | None = None

    @classmethod
    @unconverted
    def from_packed(
        cls,
        qkv: Array,
        output: Array,
        qkv_bias: Array | None = None,
        output_bias: Array | None = None,
        *,
        interleaved_heads: int = 1,
    ) -> "MhaWeights":
        """Split a weight of shape (in, 3 * heads * depth). Gradients flow back to it.

        Its columns are [all queries | all keys | all values], and the parts are views. Where
        they are [query | key | value] for each head in turn, as in Megatron and Transformer
        Engine, give the number of heads as `interleaved_heads`.
        """
        frame_fallback()(recursive=True)
        query, key, value = _unpack("qkv", qkv, interleaved_heads)
        biases = (
            (None,) * 3 if qkv_bias is None else _unpack("qkv_bias", qkv_bias, interleaved_heads)
        )
        return cls(query, key, value, output, biases[0], biases[1], biases[2], output_bias)


def _unpack(name: str, packed: Array, heads: int) -> tuple[Array, ...]:
    xp = framework_of("from_packed", {name: packed}).namespace()
    if not isinstance(heads, Integral) or heads < 1:
        raise ValueError(f"from_packed: interleaved_heads must be 1 or more, got {heads!r}.")
    if len(packed.shape) == 0 or packed.shape[-1] % (3 * heads) != 0:
        raise ValueError(
            f"from_packed: the last axis of {name} must be a multiple of {3 * heads}, got shape "
            f"{tuple(packed.shape)}. If it is stored as (out, in), pass its transpose."
        )
    *leading, width = packed.shape
    parts = xp.reshape(packed, (*leading, heads, 3, width // (3 * heads)))
    return tuple(xp.reshape(parts[..., part, :], (*leading, width // 3)) for part in range(3))


class CompositionalWeights(NamedTuple):
    """The linear maps of `compositional_attention`. Each weight is (in, out)."""

    query: Array
    key: Array
    value: Array
    selection: Array
    score: Array
    output: Array
    hidden: Array | None = None
    query_bias: Array | None = None
    key_bias: Array | None = None
    value_bias: Array | None = None
    selection_bias: Array | None = None
    score_bias: Array | None = None
    output_bias: Array | None = None
    hidden_bias: Array | None = None

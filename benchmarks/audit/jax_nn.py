"""The functions of `jax.nn`, with JAX's own gradients. They need the plugin `opspec_jax`."""

from typing import Any

import jax

from opspec_conformance import declare

Array = Any

# As models run them. Without `jit`, each primitive is compiled for each shape.
_softmax = jax.jit(jax.nn.softmax, static_argnames="axis")
_gelu = jax.jit(jax.nn.gelu, static_argnames="approximate")
_attend = jax.jit(
    jax.nn.dot_product_attention, static_argnames=["is_causal", "local_window_size", "scale"]
)


@declare(
    op="softmax", fixed={"mask": [None, "bool"]}, precision="relaxed", leaves_open=["hidden-rows"]
)
def softmax(x: Array, mask: Array = None, axis: int = -1) -> Array:
    return _softmax(x, axis, where=mask)


@declare(op="gelu", precision="relaxed")
def gelu(x: Array, approximate: bool = False) -> Array:
    return _gelu(x, approximate)


@declare(op="layer_norm", precision="relaxed", leaves_open=["large-mean"])
def standardize(x: Array, eps: float = 1e-5) -> Array:
    return jax.nn.standardize(x, epsilon=eps)


@declare(op="layer_norm", precision="relaxed")
def standardize_stable(x: Array, eps: float = 1e-5) -> Array:
    return jax.nn.standardize(x, epsilon=eps, algorithm="stable")


@declare(
    op="attention",
    fixed={"mask": [None, "bool"], "causal": [False, True, "top_left"]},
    sizes={"value_depth": ["same"]},
    leaves_open=["hidden-rows"],
)
def dot_product_attention(
    q: Array, k: Array, v: Array, mask: Array = None, bias: Array = None, causal: Any = False,
    scale: Any = None, window: Any = None, key_lengths: Array = None,
) -> Array:  # fmt: skip
    lengths = None if key_lengths is None else key_lengths.clip(0, k.shape[2]).astype("int32")
    options = {"is_causal": bool(causal), "local_window_size": window, "scale": scale}
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return _attend(q, k, v, bias, mask, key_value_seq_lengths=lengths, **options).swapaxes(1, 2)


KERNELS = [softmax, gelu, standardize, standardize_stable, dot_product_attention]

"""The references against PyTorch's float64 autograd, and on a strict Array-API library."""

import math

import array_api_strict
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opspec
from opspec import _registry
from opspec._trees import arrays_of, map_arrays
from opspec._xp import ReferenceNamespace

rng = np.random.default_rng(0)
normal = rng.standard_normal


def torch_softmax(x, mask=None, bias=None, scale=1.0, axis=-1):
    scores = x * scale if bias is None else x * scale + bias
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return torch._safe_softmax(scores, axis)


def visible(batch, length, keys, causal, window, key_lengths, segments):
    """The contract's sentences, one element at a time."""
    allowed = torch.ones(batch, 1, length, keys, dtype=torch.bool)
    left, right = window or (math.inf, math.inf)
    for b, i, j in np.ndindex(batch, length, keys):
        valid = keys if key_lengths is None else min(max(int(key_lengths[b]), 0), keys)
        p = i + valid - length if causal == "bottom_right" else i
        same_segment = segments is None or bool(segments[0][b, i] == segments[1][b, j])
        in_reach = p - left <= j <= p + right and (j <= p or not causal)
        allowed[b, 0, i, j] = j < valid and in_reach and same_segment
    return allowed


def torch_attention(
    q, k, v, mask=None, bias=None, causal=False, scale=None, window=None, softcap=None,
    key_lengths=None, segments=None, return_lse=False,
):  # fmt: skip
    allowed = visible(len(q), q.shape[2], k.shape[2], causal, window, key_lengths, segments)
    if mask is not None and mask.dtype == torch.bool:
        allowed, mask = allowed & mask, None
    added = torch.zeros(*q.shape[:3], k.shape[2], dtype=q.dtype)
    added = sum((t for t in (mask, bias) if t is not None), added).masked_fill(~allowed, -math.inf)
    if softcap is None and not return_lse:
        return F.scaled_dot_product_attention(q, k, v, added, scale=scale, enable_gqa=True)
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5)
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + added
    output = torch._safe_softmax(scores, -1) @ v
    return (output, scores.logsumexp(-1)) if return_lse else output


def torch_mha(x, weights, heads, context=None, causal=False):
    source = (x if context is None else context).transpose(0, 1)
    future = torch.ones(x.shape[1], len(source), dtype=torch.bool).triu(1) if causal else None
    y, _ = F.multi_head_attention_forward(
        x.transpose(0, 1), source, source, x.shape[2], heads,
        None, torch.cat(weights[4:7]), None, None, False, 0.0,
        weights.output.T, weights.output_bias,
        attn_mask=future, use_separate_proj_weight=True,
        q_proj_weight=weights.query.T, k_proj_weight=weights.key.T, v_proj_weight=weights.value.T,
    )  # fmt: skip
    return y.transpose(0, 1)


PEERS = {
    "softmax": torch_softmax,
    "linear": lambda x, weight, bias=None: F.linear(x, weight.T, bias),
    "attention": torch_attention,
    "mha": torch_mha,
}


def qkv(length=5, keys=7, kv_heads=2):
    shapes = {"q": (2, 4, length, 3), "k": (2, kv_heads, keys, 3), "v": (2, kv_heads, keys, 6)}
    return {name: normal(shape) for name, shape in shapes.items()}


def mha_weights(context_width):
    shapes = [(6, 6), (context_width, 6), (context_width, 6), (6, 6), 6, 6, 6, 6]
    return opspec.MhaWeights(*map(normal, shapes))


HIDES_A_ROW = (rng.random((5, 7)) < 0.6) & (np.arange(5) != 2)[:, None]
IDS = (np.array([[0, 0, 1, 1, 5]] * 2), np.array([[0, 1, 0, 1, 1, 2, 2]] * 2))
CALLS = [
    ("softmax", {"x": normal((3, 5, 7))}),
    ("softmax", {"x": normal((3, 5, 7)), "mask": HIDES_A_ROW, "bias": normal((3, 1, 7))}),
    ("softmax", {"x": normal((5, 7)), "mask": normal(7), "bias": normal((5, 1)), "axis": 0}),
    ("softmax", {"x": normal(4), "bias": normal(4), "scale": -0.3}),
    ("linear", {"x": normal((2, 3, 4)), "weight": normal((4, 5)), "bias": normal(5)}),
    ("linear", {"x": normal(4), "weight": normal((4, 5))}),
    ("linear", {"x": normal((3, 0)), "weight": normal((0, 5)), "bias": normal(5)}),
    ("attention", qkv()),
    ("attention", qkv(7, 7, 4) | {"causal": True, "scale": 0.7}),
    ("attention", qkv() | {"mask": HIDES_A_ROW, "bias": normal((4, 1, 7))}),
    ("attention", qkv(7, 5, 1) | {"causal": "bottom_right", "mask": normal((2, 1, 1, 5))}),
    ("attention", qkv() | {"causal": "top_left", "window": (1, 2**62)}),
    ("attention", qkv() | {"causal": "bottom_right", "key_lengths": np.array([3, 99])}),
    ("attention", qkv() | {"window": (2, 1), "key_lengths": np.array([-1, 6])}),
    ("attention", qkv() | {"segments": IDS}),
    ("attention", qkv() | {"softcap": 0.8, "bias": normal((5, 7)), "return_lse": True}),
    ("mha", {"x": normal((2, 5, 6)), "weights": mha_weights(6), "heads": 2, "causal": True}),
    (
        "mha",
        {
            "x": normal((2, 5, 6)),
            "weights": mha_weights(4),
            "heads": 3,
            "context": normal((2, 7, 4)),
        },
    ),
]
each_call = pytest.mark.parametrize(("op", "given"), CALLS)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def run_reference(framework, op, given):
    """The results, the cotangents used, and the gradients, as NumPy arrays."""
    contract, xp = _registry.contract(op), ReferenceNamespace(framework)
    arguments = map_arrays(lambda _, x: framework.from_numpy(x), contract.bind((), given))
    results = as_tuple(contract.reference(xp, **arguments))
    cotangents = [np.random.default_rng(1).standard_normal(result.shape) for result in results]
    converted = tuple(map(framework.from_numpy, cotangents))
    gradients = contract.gradient(xp, converted if converted[1:] else converted[0], **arguments)
    gradients = {path: framework.to_numpy(x) for path, x in gradients.items()}
    return [framework.to_numpy(result) for result in results], cotangents, gradients


@each_call
def test_reference_agrees_with_torch_autograd(op, given):
    results, cotangents, gradients = run_reference(_registry.framework("numpy"), op, given)

    has_gradient = _registry.contract(op).has_gradient
    tensors = map_arrays(lambda path, x: torch.tensor(x, requires_grad=has_gradient(path)), given)
    expected = as_tuple(PEERS[op](**tensors))
    torch.autograd.backward(expected, list(map(torch.from_numpy, cotangents)))
    wanted = {path: x.grad for path, x in arrays_of(tensors).items() if x.requires_grad}

    assert gradients.keys() == wanted.keys()
    for got, want in zip(
        [*results, *map(gradients.get, wanted)], [*expected, *wanted.values()], strict=True
    ):
        np.testing.assert_allclose(got, want.detach().numpy(), rtol=1e-11, atol=1e-12, strict=True)


class Strict(opspec.Framework):
    name = "strict"

    def owns(self, value):
        return type(value).__module__.startswith("array_api_strict")

    def to_numpy(self, array):
        return np.from_dlpack(array)

    def from_numpy(self, array):
        return array_api_strict.asarray(array)

    def namespace(self):
        return array_api_strict


@pytest.mark.parametrize(
    ("op", "given"), [*CALLS, ("attention", qkv() | {"dropout": 0.4, "seed": 7})]
)
def test_reference_runs_on_array_api_strict(op, given):
    np.testing.assert_equal(
        run_reference(Strict(), op, given), run_reference(_registry.framework("numpy"), op, given)
    )


def test_dropout_gradient_is_that_of_the_forward_pass():
    given = qkv() | {"dropout": 0.4, "seed": 7, "causal": "top_left"}
    _, (cotangent,), gradients = run_reference(_registry.framework("numpy"), "attention", given)
    attention = opspec.get("attention", backend="reference")
    for name in "qkv":
        step = 1e-6 * normal(given[name].shape)
        ahead, behind = (attention(**given | {name: given[name] + s}) for s in (step, -step))
        change = np.vdot(ahead - behind, cotangent) / 2
        assert change == pytest.approx(np.vdot(gradients[name], step), rel=1e-6)

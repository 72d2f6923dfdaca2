"""Every reference against a peer in PyTorch's float64, and on a strict Array-API library."""

import itertools
import math
from pathlib import Path

import array_api_strict
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opspec
from opspec._base.trees import arrays_of, map_arrays
from opspec._contracts.primitives import ReferenceNamespace
from opspec._dispatch import registry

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


def torch_compositional(
    query, key, value, weights, heads, rules=None, scorer="linear", q_compose=False, mask=None,
    causal=False,
):  # fmt: skip
    def project(name, x):
        return F.linear(x, getattr(weights, name).T, getattr(weights, f"{name}_bias"))

    q = project("query", query).unflatten(2, (heads, -1))
    q = q / math.sqrt(q.shape[3])
    k = project("key", key).unflatten(2, (heads, -1))
    v = project("value", value).unflatten(2, (rules or heads, -1))
    allowed = visible(len(q), q.shape[1], k.shape[1], causal, None, None, None)
    p = torch_softmax(torch.einsum("bihd,bjhd->bhij", q, k), allowed & (mask is None or mask))
    o = torch.einsum("bhij,bjrw->bihrw", p, v)
    u = project("selection", q if q_compose else query).reshape(*q.shape[:3], 1, -1)
    z = torch.cat([o, u.expand(*o.shape[:4], -1)], -1)
    if scorer == "qk":
        t = (u * project("score", o)).sum(-1, keepdim=True) / math.sqrt(u.shape[4])
    else:
        t = project("score", project("hidden", z).relu() if scorer == "nonlinear" else z)
    return project("output", (t.softmax(3) * o).sum(3).flatten(2))


def torch_rotary(x, cos, sin, interleaved=False):
    """As a product of complex numbers."""
    pairs = cos.shape[-1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = torch.complex(x[..., first], x[..., second]) * torch.complex(cos, sin).unsqueeze(-3)
    return x.index_copy(3, first, turned.real).index_copy(3, second, turned.imag)


def torch_cross_entropy(logits, labels, reduction="mean", **options):
    rows = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1).long()
    loss = F.cross_entropy(*rows, reduction=reduction, **options)
    return loss.reshape(labels.shape) if reduction == "none" else loss


def torch_dropout(x, rate, seed):
    """The contract leaves the bits to the kernel, so they are read off a call on ones."""
    kept = opspec.get("dropout")(np.ones(x.shape), rate=rate, seed=seed) != 0
    return x * torch.from_numpy(kept) / (1 - rate or 1)


FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def torch_fp8(x, scale, format):
    largest = torch.finfo(FP8[format]).max
    return (x.detach() * scale).float().clamp(-largest, largest).to(FP8[format]).double()


def torch_fp8_linear(
    x, weight, bias=None, x_scale=1, weight_scale=1, gradient_scale=1, format="hybrid"
):
    def straight_through(z, scale):
        return z + (torch_fp8(z, scale, "e4m3") / scale - z).detach()

    y = straight_through(x, x_scale) @ straight_through(weight, weight_scale)
    backward = "e5m2" if format == "hybrid" else "e4m3"
    y.register_hook(lambda dy: torch_fp8(dy, gradient_scale, backward) / gradient_scale)
    return y if bias is None else y + bias


def torch_update_fp8_scale(scale, history, format="e4m3", margin=0, power_of_two=False):
    amax = history.amax(0)
    ratio = torch.finfo(FP8[format]).max / amax
    updated = (2 ** ratio.log2().floor() if power_of_two else ratio) / 2**margin
    rolled = history.roll(-1, 0).index_fill(0, torch.tensor(0), 0)
    return updated.where((amax > 0) & amax.isfinite(), scale), rolled


def torch_adamw(params, grads, exp_avgs, exp_avg_sqs, step, **options):
    optimizer = torch.optim.AdamW(params, **options)
    for p, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        p.grad, optimizer.state[p] = g, {"step": step.double(), "exp_avg": m, "exp_avg_sq": v}
    optimizer.step()
    return params, exp_avgs, exp_avg_sqs, optimizer.state[params[0]]["step"].long()


def torch_unscale(grads, scale):
    found = torch.zeros(())
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found, torch.tensor(1 / scale))
    return grads, found.bool()


def torch_update_loss_scale(scale, good_steps, bad_steps, found_inf):
    torch._amp_update_scale_(scale, good_steps, found_inf.float(), 2.0, 0.5, 2000)
    return scale, good_steps, bad_steps


PEERS = {
    "softmax": torch_softmax,
    "linear": lambda x, weight, bias=None: F.linear(x, weight.T, bias),
    "attention": torch_attention,
    "mha": torch_mha,
    "compositional_attention": torch_compositional,
    "layer_norm": lambda x, **rest: F.layer_norm(x, x.shape[-1:], **rest),
    "rms_norm": lambda x, weight=None, eps=1e-6, offset=0: F.rms_norm(
        x, x.shape[-1:], None if weight is None else offset + weight, eps
    ),
    "rotary": torch_rotary,
    "gelu": lambda x, approximate=False: F.gelu(x, approximate="tanh" if approximate else "none"),
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "cross_entropy": torch_cross_entropy,
    "linear_cross_entropy": lambda x, weight, bias=None, **rest: torch_cross_entropy(
        F.linear(x, weight.T, bias), **rest
    ),
    "dropout": torch_dropout,
    "quantize_fp8": lambda x, scale, format="e4m3": (torch_fp8(x, scale, format), x.abs().max()),
    "fp8_linear": torch_fp8_linear,
    "update_fp8_scale": torch_update_fp8_scale,
    "adamw": torch_adamw,
    "unscale_gradients": torch_unscale,
    "update_loss_scale": torch_update_loss_scale,
}


def qkv(length=5, keys=7, kv_heads=2):
    shapes = {"q": (2, 4, length, 3), "k": (2, kv_heads, keys, 3), "v": (2, kv_heads, keys, 6)}
    return {name: normal(shape) for name, shape in shapes.items()}


def mha_weights(context_width):
    shapes = [(6, 6), (context_width, 6), (context_width, 6), (6, 6), 6, 6, 6, 6]
    return opspec.MhaWeights(*map(normal, shapes))


def compositional(scorer, q_compose, rules=3, has_bias=True):
    """Two heads of depth 4, rules of width 2, and a selection query of width 3."""
    shapes = {"query": (6, 8), "key": (4, 8), "value": (5, 2 * (rules or 2)), "output": (4, 7)}
    shapes["selection"] = (4, 3) if q_compose else (6, 6)
    shapes["score"] = {"linear": (5, 1), "nonlinear": (9, 1), "qk": (2, 3)}[scorer]
    if scorer == "nonlinear":
        shapes["hidden"] = (5, 9)
    if has_bias:
        shapes |= {f"{name}_bias": shape[1] for name, shape in shapes.items()}
    weights = opspec.CompositionalWeights(**{name: normal(s) / 2 for name, s in shapes.items()})
    inputs = {"query": normal((2, 5, 6)), "key": normal((2, 7, 4)), "value": normal((2, 7, 5))}
    options = {"heads": 2, "rules": rules, "scorer": scorer, "q_compose": q_compose}
    return inputs | {"weights": weights} | options


def drawn(**shapes):
    return {name: normal(shape) for name, shape in shapes.items()}


def labels(shape, classes, ignored=-100):
    """Every third is ignored, from the second on."""
    values = rng.integers(classes, size=shape)
    values.reshape(-1)[1::3] = ignored
    return {"labels": values}


def head(rows, classes):
    return drawn(x=(rows, 2), weight=(2, classes), bias=classes) | labels(rows, classes)


def adamw_state(step):
    names = ("params", "grads", "exp_avgs")
    state = {name: [normal((3, 4)), normal(5), normal(())] for name in names}
    squares = [rng.random((3, 4)), rng.random(5), rng.random(())]
    return state | {"exp_avg_sqs": squares, "step": np.array(step)}


def loss_scale(scale, good_steps, found_inf):
    counters = {"good_steps": np.array(good_steps, np.int32), "bad_steps": np.array(0, np.int32)}
    return counters | {"scale": np.array(scale, np.float32), "found_inf": np.array(found_inf)}


WIDE = np.array([-1e100, -800, -10.5, -10, -6, -1e-9, 0, 1e-9, 6, 10, 10.5, 800, 1e100])
AMAXES = np.array([[2, 0, 1, 3, 0.01], [8, 0, np.inf, np.nan, 0.02], [1, 0, 1, 1, 0.03]])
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
    *(
        ("compositional_attention", compositional(scorer, q_compose))
        for scorer, q_compose in itertools.product(("linear", "nonlinear", "qk"), (False, True))
    ),
    ("compositional_attention", compositional("qk", True, None, False) | {"mask": HIDES_A_ROW}),
    ("compositional_attention", compositional("nonlinear", False) | {"causal": "bottom_right"}),
    ("layer_norm", drawn(x=(2, 3, 7), weight=7, bias=7)),
    ("layer_norm", drawn(x=7, weight=7) | {"eps": 0.5}),
    ("layer_norm", drawn(x=(3, 1), bias=1)),
    ("layer_norm", {"x": 100 + normal((3, 7)), "eps": 0.0}),
    ("rms_norm", drawn(x=(2, 3, 7), weight=7)),
    ("rms_norm", drawn(x=7, weight=7) | {"eps": 0.5, "offset": 1.0}),
    ("rms_norm", {"x": 1e-3 * normal((3, 7))}),
    ("rotary", drawn(x=(2, 3, 5, 8), cos=(5, 4), sin=(5, 4))),
    ("rotary", drawn(x=(2, 3, 5, 8), cos=(2, 5, 4), sin=(2, 5, 4)) | {"interleaved": True}),
    ("rotary", drawn(x=(2, 2, 5, 7), cos=(2, 5, 2), sin=(2, 5, 2))),
    ("rotary", drawn(x=(2, 3, 5, 7), cos=(1, 5, 3), sin=(1, 5, 3)) | {"interleaved": True}),
    *(
        ("gelu", {"x": x, "approximate": approximate})
        for x, approximate in itertools.product((3 * normal((4, 9)), WIDE), (False, True))
    ),
    ("gelu", drawn(x=())),
    ("swiglu", drawn(gate=(3, 5), up=(3, 5))),
    ("swiglu", {"gate": WIDE, "up": normal(len(WIDE))}),
    *(
        ("cross_entropy", drawn(logits=(2, 4, 7)) | labels((2, 4), 7) | options)
        for reduction in ("mean", "sum", "none")
        for options in ({"reduction": reduction}, {"reduction": reduction, "label_smoothing": 0.2})
    ),
    ("cross_entropy", drawn(logits=(9, 3)) | labels(9, 3, 2) | {"ignore_index": 2}),
    ("cross_entropy", drawn(logits=7) | labels((), 7) | {"label_smoothing": 1.0}),
    ("cross_entropy", {"logits": np.array([[900, -np.inf, 899]]), "labels": np.uint8([2])}),
    ("linear_cross_entropy", drawn(x=(2, 4, 3), weight=(3, 7)) | labels((2, 4), 7)),
    ("linear_cross_entropy", drawn(x=3, weight=(3, 7)) | labels((), 7) | {"reduction": "none"}),
    ("linear_cross_entropy", head(9, 5) | {"label_smoothing": 0.2, "reduction": "sum"}),
    # The reference goes from 1 chunk to 4 above 2**16 logits, and to 32 above 2**22.
    ("linear_cross_entropy", head(8, 2**13)),
    ("linear_cross_entropy", head(7, 2**14)),
    ("linear_cross_entropy", head(8, 2**13 + 1) | {"label_smoothing": 0.2}),
    ("linear_cross_entropy", head(11, 2**13) | {"reduction": "none"}),
    ("linear_cross_entropy", head(2051, 2**11) | {"reduction": "none"}),
    *(("dropout", drawn(x=(4, 9)) | {"rate": rate, "seed": 3}) for rate in (0.0, 0.3, 1.0)),
    ("quantize_fp8", drawn(x=(9, 9)) | {"scale": 300.0}),
    ("quantize_fp8", {"x": np.r_[normal(50), -9, np.inf], "scale": 3e4, "format": "e5m2"}),
    ("fp8_linear", drawn(x=(2, 3, 4), weight=(4, 5), bias=5)),
    *(
        ("fp8_linear", drawn(x=(9, 4), weight=(4, 5)) | scales | {"format": format})
        for scales in [{"x_scale": 300.0, "weight_scale": 0.03125, "gradient_scale": 350.0}]
        for format in ("hybrid", "e4m3")
    ),
    *(
        ("update_fp8_scale", {"scale": np.arange(1.0, 6), "history": AMAXES} | options)
        for options in ({}, {"format": "e5m2", "margin": 3}, {"power_of_two": True, "margin": 1})
    ),
    ("update_fp8_scale", {"scale": np.array(1.0), "history": np.array([3.0])}),
    ("adamw", adamw_state(0)),
    ("adamw", adamw_state(999) | {"lr": 0.1, "eps": 0.3, "weight_decay": 0.5}),
    ("adamw", adamw_state(2) | {"betas": (0.0, 0.5), "weight_decay": 0.0}),
    *(
        ("unscale_gradients", {"grads": [normal((2, 3)), np.array([1, last])], "scale": 1024.0})
        for last in (1e30, -np.inf, np.nan)
    ),
    ("update_loss_scale", loss_scale(8, 1998, False)),
    ("update_loss_scale", loss_scale(8, 1999, False)),
    ("update_loss_scale", loss_scale(8, 1999, True)),
]
each_call = pytest.mark.parametrize(("op", "given"), CALLS, ids=[op for op, _ in CALLS])


def test_every_contract_has_a_peer_here_or_in_its_familys_file():
    assert PEERS.keys() == {op for op, _ in CALLS}
    families = "".join(path.read_text() for path in Path(__file__).parent.glob("test_family_*.py"))
    contracts = registry.contracts().values()
    built_in = {c.name for c in contracts if c.reference.__module__.startswith("opspec.")}
    assert [op for op in built_in - PEERS.keys() if f'"{op}"' not in families] == []


def leaves(result):
    return list(arrays_of({"result": result}).values())


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def run_reference(framework, op, given):
    """The results, the cotangents used, and the gradients, as NumPy arrays."""
    contract, xp = registry.contract(op), ReferenceNamespace(framework)
    arguments = map_arrays(lambda _, x: framework.from_numpy(x), contract.bind((), given))
    results = leaves(contract.reference(xp, **arguments))
    if contract.gradient is None:
        return [framework.to_numpy(result) for result in results], [], {}
    cotangents = [np.random.default_rng(1).standard_normal(result.shape) for result in results]
    converted = tuple(map(framework.from_numpy, cotangents))
    gradients = contract.gradient(xp, converted if converted[1:] else converted[0], **arguments)
    gradients = {path: framework.to_numpy(x) for path, x in gradients.items()}
    return [framework.to_numpy(result) for result in results], cotangents, gradients


@each_call
def test_reference_agrees_with_torch_autograd(op, given):
    results, cotangents, gradients = run_reference(registry.framework("numpy"), op, given)

    has_gradient = registry.contract(op).has_gradient
    tensors = map_arrays(lambda path, x: torch.tensor(x, requires_grad=has_gradient(path)), given)
    expected = leaves(PEERS[op](**tensors))
    if cotangents:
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

    def erf(self, array):
        return self.from_numpy(np.vectorize(math.erf)(self.to_numpy(array)))

    def cast(self, array, dtype):
        """The library has no fp8, so its values are held in float32."""
        rounded = self.to_numpy(array).astype(getattr(ml_dtypes, dtype, dtype))
        return self.from_numpy(rounded.astype(np.float32) if rounded.itemsize == 1 else rounded)


def assert_same_on_array_api_strict(op, given):
    np.testing.assert_equal(
        run_reference(Strict(), op, given), run_reference(registry.framework("numpy"), op, given)
    )


@each_call
def test_reference_runs_on_array_api_strict(op, given):
    assert_same_on_array_api_strict(op, given)


DROPS = {"dropout": 0.4, "seed": 7, "causal": "top_left"}
CALLS_WITH_DROPOUT = [
    ("attention", qkv() | DROPS),
    ("mha", {"x": normal((2, 5, 6)), "weights": mha_weights(6), "heads": 2} | DROPS),
    ("compositional_attention", compositional("qk", True) | DROPS),
]
CALLS_WITH_ARRAY_OPTIONS = [
    ("dropout", drawn(x=(4, 9)) | {"rate": 0.3, "seed": np.array(3)}),
    ("fp8_linear", drawn(x=4, weight=(4, 5)) | {"x_scale": np.array(3.0)}),
    ("adamw", adamw_state(2) | {"lr": np.array(0.1), "skip": np.array(False)}),
    (
        "update_fp8_scale",
        {"scale": np.ones(5), "history": AMAXES, "algorithm": "most_recent", "step": np.array(2)},
    ),
]


@pytest.mark.parametrize(("op", "given"), CALLS_WITH_DROPOUT + CALLS_WITH_ARRAY_OPTIONS)
def test_options_without_a_peer_run_on_array_api_strict(op, given):
    assert_same_on_array_api_strict(op, given)


@pytest.mark.parametrize(("op", "given"), CALLS_WITH_DROPOUT)
def test_dropout_gradient_is_that_of_the_forward_pass(op, given):
    _, (cotangent,), gradients = run_reference(registry.framework("numpy"), op, given)
    operator = opspec.get(op, backend="reference")
    for name in sorted(gradients.keys() & given.keys()):
        step = 1e-6 * np.random.default_rng(2).standard_normal(given[name].shape)
        ahead, behind = (operator(**given | {name: given[name] + s}) for s in (step, -step))
        change = np.vdot(ahead - behind, cotangent) / 2
        assert change == pytest.approx(np.vdot(gradients[name], step), rel=1e-6)


def test_dropout_keeps_the_right_share_of_each_row_and_column():
    y = opspec.get("dropout", backend="reference")(np.ones((400, 400)), rate=0.3, seed=1)
    np.testing.assert_allclose(np.unique(y), [0, 1 / 0.7])
    for axis, count in ((None, y.size), (0, 400), (1, 400)):
        assert np.abs((y == 0).mean(axis) - 0.3).max() < 5 * math.sqrt(0.3 * 0.7 / count)


@pytest.mark.parametrize("count", [0, 3])
def test_a_mean_over_no_labels_is_zero(count):
    """PyTorch's is NaN."""
    given = head(count, 5) | {"labels": np.full(count, -100)}
    (loss,), _, gradients = run_reference(Strict(), "linear_cross_entropy", given)
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients.values())

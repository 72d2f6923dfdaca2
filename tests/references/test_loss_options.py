"""`logit_scale`, `softcap` and `z_loss`, against transformers' models and PyTorch's autograd."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import opspec
from opspec._contracts.reference import Reference
from opspec._dispatch import registry
from opspec_conformance import check

OPTIONS = {"logit_scale": 0.7, "softcap": 2.5, "z_loss": 0.03}
TINY = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
TINY |= {"bos_token_id": 1, "eos_token_id": 2}


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("gemma2", {"final_logit_softcapping": 2.5}, {"softcap": 2.5}),
        ("cohere", {"logit_scale": 0.7}, {"logit_scale": 0.7}),
        ("granite", {"logits_scaling": 4.0}, {"logit_scale": 0.25}),
    ],
)
def test_a_models_own_loss(model_type, settings, options):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY, **settings))
    ids = torch.randint(50, (2, 9))
    arrays = model.model(ids).last_hidden_state[:, :-1], model.lm_head.weight.T, ids[:, 1:]
    loss, expected = opspec.get("linear_cross_entropy"), model(ids, labels=ids).loss
    torch.testing.assert_close(loss(*arrays, **options), expected)
    assert not torch.isclose(loss(*arrays), expected, rtol=0.01)


def by_hand(logits, labels, logit_scale=1.0, softcap=None, z_loss=0.0, mistake=None, **options):
    """The mean loss."""
    scale = 1 / logit_scale if mistake == "logit-scale-inverted" else logit_scale
    before, after = (1, scale) if mistake == "softcap-misplaced" else (scale, 1)
    z = logits * before
    z = (z if softcap is None else softcap * torch.tanh(z / softcap)) * after
    lse = (z if mistake == "z-loss-over-all-rows" else z[labels >= 0]).logsumexp(-1)
    return functional.cross_entropy(z, labels, **options) + z_loss * lse.square().mean()


@pytest.mark.parametrize("names", [*zip(OPTIONS), tuple(OPTIONS)])
@pytest.mark.parametrize("op", ["cross_entropy", "linear_cross_entropy"])
def test_values_and_gradients_in_float64(op, names):
    torch.manual_seed(0)
    x, weight = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(6, 5), (5, 9)])
    labels = torch.tensor([3, -100, 0, 8, -100, 1])
    options = {name: OPTIONS[name] for name in names} | {"label_smoothing": 0.1}
    data = {"logits": x @ weight} if op == "cross_entropy" else {"x": x, "weight": weight}
    expected = by_hand(data.get("logits", x @ weight), labels, **options)
    gradients = torch.autograd.grad(expected, list(data.values()))

    reference = Reference(registry.contract(op), registry.framework("numpy"))
    given = {name: a.detach().numpy() for name, a in (data | {"labels": labels}).items()} | options
    np.testing.assert_allclose(reference.forward(**given), expected.item(), rtol=1e-13)
    found = reference.backward(np.ones(()), None, needs=list(data), **given)
    for name, gradient in zip(data, gradients, strict=True):
        np.testing.assert_allclose(found[name], gradient, rtol=0, atol=1e-13)


@pytest.mark.parametrize("option", [{"logit_scale": 0}, {"softcap": -1.0}, {"z_loss": -1e-4}])
def test_refusals(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be a number from"):
        opspec.get("cross_entropy")(np.ones((2, 3)), np.ones(2, int), **option)


CASES = [
    f"cross_entropy/float32/labels=ignored,{more}@{seed}"
    for more in (
        "logit_scale=0.3,softcap=3.0",
        "logit_scale=4,softcap=3.0,z_loss=0.05",
        "z_loss=0.05",
    )
    for seed in (1, 2)
]


@pytest.mark.parametrize(
    "mistake", [None, "logit-scale-inverted", "softcap-misplaced", "z-loss-over-all-rows"]
)
def test_each_mistake_is_named(mistake):
    def kernel(logits, labels, *, logit_scale, softcap, z_loss):
        return by_hand(logits, labels, logit_scale, softcap, z_loss, mistake)

    report = check("cross_entropy", kernel, framework="torch", cases=CASES)
    assert [cause.suggestion.fault for cause in report.causes] == [mistake] * bool(mistake), report


def test_a_kernel_written_before_these_options_declines_them():
    def kernel(logits, labels, **options):
        return functional.cross_entropy(logits, labels, **options)

    cases = ["cross_entropy/float32/plain", *CASES]
    report = check("cross_entropy", kernel, framework="torch", cases=cases)
    assert sorted(result.status for result in report.results) == ["declined"] * 6 + ["passed"]

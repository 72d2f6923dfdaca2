"""`patch(keep_logits=False)`."""

import copy

import pytest
import torch
from model_helpers import CHANGES, IDS, TINY, OwnConfig, OwnModel, tiny
from transformers import AutoConfig, AutoModelForCausalLM

from opspec_torch.transformers import patch, unpatch, verify


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_a_training_step_can_leave_out_its_logits(dtype, tolerance):
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **TINY), dtype=dtype)
    ours = copy.deepcopy(stock.train())
    assert patch(ours, keep_logits=False).replaced["loss_function"] == "linear_cross_entropy"
    got, expected = (model(IDS, labels=IDS) for model in (ours, stock))
    assert got.logits.shape == (2, 12, 0)
    torch.testing.assert_close(got.loss, expected.loss, rtol=tolerance, atol=0)
    pairs = ((got, ours), (expected, stock))
    gradients = [torch.autograd.grad(out.loss, model.lm_head.weight) for out, model in pairs]
    torch.testing.assert_close(*gradients, rtol=0, atol=tolerance)
    assert ours(IDS).logits.shape == ours.eval()(IDS, labels=IDS).logits.shape == (2, 12, 97)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 4}),
    ],
)
def test_logits_that_the_model_caps_or_scales_are_left_out(kind, options, dtype):
    model = tiny(kind, **options).to(dtype).train()
    patch(model, keep_logits=False)
    assert model(IDS, labels=IDS).logits.shape == (2, 12, 0)
    verdict = verify(model, {"input_ids": IDS, "labels": IDS})
    assert verdict, str(verdict)
    assert "loss without logits" in verdict.errors


def test_any_chain_of_scales_around_a_cap_is_followed():
    model = OwnModel(OwnConfig(**TINY))
    expected = model(IDS, labels=IDS, use="chain")
    patch(model, keep_logits=False)
    torch.testing.assert_close(model(IDS, labels=IDS, use="chain"), expected)


@pytest.mark.parametrize("use", ["in place", "further loss", *sorted(CHANGES.keys() - {"chain"})])
def test_logits_that_have_another_use_cannot_be_left_out(use):
    model = OwnModel(OwnConfig(**TINY))
    patch(model, keep_logits=False)
    with pytest.raises(NotImplementedError, match="keep_logits=True"):
        model(IDS, labels=IDS, use=use).backward()


def test_a_later_hook_on_the_head_gets_the_logits():
    model, seen = tiny("llama").train(), []
    patch(model)
    assert patch(model, keep_logits=False).replaced == {"loss_function": "linear_cross_entropy"}
    model.lm_head.register_forward_hook(lambda _, x, y: seen.append(y.shape))
    model(IDS, labels=IDS)
    assert seen == [(2, 12, 97)]
    unpatch(model)
    assert "logits are kept" in patch(model, keep_logits=False).skipped["lm_head"]


@pytest.mark.extended
def test_a_step_without_logits_compiles():
    model = tiny("gemma2", final_logit_softcapping=1.5).train()
    expected = model(IDS, labels=IDS).loss
    patch(model, keep_logits=False)
    got = torch.compile(model, fullgraph=True, backend="aot_eager")(IDS, labels=IDS)
    assert got.logits.shape == (2, 12, 0)
    torch.testing.assert_close(got.loss, expected)

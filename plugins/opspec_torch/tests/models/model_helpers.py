"""Tiny models, and how to put one on opspec."""

import copy

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from opspec_torch.transformers import patch, register

TINY = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "eos_token_id": None,
    "initializer_range": 0.2,
}
IDS = torch.randint(1, 97, (2, 12), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(12) >= torch.tensor([[0], [3]])).long()


def on_opspec(stock):
    register()
    ours = copy.deepcopy(stock)
    ours.set_attn_implementation("opspec")
    assert ours.config._attn_implementation == "opspec"
    return ours, patch(ours)


def assert_same_step(stock, ours, real=..., **inputs):
    found = []
    for model in (ours, stock):
        output = model(**inputs, use_cache=False)
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        found.append([output.loss, output.logits[real], *gradients])
    largest_gradient = max(gradient.abs().max().item() for gradient in found[1][2:])
    for got, expected in zip(*found, strict=True):
        scale = max(expected.abs().max().item(), 1e-2 * largest_gradient)
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-4 * scale)


def tiny(kind, **options):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TINY | options)).eval()


CHANGES = {
    "chain": lambda x: (3 * (x * 2 / 5).tanh()).float() / 2,
    "in place, then scaled": lambda x: x.div_(3) * 2,
    "capped twice": lambda x: x.tanh().tanh(),
    "negated": lambda x: x * -1,
    "learned scale": lambda x: x * torch.tensor(2.0, requires_grad=True),
    "rounded": lambda x: torch.div(x, 2, rounding_mode="floor"),
    "reciprocal": lambda x: 2 / x,
}


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, labels=None, use="nothing"):
        logits = self.lm_head(self.model(input_ids)[0])
        if use == "in place":
            logits /= 3
        loss = self.loss_function(CHANGES[use](logits) if use in CHANGES else logits, labels, 97)
        return loss + logits.square().sum() if use == "further loss" else loss

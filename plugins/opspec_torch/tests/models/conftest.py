import pytest
import torch
from model_helpers import TINY, on_opspec
from transformers import AutoConfig, AutoModelForCausalLM

MODELS = {
    "llama": ({}, {"rms_norm", "swiglu", "cross_entropy"}),
    "mistral": ({"sliding_window": 5}, {"rms_norm", "swiglu", "cross_entropy"}),
    "gemma2": (
        {"sliding_window": 4, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 3},
        {"rms_norm", "gelu", "cross_entropy"},
    ),
    "gpt_neox": ({}, {"layer_norm", "gelu", "cross_entropy"}),
    "cohere": ({}, {"layer_norm", "swiglu", "cross_entropy"}),
}


@pytest.fixture(scope="module", params=MODELS)
def pair(request):
    options, operators = MODELS[request.param]
    torch.manual_seed(0)
    config = AutoConfig.for_model(request.param, **TINY, **options)
    stock = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in stock.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours, report = on_opspec(stock)
    assert set(report.replaced.values()) == {*operators, "linear"}
    return stock, ours

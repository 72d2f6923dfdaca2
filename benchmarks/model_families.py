"""Models with experts or recurrences: opspec against stock transformers.

    python benchmarks/model_families.py [--rounds N] [--dtype NAME] [MODEL_TYPE ...]

Each has two layers of width 512 and random weights. Stock has transformers' default attention and
experts. A training step is a forward and a backward pass on 512 tokens; decoding follows as many.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from opspec_conformance._bench.rounds import time_rounds
from opspec_torch.transformers import patch, register

_TOKENS, _DECODED = 512, 8
_SHARED = {
    "vocab_size": 2048,
    "hidden_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 256,
    "num_experts_per_tok": 4,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "gpt_oss": {"num_local_experts": 16, "intermediate_size": 512},
    "mixtral": {"num_local_experts": 8, "intermediate_size": 1024, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 32},
    "deepseek_v3": {
        "n_routed_experts": 32,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 0,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "num_key_value_heads": 8,
    },
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 32,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "head_dim": 64,
    },
    "mamba2": {"num_heads": 16, "n_groups": 1},
}


def steps(model: Any) -> dict[str, Callable[[], None]]:
    ids = torch.randint(3, 2048, (1, _TOKENS), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        cache = model.eval()(ids, use_cache=True).cache

    def train() -> None:
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    @torch.no_grad()
    def decode() -> None:
        model.eval()
        for token in ids.T[:_DECODED, None]:
            model(token, cache=cache, use_cache=True)

    return {"train": train, "decode": decode}


def row(model_type: str, dtype: str, rounds: int) -> str:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_SHARED | _FAMILIES[model_type])
    stock = AutoModelForCausalLM.from_config(config, dtype=dtype)
    ours = copy.deepcopy(stock)
    if model_type != "mamba2":
        ours.set_attn_implementation("opspec")
    patch(ours)
    both, cells = {"stock": steps(stock), "opspec": steps(ours)}, [model_type]
    for step, count in (("train", 1), ("decode", _DECODED)):
        calls = {name: each[step] for name, each in both.items()}
        times = time_rounds(calls, rounds + 1)  # The first round warms up.
        theirs, own = (statistics.median(times[name][1:]) / count for name in both)
        cells += [f"{own:.1f}", f"{theirs:.1f}", f"{theirs / own:.2f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", default=list(_FAMILIES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.ERROR)
    register()
    print("| Model | Training: opspec, ms | Stock | Ratio | Decoding: opspec | Stock | Ratio |")
    for model_type in arguments.model_types:
        print(row(model_type, arguments.dtype, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()

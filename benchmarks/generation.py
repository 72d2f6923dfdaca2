"""Pretrained models, patched and stock: reading a prompt, and generating from it.

    python benchmarks/generation.py [--dtype NAME] [--batch N] [--prompt N] [MODEL ...]

Stock has `sdpa`. Generation is greedy, through `generate`, and follows a prompt of 32 tokens.
"""

import argparse
import copy
import itertools
import os
import statistics
from functools import partial

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Read as PyTorch loads.

import torch
import transformers

from opspec_conformance._bench.rounds import ratio, time_rounds
from opspec_torch.transformers import patch, register

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
GENERATED = 32


def read(model: transformers.PreTrainedModel, ids: torch.Tensor) -> None:
    with torch.no_grad():
        model(ids, logits_to_keep=1)


def generate(model: transformers.PreTrainedModel, ids: torch.Tensor) -> None:
    counts = {"min_new_tokens": GENERATED, "max_new_tokens": GENERATED}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **counts)


def compare(name: str, dtype: str, batches: list[int], prompts: list[int], rounds: int) -> None:
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    # Both copied, since the loaded weights may be a mapped file, without huge pages.
    stock, ours = copy.deepcopy(stock), copy.deepcopy(stock)
    ours.set_attn_implementation("opspec")
    patch(ours)
    phases = [(generate, 32), *((read, length) for length in prompts)]
    for batch, (phase, length) in itertools.product(batches, phases):
        ids = torch.randint(9, 9999, (batch, length), generator=torch.Generator().manual_seed(0))
        steps = {"ours": partial(phase, ours, ids), "stock": partial(phase, stock, ids)}
        own, theirs = (series[1:] for series in time_rounds(steps, rounds + 1).values())
        work = f"generate {GENERATED}" if phase is generate else f"read {length}"
        times = " | ".join(f"{statistics.median(series):.0f}" for series in (own, theirs))
        print(
            f"| {name} | {dtype} | {batch} | {work} | {times} | {ratio(own, theirs)} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--batch", nargs="+", type=int, default=[1])
    parser.add_argument("--prompt", nargs="*", type=int, default=[512])
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    if given.rounds < 2:
        parser.error(f"--rounds must be at least 2, for the quartiles; got {given.rounds}.")
    transformers.logging.set_verbosity(transformers.logging.ERROR)
    transformers.logging.disable_progress_bar()
    register()
    print("| Model | Dtype | Batch | Tokens | opspec, ms | Stock, ms | Ratio | Quartiles |")
    for name, dtype in itertools.product(given.models, given.dtype):
        compare(name, dtype, given.batch, given.prompt, given.rounds)


if __name__ == "__main__":
    main()

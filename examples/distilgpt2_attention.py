"""Run distilgpt2's attention through `opspec.get("mha")`, and compare it with transformers'.

    python examples/distilgpt2_attention.py

The first run downloads the model (350 MB). Each block is given the hidden states that it sees on
a padded batch of text, and its output and gradients are compared.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import opspec

MODEL = "distilbert/distilgpt2"
TOLERANCE = 1e-4  # Of the largest value. Both sides round in float32.

TEXTS = [
    "The lighthouse keeper climbed the stairs at dusk, as he had done every evening for thirty "
    "years. He trimmed the wick, wiped the salt from the glass, and wrote the direction of the "
    "wind in a book that nobody else had ever opened. Out beyond the reef a fishing boat was "
    "turning for home, low in the water, with a cloud of gulls behind it. He watched until its "
    "lamp had passed the harbour wall, and only then went down to see about his supper.",
    "Bread needs only flour, water, salt and time. Mix them in the evening, leave the bowl in a "
    "cool corner, and by morning the dough will have doubled. Fold it gently, let it rest once "
    "more, and bake it in the hottest oven that you have.",
    "A river carries more sand in one week of flood than in the rest of the year, which is why "
    "maps of a delta go out of date so quickly.",
    "The train was late again.",
]


def mha_arguments(attention: Any, lengths: Tensor) -> dict[str, Any]:
    """One of GPT-2's attention layers, in the terms of `mha`."""
    # GPT-2 stores its weights as (in, out), with queries, keys and values side by side.
    weights = opspec.MhaWeights.from_packed(
        attention.c_attn.weight,
        attention.c_proj.weight,
        attention.c_attn.bias,
        attention.c_proj.bias,
    )
    return {
        "weights": weights,
        "heads": attention.num_heads,
        "causal": True,
        "key_lengths": lengths,
    }


def record_attention(model: Any, batch: Any) -> list[tuple[Any, Tensor, Tensor]]:
    """Run the model, and return each attention layer with its input and its output."""
    records = []

    def record(layer: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
        records.append((layer, inputs[0], outputs[0]))

    for block in model.h:
        block.attn.register_forward_hook(record)
    model(**batch, use_cache=False)
    return records


def error(got: Tensor, expected: Tensor) -> float:
    return ((got - expected).abs().max() / expected.abs().max()).item()


def main() -> int:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModel.from_pretrained(MODEL, attn_implementation="eager").eval()
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    lengths = batch["attention_mask"].sum(dim=1)
    print(f"{MODEL} on texts of {lengths.tolist()} tokens")

    mha = opspec.get("mha")
    torch.manual_seed(0)
    errors = []
    print("block  kernel      output error  gradient error")
    for block, (layer, x, expected) in enumerate(record_attention(model, batch)):
        arguments = mha_arguments(layer, lengths)
        got = mha(x, **arguments)

        sources, cotangent = [x, *layer.parameters()], torch.randn_like(expected)
        ours = torch.autograd.grad(got, sources, cotangent)
        theirs = torch.autograd.grad(expected, sources, cotangent, retain_graph=True)

        output_error, gradient_error = error(got, expected), max(map(error, ours, theirs))
        errors += [output_error, *map(error, ours, theirs)]
        kernel = opspec.explain("mha", x, **arguments).chosen
        print(f"{block:5}  {kernel}  {output_error:12.1e}  {gradient_error:14.1e}")

    agrees = all(found < TOLERANCE for found in errors)
    print("opspec agrees with transformers." if agrees else f"An error exceeds {TOLERANCE}.")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())

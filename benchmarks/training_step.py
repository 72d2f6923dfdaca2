"""A training step of distilgpt2 on 2 x 512 tokens: opspec against stock transformers.

    python benchmarks/training_step.py [--rounds N] [--no-dropout] [--keep-logits]

Stock is `attn_implementation="sdpa"` with PyTorch's fused AdamW. Each model has a process of its
own, for its peak memory, and the two take their steps in turn. It needs Linux.
"""

import argparse
import functools
import multiprocessing
import os
import resource
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from opspec_conformance._bench.rounds import ratio, time_rounds


@functools.cache
def trainer(name: str, drops: bool, keep_logits: bool) -> Callable[[], float]:
    import torch
    from transformers import AutoModelForCausalLM

    from opspec_torch.optim import AdamW
    from opspec_torch.transformers import patch, register

    register()
    attention = "opspec" if name == "opspec" else "sdpa"
    rates = {} if drops else dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation=attention, **rates
    ).train()
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    if name == "opspec":
        patch(model, keep_logits=keep_logits)
        optimizer = AdamW(model.parameters(), 1e-5)
    tokens = torch.randint(50257, (2, 512), generator=torch.Generator().manual_seed(0))

    def step() -> float:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def take_step(name: str, drops: bool, keep_logits: bool) -> tuple[float, float]:
    """The loss, and the process's peak so far in MiB."""
    return trainer(name, drops, keep_logits)(), resource.getrusage(
        resource.RUSAGE_SELF
    ).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--no-dropout", action="store_true", help="so that stock runs flash attention"
    )
    parser.add_argument("--keep-logits", action="store_true", help="as `patch` does by default")
    arguments = parser.parse_args()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    spawn, last = multiprocessing.get_context("spawn"), {}
    with ExitStack() as stack:
        pools = {n: stack.enter_context(ProcessPoolExecutor(1, spawn)) for n in ("opspec", "stock")}

        def step(name: str) -> None:
            options = not arguments.no_dropout, arguments.keep_logits
            last[name] = pools[name].submit(take_step, name, *options).result()

        steps = {name: functools.partial(step, name) for name in pools}
        time_rounds(steps, 1)
        times = time_rounds(steps, arguments.rounds)
    for name, (loss, peak) in last.items():
        median = statistics.median(times[name])
        print(f"{name:<7} {median:6.0f} ms  peak {peak:5.0f} MiB  loss {loss:.3f}")
    low, median, high = ratio(times["opspec"], times["stock"])
    saved = 1 - last["opspec"][1] / last["stock"][1]
    print(f"{median:.2f} times as fast ({low:.2f} to {high:.2f}), in {saved:.0%} less memory")


if __name__ == "__main__":
    main()

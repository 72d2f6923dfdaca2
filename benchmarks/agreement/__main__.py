"""Measure how nearly `check_against` reaches the contracts' verdicts on the suite's own kernels.

    python -m benchmarks.agreement [--op NAME]

The contracts accept every correct kernel and no faulty one, as `detection.py rules` shows.
"""

import argparse
import time
import warnings
from collections import Counter

import torch

from opspec._dispatch import registry
from opspec_conformance._against.variations import Scope
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.generation import generate
from opspec_conformance._test_kernels.kernel import Fault

from .causes import CAUSES, explained
from .examples import EXAMPLES
from .trials import Study


def measure(op: str, seed: int, disagreements: list[str]) -> Counter[str]:
    contract = registry.contract(op)
    first, *others = examples = [Case.parse(f"{op}/float32/{each}") for each in EXAMPLES[op]]
    study = Study(contract, seed)
    for example in others:
        study.run(example, "quick", [Scope.OWN])
    if generate(contract, "bfloat16", "quick"):
        examples.append(Case.parse(f"{op}/bfloat16/{EXAMPLES[op][0]}"))
        study.run(examples[-1], "standard", [Scope.OWN])
    study.run(first, "standard", list(Scope))  # Last, when the fewest faults are left.
    counts = Counter(judged=study.judged)
    misses = []
    for trial in study.trials:
        kind = "faulty" if isinstance(trial.kernel, Fault) else "correct"
        agrees = (kind == "faulty") == bool(trial.rejection)
        counts.update({kind: 1, f"{kind} agreed": agrees})
        if not agrees and kind == "faulty":
            misses.append(trial)
        elif not agrees:
            disagreements.append(f"{op} {trial.kernel.name}: rejected: {trial.rejection}")
    for trial, cause, evidence in explained(contract, examples, misses):
        counts[cause] += 1
        disagreements.append(f"{op} {trial.kernel.name}: accepted: {cause}: {evidence}")
    return counts


def row(name: str, counts: Counter[str]) -> str:
    shares = (f"{counts[f'{kind} agreed']} of {counts[kind]}" for kind in ("correct", "faulty"))
    return f"| {name} | {counts['judged']} | {' | '.join(shares)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--op", action="append", choices=list(EXAMPLES), metavar="NAME")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    total: Counter[str] = Counter()
    disagreements: list[str] = []
    print("| Operator | Cases | Correct kernels accepted | Faulty kernels rejected |")
    print("|---|--:|--:|--:|")
    for op in options.op or EXAMPLES:
        total += (counts := measure(op, options.seed, disagreements))
        print(row(op, counts), flush=True)
    print(row("All", total), "\n\n| Why a fault was missed | Faults |\n|---|--:|")
    print(*(f"| {text} | {total[cause]} |" for cause, text in CAUSES.items()), sep="\n")
    print(f"\n{time.process_time():.0f} CPU seconds.\n", *disagreements, sep="\n")


if __name__ == "__main__":
    main()

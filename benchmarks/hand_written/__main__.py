"""Judge kernels that were not derived from their references, with `check_against`.

    python -m benchmarks.hand_written [GROUP ...] [--only PATTERN] [--details]

The group `liger` needs liger-kernel, and runs under Triton's interpreter.
"""

import argparse
import importlib
import re
import time
import warnings
from collections import Counter

import torch

from opspec_conformance import Report, check_against

from .pair import Pair

GROUPS = ("liger", "linear_attention", "keras_port", "paddle_port")
DTYPES = ("float32", "bfloat16")


def judged(pair: Pair, dtype: str, seed: int) -> tuple[Report, float]:
    start = time.process_time()
    report = check_against(
        pair.reference, pair.kernel, pair.args, dtypes=[dtype], seed=seed, **pair.keywords
    )
    return report, time.process_time() - start


def cells(report: Report, seconds: float) -> list[str]:
    counts = Counter(result.status for result in report.results)
    verdict = f"**fails {len(report.failures)}**" if report.failures else "passes"
    if not (report.ok or report.failures):
        verdict = counts.most_common(1)[0][0]
    elif counts["unjudged"]:
        verdict += f", {counts['unjudged']} unjudged"
    ratios = [result.share for result in report.results if result.share is not None]
    worst = f"{max(ratios):.2g}" if ratios else ""
    return [verdict, str(counts.total()), worst, f"{seconds:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--only", default="", help="a pattern for the kernels' names")
    parser.add_argument("--details", action="store_true", help="also print each failing report")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for group in set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {group!r}. Choose from: {', '.join(GROUPS)}.")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    columns = [cell for dtype in DTYPES for cell in (dtype, "Cases", "Worst ratio", "CPU s")]
    print(
        "| Group | Kernel |", " | ".join(columns), "|\n|---|---|" + "---|--:|--:|--:|" * len(DTYPES)
    )
    details = []
    for group in options.groups or GROUPS:
        by_dtype = []
        for dtype in DTYPES:
            torch.manual_seed(options.seed)
            by_dtype.append(list(importlib.import_module(f".{group}", __package__).pairs(dtype)))
        for pairs in zip(*by_dtype, strict=True):
            if re.search(options.only, name := pairs[0].name):
                runs = [judged(*each, options.seed) for each in zip(pairs, DTYPES, strict=True)]
                row = [group, name, *(cell for run in runs for cell in cells(*run))]
                print("|", " | ".join(row), "|", flush=True)
                details += [f"\n## {name}\n\n{report}" for report, _ in runs if report.failures]
    if options.details:
        print(*details, sep="\n")


if __name__ == "__main__":
    main()

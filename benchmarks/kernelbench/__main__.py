"""Measure `check_against` on KernelBench's problems, beside three simpler rules.

    python -m benchmarks.kernelbench run KERNELBENCH RESULTS.jsonl [--half even]
    python -m benchmarks.kernelbench report RESULTS.jsonl

KERNELBENCH is the folder that holds level1, level2 and level3. Its files are run, and two of them
need einops. The even-numbered problems are for tuning, and the odd-numbered ones for publishing.
A run goes on from what RESULTS.jsonl holds.
"""

import argparse
import json
import multiprocessing
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from opspec_conformance._against.variations import Scope

from .trials import PEERS, USUAL, study

Row = dict[str, Any]

CLEAR = {"float32": 1e-5, "bfloat16": 0.02}
"""A fault is clear if it moves an output this much, relatively."""
RULES = ("opspec", *PEERS, USUAL)


def run(options: argparse.Namespace) -> None:
    done = {(row["level"], row["problem"], row["dtype"]) for row in read(options.results)}
    jobs = [
        (path, dtype)
        for path in sorted(options.kernelbench.glob("level[123]/*.py"))
        if int(path.name.partition("_")[0]) % 2 == (options.half == "odd")
        for dtype in CLEAR
        if re.search(options.only, f"{path.parent.name}/{path.stem}/{dtype}")
        if (path.parent.name, path.stem, dtype) not in done
    ]
    scopes = [Scope.OWN] if options.own_shapes else list(Scope)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for future in as_completed(pool.submit(study, *job, options.seed, scopes) for job in jobs):
            with options.results.open("a") as file:
                print(json.dumps(future.result()), file=file)


def read(results: Path) -> list[Row]:
    return list(map(json.loads, results.read_text().splitlines())) if results.exists() else []


def is_wrong(rule: str, trial: Row, dtype: str) -> bool:
    """Whether it rejects a correct rewrite, or does not reject a clear fault."""
    is_rejected = rule in trial["rejected_by"]
    if trial["is_fault"]:
        return trial["effect"] >= CLEAR[dtype] and not is_rejected
    return is_rejected


def table(rows: Sequence[Row], dtype: str, with_unjudged: bool) -> Iterator[str]:
    judged = [row for row in rows if "why_unjudged" not in row]
    rows, total = [row for row in rows if row["trials"]] if with_unjudged else judged, len(rows)
    trials = [trial for row in rows for trial in counted(row)]
    correct = [trial for trial in trials if not trial["is_fault"]]
    clear = [trial for trial in trials if trial["is_fault"] and trial["effect"] >= CLEAR[dtype]]
    yield f"Problems judged: {share(len(judged), total)}, of {total}.\n"
    yield (
        f"| | Correct rewrites rejected, of {len(correct)} | Clear faults accepted, of "
        f"{len(clear)} | Problems with neither, of {len(rows)} |\n|---|---|---|---|"
    )
    for rule in RULES:
        wrong = [sum(is_wrong(rule, t, dtype) for t in group) for group in (correct, clear)]
        right = sum(not any(is_wrong(rule, t, dtype) for t in counted(row)) for row in rows)
        shares = map(share, (*wrong, right), map(len, (correct, clear, rows)))
        yield f"| {rule} | {' | '.join(shares)} |"
    if apart := [t for row in rows for t in row["trials"] if t not in counted(row)]:
        rejected = sum("opspec" in trial["rejected_by"] for trial in apart)
        yield f"\nNot counted: {len(apart)} runs without oneDNN. opspec rejects {rejected}."


def counted(row: Row) -> list[Row]:
    """Without oneDNN, PyTorch's convolutions keep sums in 16 bits, which is not correct."""
    is_narrow = row["dtype"] == "bfloat16"
    return [t for t in row["trials"] if not (is_narrow and t["name"] == "without oneDNN")]


def share(count: int, total: int) -> str:
    return f"{count} ({count / max(total, 1):.1%})"


def mistakes(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        name = f"{row['level']}/{row['problem'][:40]} {row['dtype']}"
        if "why_unjudged" in row:
            yield f"{name}: unjudged: {row['why_unjudged']}"
        for trial in (t for t in counted(row) if is_wrong("opspec", t, row["dtype"])):
            miss = f"accepted at {trial['site']}, with an effect of {trial['effect']:.2g}"
            yield f"{name}: {trial['name']}: {trial['why'] or miss}"


def report(options: argparse.Namespace) -> None:
    rows = read(options.results)
    for dtype in CLEAR:
        own = [row for row in rows if row["dtype"] == dtype]
        deep = [row for row in own if row["level"] == "level3"]
        for title, some in (
            (dtype, own),
            (f"{dtype}, level 3 alone, with the unjudged problems", deep),
        ):
            if some:
                print(f"\n## {title}\n", *table(some, dtype, with_unjudged=some is deep), sep="\n")
    print("\n## Where opspec is wrong or has no verdict\n", *mistakes(rows), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    running, reporting = commands.add_parser("run"), commands.add_parser("report")
    running.add_argument("kernelbench", type=Path)
    running.add_argument("--half", choices=["odd", "even"], default="odd")
    running.add_argument("--only", default="", help="a pattern for LEVEL/PROBLEM/DTYPE")
    running.add_argument("--own-shapes", action="store_true", help="keep shapes and strides")
    running.add_argument("--seed", type=int, default=0)
    running.add_argument("--jobs", type=int)
    for command, function in ((running, run), (reporting, report)):
        command.add_argument("results", type=Path)
        command.set_defaults(function=function)
    options = parser.parse_args()
    options.function(options)


if __name__ == "__main__":
    main()

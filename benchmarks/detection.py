"""Measure the suite on its own correct and faulty kernels.

python benchmarks/detection.py rules       # beside two fixed tolerances
python benchmarks/detection.py seeds       # false alarms over many seeds
python benchmarks/detection.py diagnosis   # how often the first suggestion is right
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from opspec import Contract
from opspec._dispatch import registry
from opspec._kernels.bound import BoundKernel
from opspec_conformance import check
from opspec_conformance._cases.generation import generate
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._judge.judge import Verdict, judge
from opspec_conformance._judge.prepared_case import PreparedCase
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import TESTED_DTYPES

# Relative and absolute, by the output's dtype. The first are those of torch.testing.assert_close.
TOLERANCES = {
    "assert_close defaults": {
        "float32": (1.3e-6, 1e-5),
        "bfloat16": (1.6e-2, 1e-5),
        "float16": (1e-3, 1e-5),
    },
    "allclose(1e-2)": dict.fromkeys(TESTED_DTYPES, (1e-2, 1e-2)),
}
RULES = ("opspec", *TOLERANCES)


def cases(contract: Contract, level: str, seed: int = 0, ids: str = "") -> Iterator[PreparedCase]:
    """The dtypes take turns, so that a fault of one is met early."""
    lists = [generate(contract, dtype, level, seed) for dtype in TESTED_DTYPES]
    numbered = [((index, case.id), case) for some in lists for index, case in enumerate(some)]
    return (case.prepared() for _, case in sorted(numbered) if re.search(ids, case.id))


def bound(kernels: Sequence[TestKernel], contract: Contract) -> dict[TestKernel, BoundKernel]:
    return {each: registry.bind(each.kernel(contract), "test") for each in kernels}


@np.errstate(all="ignore")
def rejects(rule: str, case: PreparedCase, verdict: Verdict) -> bool:
    """A tolerance is applied to the same float64 answer, rounded to the output's dtype."""
    if rule == "opspec" or not verdict.outputs:
        return bool(verdict.findings)
    if verdict.error_ratio is None:  # Dropout without a seed: there is no answer to compare with.
        return False
    oracle = case.oracle("strict", verdict.kept)
    for name, got in verdict.outputs.items():
        exact = oracle.exact(name)
        expected = oracle.expected(name).value.astype(got.dtype) if exact is None else exact
        rtol, atol = TOLERANCES[rule].get(got.dtype.name, (0, 0))
        if not np.allclose(got.astype(float), expected.astype(float), rtol, atol, equal_nan=True):
            return True
    return False


def compare_rules(contracts: Sequence[Contract], level: str) -> bool:
    accepted: Counter[tuple[str, str]] = Counter()
    totals: Counter[str] = Counter()
    for contract in contracts:
        suite = suite_for(contract)
        kernels = bound([*suite.correct, *suite.faults], contract)
        accepting = {each: set(RULES) for each in kernels}
        for case in cases(contract, level):
            for each, kernel in kernels.items():
                is_correct = not isinstance(each, Fault)
                if is_correct or accepting[each]:
                    verdict = judge(kernel, case, only_once=True)
                    passing = {rule for rule in RULES if not rejects(rule, case, verdict)}
                    accepting[each] &= passing
                    if is_correct:
                        totals["correct runs"] += 1
                        accepted.update((rule, "correct runs") for rule in passing)
        for each, rules in accepting.items():
            kind = "faulty kernels" if isinstance(each, Fault) else "correct kernels"
            totals[kind] += 1
            accepted.update((rule, kind) for rule in rules)
            if isinstance(each, Fault) == ("opspec" in rules):
                print(f"misjudged: {contract.name} {each.name}", flush=True)
    kinds = ("correct kernels", "correct runs", "faulty kernels")
    print(
        "| Rule |", *(f"{kind.capitalize()} accepted |" for kind in kinds), "\n" + "|---" * 4 + "|"
    )
    for rule in RULES:
        print(f"| {rule} |", *(f"{accepted[rule, kind]} of {totals[kind]} |" for kind in kinds))
    all_correct = accepted["opspec", "correct kernels"] == totals["correct kernels"]
    return all_correct and not accepted["opspec", "faulty kernels"]


def count_false_alarms(contracts: Sequence[Contract], level: str, seeds: range, ids: str) -> bool:
    runs, alarms, worst = 0, 0, 0.0
    for seed in seeds:
        for contract in contracts:
            kernels = bound(suite_for(contract).correct, contract)
            for case in cases(contract, level, seed, ids):
                for kernel in kernels.values():
                    verdict = judge(kernel, case, only_once=True)
                    runs, worst = runs + 1, max(worst, verdict.error_ratio or 0)
                    if verdict.findings:
                        alarms += 1
                        print(f"false alarm: {kernel.kernel.name} {case.id} {verdict.findings[0]}")
        print(
            f"to seed {seed}: {alarms} false alarms in {runs} runs; worst error ratio {worst:.2f}",
            flush=True,
        )
    return runs > 0 and alarms == 0


def first_suggestion(contract: Contract, fault: Fault) -> str | None:
    """From the quick level, or from the default one if the fault passes that."""
    kernel = fault.kernel(contract)
    for level in ("quick", "standard"):
        report = check(contract.name, kernel.function, backward=kernel.backward, level=level)
        if not report.ok:
            break
    return next((cause.suggestion.mistake for cause in report.causes if cause.suggestion), None)


def measure_diagnosis(contracts: Sequence[Contract], every: int) -> bool:
    outcomes: Counter[str] = Counter()
    faults = [(contract, fault) for contract in contracts for fault in suite_for(contract).faults]
    for contract, fault in faults[every - 1 :: every]:
        said = first_suggestion(contract, fault)
        outcomes["right" if said == fault.mistake else "wrong" if said else "silent"] += 1
        if said != fault.mistake:
            print(f"{contract.name} {fault.name}: {said}", flush=True)
    fraction = outcomes["right"] / outcomes.total()
    print(f"{dict(outcomes)} of {outcomes.total()} faulty kernels: {fraction:.1%} right")
    return fraction >= 0.9


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=["rules", "seeds", "diagnosis"])
    parser.add_argument("--op", action="append", choices=list(registry.contracts()), metavar="NAME")
    parser.add_argument("--level", default="standard", help="for rules and seeds")
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 20], metavar=("FROM", "BELOW"))
    parser.add_argument("--ids", default="", metavar="REGEX", help="for seeds: only such cases")
    parser.add_argument("--every", type=int, default=1, help="diagnose only each Nth faulty kernel")
    given = parser.parse_args()
    contracts = [registry.contract(op) for op in given.op or registry.contracts()]
    if given.measure == "rules":
        return compare_rules(contracts, given.level)
    if given.measure == "seeds":
        return count_false_alarms(contracts, given.level, range(*given.seeds), given.ids)
    return measure_diagnosis(contracts, given.every)


if __name__ == "__main__":
    sys.exit(not main())

"""Measure the suite on its own honest and faulty kernels.

python benchmarks/detection.py rules       # beside two fixed tolerances
python benchmarks/detection.py seeds       # false alarms over many seeds
python benchmarks/detection.py diagnosis   # how often the first suggestion is right
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from opspec import Contract, _registry
from opspec._bound import BoundKernel
from opspec_conformance import check
from opspec_conformance._generation import generate
from opspec_conformance._judge import Trial, Verdict, examine, trial_of
from opspec_conformance._precision import TESTED_DTYPES
from opspec_conformance._specimens import Fault, Specimen
from opspec_conformance._suite import suite_for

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


def trials(contract: Contract, level: str, seed: int = 0) -> Iterator[Trial]:
    """The dtypes take turns, so that a fault of one is met early."""
    lists = [generate(contract, dtype, level, seed) for dtype in TESTED_DTYPES]
    numbered = [(index, case.id) for cases in lists for index, case in enumerate(cases)]
    return (trial_of(case_id) for _, case_id in sorted(numbered))


def bound(specimens: Sequence[Specimen], contract: Contract) -> dict[Specimen, BoundKernel]:
    return {each: _registry.bind(each.kernel(contract), "specimen") for each in specimens}


@np.errstate(all="ignore")
def rejects(rule: str, trial: Trial, verdict: Verdict) -> bool:
    """A tolerance is applied to the same float64 answer, rounded to the output's dtype."""
    if rule == "opspec" or not verdict.outputs:
        return bool(verdict.findings)
    if verdict.share is None:  # Dropout without a seed: there is no answer to compare with.
        return False
    oracle = trial.oracle("strict", verdict.kept)
    for name, got in verdict.outputs.items():
        exact = oracle.exact(name)
        expected = oracle[name].value.astype(got.dtype) if exact is None else exact
        rtol, atol = TOLERANCES[rule].get(got.dtype.name, (0, 0))
        if not np.allclose(got.astype(float), expected.astype(float), rtol, atol, equal_nan=True):
            return True
    return False


def compare_rules(contracts: Sequence[Contract], level: str) -> bool:
    accepted: Counter[tuple[str, str]] = Counter()
    totals: Counter[str] = Counter()
    for contract in contracts:
        suite = suite_for(contract)
        kernels = bound([*suite.honest, *suite.faults], contract)
        accepting = {specimen: set(RULES) for specimen in kernels}
        for trial in trials(contract, level):
            for specimen, kernel in kernels.items():
                is_honest = not isinstance(specimen, Fault)
                if is_honest or accepting[specimen]:
                    verdict = examine(kernel, trial, only_once=True)
                    passing = {rule for rule in RULES if not rejects(rule, trial, verdict)}
                    accepting[specimen] &= passing
                    if is_honest:
                        totals["honest runs"] += 1
                        accepted.update((rule, "honest runs") for rule in passing)
        for specimen, rules in accepting.items():
            kind = "faulty kernels" if isinstance(specimen, Fault) else "honest kernels"
            totals[kind] += 1
            accepted.update((rule, kind) for rule in rules)
            if isinstance(specimen, Fault) == ("opspec" in rules):
                print(f"misjudged: {contract.name} {specimen.name}", flush=True)
    kinds = ("honest kernels", "honest runs", "faulty kernels")
    print(
        "| Rule |", *(f"{kind.capitalize()} accepted |" for kind in kinds), "\n" + "|---" * 4 + "|"
    )
    for rule in RULES:
        print(f"| {rule} |", *(f"{accepted[rule, kind]} of {totals[kind]} |" for kind in kinds))
    all_honest = accepted["opspec", "honest kernels"] == totals["honest kernels"]
    return all_honest and not accepted["opspec", "faulty kernels"]


def count_false_alarms(contracts: Sequence[Contract], level: str, seeds: range) -> bool:
    runs, alarms, worst = 0, 0, 0.0
    for seed in seeds:
        for contract in contracts:
            kernels = bound(suite_for(contract).honest, contract)
            for trial in trials(contract, level, seed):
                for kernel in kernels.values():
                    verdict = examine(kernel, trial, only_once=True)
                    runs, worst = runs + 1, max(worst, verdict.share or 0)
                    if verdict.findings:
                        alarms += 1
                        print(
                            f"false alarm: {kernel.kernel.name} {trial.name} {verdict.findings[0]}"
                        )
        print(
            f"to seed {seed}: {alarms} false alarms in {runs} runs; worst share {worst:.2f}",
            flush=True,
        )
    return alarms == 0


def first_suggestion(contract: Contract, fault: Fault) -> str | None:
    """From the quick level, or from the default one if the fault passes that."""
    kernel = fault.kernel(contract)
    for level in ("quick", "standard"):
        report = check(contract.name, kernel.function, backward=kernel.backward, level=level)
        if not report.ok:
            break
    return next((cause.suggestion.mistake for cause in report.causes if cause.suggestion), None)


def measure_diagnosis(contracts: Sequence[Contract]) -> bool:
    outcomes: Counter[str] = Counter()
    for contract in contracts:
        for fault in suite_for(contract).faults:
            said = first_suggestion(contract, fault)
            outcomes["right" if said == fault.mistake else "wrong" if said else "silent"] += 1
            if said != fault.mistake:
                print(f"{contract.name} {fault.name}: {said}", flush=True)
    share = outcomes["right"] / outcomes.total()
    print(f"{dict(outcomes)} of {outcomes.total()} faulty kernels: {share:.1%} right")
    return share >= 0.9


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=["rules", "seeds", "diagnosis"])
    parser.add_argument(
        "--op", action="append", choices=list(_registry.contracts()), metavar="NAME"
    )
    parser.add_argument("--level", default="standard", help="for rules and seeds")
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 20], metavar=("FROM", "BELOW"))
    given = parser.parse_args()
    contracts = [_registry.contract(op) for op in given.op or _registry.contracts()]
    if given.measure == "rules":
        return compare_rules(contracts, given.level)
    if given.measure == "seeds":
        return count_false_alarms(contracts, given.level, range(*given.seeds))
    return measure_diagnosis(contracts)


if __name__ == "__main__":
    sys.exit(not main())

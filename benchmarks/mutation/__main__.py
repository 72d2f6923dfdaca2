"""Mutate the references, and count the mutants that the default level rejects.

    python benchmarks/mutation [--op NAME] [--compare [CASES]]

It fails if a survivor has no entry in survivors.toml, or if an entry names no survivor.
"""

import argparse
import sys
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from mutants import Definition, Mutant, mutants_of, reached_by
from trials import Difference, Kill, differences, kills

from opspec import Contract
from opspec._dispatch import registry

KILLED = ("wrong value", "exception")
VERDICTS = ("equivalent", "rounding", "left open", "missed")
COLUMNS = (*KILLED, *VERDICTS, "unexplained")


def main() -> int:
    contracts = sorted(registry.contracts().values(), key=lambda c: len(reached_by(c)))
    names = sorted(contract.name for contract in contracts)
    parser = argparse.ArgumentParser(prog="benchmarks/mutation", description=__doc__.split("\n")[0])
    parser.add_argument("--op", action="append", choices=names, metavar="NAME", help="repeatable")
    parser.add_argument(
        "--compare",
        nargs="?",
        type=int,
        const=sys.maxsize,
        metavar="CASES",
        help="also measure how far each survivor strays from the original, in float64, "
        "on all of an operator's cases or on so many",
    )
    options = parser.parse_args()

    homes = homes_of(contracts)
    chosen = [d for d in homes if homes[d] in (options.op or names)]
    mutants = {mutant: homes[d] for d in chosen for mutant in mutants_of(d)}
    verdicts = read_verdicts()
    harmless = {mutant for mutant in mutants if verdicts.get(mutant.name, "missed") != "missed"}
    killed: dict[Mutant, Kill] = {}
    for contract, batch in schedule(contracts, mutants, lambda mutant: mutant not in killed):
        killed.update(kills(contract, batch, harmless))

    outcomes = {
        mutant: outcome(killed.get(mutant), verdicts.get(mutant.name)) for mutant in mutants
    }
    print_table(mutants, outcomes)
    survivors = {mutant: home for mutant, home in mutants.items() if mutant not in killed}
    if options.compare:
        print_differences(contracts, survivors, outcomes, options.compare)

    problems = [f"unexplained: {m.name}" for m in survivors if m.name not in verdicts]
    judged, alive = {d.label for d in chosen}, {mutant.name for mutant in survivors}
    for name in sorted(verdicts.keys() - alive):
        if not options.op or name.partition(":")[0] in judged:
            problems.append(f"explained, but no survivor: {name}")
    for problem in problems:
        print(problem)
    return 1 if problems else 0


def homes_of(contracts: Sequence[Contract]) -> dict[Definition, str]:
    """Shared code counts once: for the operator whose file it is in, or else its first user."""
    names, homes = {contract.name for contract in contracts}, dict[Definition, str]()
    for contract in contracts:
        for definition in reached_by(contract):
            homes.setdefault(
                definition, definition.stem if definition.stem in names else contract.name
            )
    return homes


def schedule(
    contracts: Sequence[Contract], mutants: Mapping[Mutant, str], is_due: Callable[[Mutant], bool]
) -> Iterator[tuple[Contract, list[Mutant]]]:
    """Each operator with its own mutants, and then with the other ones that it reaches."""
    for at_home in (True, False):
        for contract in contracts:
            reached = set(reached_by(contract))
            batch = [
                mutant
                for mutant, home in mutants.items()
                if (home == contract.name) == at_home
                and mutant.definition in reached
                and is_due(mutant)
            ]
            if batch:
                print(f"{contract.name}: {len(batch)} mutants", file=sys.stderr)
                yield contract, batch


def read_verdicts() -> dict[str, str]:
    groups = tomllib.loads(Path(__file__).with_name("survivors.toml").read_text("utf-8"))
    return {
        name: verdict
        for verdict in VERDICTS
        for group in groups.get(verdict, ())
        for name in group["mutants"]
    }


def outcome(kill: Kill | None, verdict: str | None) -> str:
    if kill is None:
        return verdict or "unexplained"
    return "wrong value" if kill.by_value else "exception"


def print_table(homes: Mapping[Mutant, str], outcomes: Mapping[Mutant, str]) -> None:
    rows = {
        f"`{op}`": Counter(outcomes[mutant] for mutant in homes if homes[mutant] == op)
        for op in sorted(set(homes.values()))
    }
    rows["All"] = total = Counter(outcomes.values())
    print("| Operator | Mutants |", " | ".join(map(str.capitalize, COLUMNS)), "|")
    print("|---|" + "--:|" * (len(COLUMNS) + 1))
    for label, counts in rows.items():
        print(f"| {label} | {counts.total()} |", " | ".join(str(counts[c]) for c in COLUMNS), "|")
    killed = sum(total[column] for column in KILLED)
    due = killed + total["missed"] + total["unexplained"]
    print(f"\nKilled: {killed} of the {due} mutants that break a contract ({killed / due:.2%}).")


def print_differences(
    contracts: Sequence[Contract],
    survivors: Mapping[Mutant, str],
    outcomes: Mapping[Mutant, str],
    most_cases: int,
) -> None:
    largest: dict[Mutant, Difference] = {}
    for contract, batch in schedule(contracts, survivors, lambda _: True):
        for mutant, difference in differences(contract, batch, most_cases).items():
            largest[mutant] = max(difference, largest.get(mutant, difference))
    print(f"\n{len(survivors) - len(largest)} survivors match the original bit for bit. The rest:")
    for mutant, (size, case) in sorted(largest.items(), key=lambda item: item[1], reverse=True):
        print(f"{size:8.1e}  {outcomes[mutant]:11} {mutant.name}  [{case}]")


if __name__ == "__main__":
    sys.exit(main())

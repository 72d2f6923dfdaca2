"""What a scenario is made of: variants, and checks on their runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from opspec._training.engine import Training
from opspec_conformance._cases.case import as_text
from opspec_conformance._results import Finding, Rule
from opspec_conformance._runs.comparison import Tolerance, compare_runs
from opspec_conformance._runs.record import Run
from opspec_conformance.scenarios._script import Script


class Rig(Protocol):
    """Plays scripts for one entry of the report."""

    def run(self, training: Training, script: Script) -> Run:
        """On one device of the backend under test."""

    def others(self, training: Training, script: Script) -> Mapping[str, Run]:
        """On each replica of the entry's strategy, or in the entry's other framework."""


class Check(NamedTuple):
    finding: Finding | None
    share: float = 0.0


@dataclass(frozen=True)
class Scenario:
    name: str
    summary: str
    choices: Sequence[Mapping[str, Any]]
    """The factors of each variant, with its "dtype" unless that is float32. Users store the ids."""
    checks: Callable[["Variant", Rig], Iterable[Check]]
    across: Literal["strategies", "frameworks"] | None = None
    """What has an entry of its own for each variant."""
    runs_at: Callable[[Mapping[str, Any], str], bool] = lambda choice, level: True
    version: int = 1

    def variants(self, seed: int) -> list["Variant"]:
        return [Variant(self, choice, seed) for choice in self.choices]


@dataclass(frozen=True, eq=False)
class Variant:
    scenario: Scenario
    choice: Mapping[str, Any]
    seed: int

    @property
    def dtype(self) -> str:
        return self.choice.get("dtype", "float32")

    @property
    def id(self) -> str:
        """Like a case's, it leaves out the factors that are off."""
        factors = ",".join(
            f"{name}={as_text(value)}"
            for name, value in self.choice.items()
            if value and name != "dtype"
        )
        seed = f"@{self.seed}" if self.seed else ""
        return f"{self.scenario.name}/{self.dtype}/{factors or 'plain'}{seed}"

    def __getitem__(self, factor: str) -> Any:
        return self.choice.get(factor)

    def generator(self) -> np.random.Generator:
        """Variants draw alike, so that those with the same model and data share a run."""
        return np.random.default_rng(self.seed)


def agree(
    what: str,
    got: Run,
    expected: Run,
    close: Tolerance = 0.0,
    **tolerances: Tolerance,
) -> Check:
    """`close` is both `rtol` and `atol`. With no tolerance at all, the runs must be equal."""
    comparison = compare_runs(got, expected, **{"rtol": close, "atol": close, **tolerances})
    if (finding := comparison._finding) is not None:
        finding = replace(finding, message=f"{what}: {finding.message}")
    return Check(finding, comparison.share)


def require(holds: object, complaint: str) -> Check:
    return Check(None if holds else Finding(Rule.INVARIANT, complaint))


def run_of(steps: Mapping[int, Mapping[str, Any]]) -> Run:
    run = Run()
    for step, tensors in steps.items():
        run.record(step, tensors)
    return run


def only(run: Run, *patterns: str, without: Sequence[str] = ()) -> Run:
    """The tensors whose names match."""

    def matches(name: str, patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    names = {name for tensors in run.values() for name in tensors}
    kept = {name for name in names if matches(name, patterns) and not matches(name, without)}
    return run_of({step: {n: x for n, x in run[step].items() if n in kept} for step in run})

"""What a scenario is made of: its variants, and the function that runs and checks one."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from opspec._training.engine import Training
from opspec_conformance._cases.case import as_text
from opspec_conformance._runs.record import Run
from opspec_conformance.scenarios._checks import Check
from opspec_conformance.scenarios._script import Script


class RunConfig(Protocol):
    """The backend under test, and the strategy or other framework that it is compared with."""

    async def run(self, training: Training, script: Script) -> Run:
        """Run on one device of the backend."""

    async def others(self, training: Training, script: Script) -> Mapping[str, Run]:
        """Run on each replica of the strategy, or in the other framework."""


@dataclass(frozen=True)
class Scenario:
    name: str
    summary: str
    choices: Sequence[Mapping[str, Any]]
    """The factors of each variant, with its "dtype" unless that is float32. Users store the ids."""
    checks: Callable[["Variant", RunConfig], Awaitable[Iterable[Check]]]
    across: Literal["strategies", "frameworks"] | None = None
    """Each variant runs once for each distribution strategy, or against each other framework."""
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
        """As in a case's id, the factors that are off are left out."""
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
        """The same for all variants, so that those with one model and data reuse a cached run."""
        return np.random.default_rng(self.seed)

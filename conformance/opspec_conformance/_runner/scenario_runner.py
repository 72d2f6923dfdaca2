"""Running the chosen variants on each backend that has an engine."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from opspec._dispatch import registry
from opspec._dispatch.registry import Unavailable
from opspec._training.engine import Training
from opspec_conformance._diagnosis.causes import Cause
from opspec_conformance._report.report import Report
from opspec_conformance._results import Finding, Result, Rule
from opspec_conformance._runner.cluster import Mishap, Team
from opspec_conformance._runner.runner import Progress, replay_command, sharing_the_cores
from opspec_conformance._runner.selection import Selection
from opspec_conformance._runs.record import Run
from opspec_conformance.scenarios._scenario import Scenario, Variant
from opspec_conformance.scenarios._script import Script

_MOST_LOSSES = 2


def conform(selection: Selection, timeout: float, progress: Progress) -> tuple[Report, bool]:
    """The report, and whether this process should give it: in a user's cluster, only rank 0."""
    with (
        sharing_the_cores(),
        tempfile.TemporaryDirectory(prefix="opspec-") as logs,
        ExitStack() as stack,
    ):
        driver = _Driver(selection, progress)
        is_replicated = any(v.scenario.across == "strategies" for v in driver.variants)
        for backend in registry.backends():
            team = Team(
                backend, Path(logs), timeout, is_replicated and backend in selection.backends
            )
            driver.teams[backend] = stack.enter_context(closing(team))
        return driver.report(), driver.is_first_rank


@dataclass(frozen=True)
class _Rig:
    team: Team
    name: str
    """What the report has in place of a kernel's name."""
    strategy: str | None = None
    peer: Team | None = None

    def run(self, training: Training, script: Script) -> Run:
        return self.team.play(training, script)[0]

    def others(self, training: Training, script: Script) -> Mapping[str, Run]:
        if self.peer is not None:
            return {self.peer.backend: self.peer.play(training, script)[0]}
        if self.strategy is None:
            raise Unavailable("there is nothing to compare with: no replicas, or no other engine.")
        runs = self.team.play(replace(training, strategy=self.strategy), script)
        return {f"replica {index}": run for index, run in enumerate(runs)}


class _Driver:
    def __init__(self, selection: Selection, progress: Progress) -> None:
        self.selection, self.progress = selection, progress
        self.variants = selection.variants or []
        self.teams: dict[str, Team] = {}
        self.errors: list[str] = list(selection.errors)
        self.untested: list[str] = []
        self.is_first_rank = True
        self._losses: Counter[tuple[str, str, str]] = Counter()

    def report(self) -> Report:
        self.progress("Loading backends", 0, None)
        teams = [self.teams[name] for name in self.selection.backends if self._has_engine(name)]
        scenarios = {variant.scenario.name: variant.scenario for variant in self.variants}
        plan = [
            (variant, rig)
            for scenario in scenarios.values()
            for team in teams
            for rig in self._rigs(scenario, team)
            for variant in self.variants
            if variant.scenario is scenario
        ]
        results = []
        for done, (variant, rig) in enumerate(plan):
            self.progress(variant.scenario.name, done, len(plan))
            results.append(self._judge(variant, rig))
        if self.selection.expectations:
            results = self.selection.expectations.applied(results)
        return Report(
            results,
            causes=partial(_causes, results),
            replay=replay_command,
            settings={"level": self.selection.level, "seed": self.selection.seed},
            untested=self.untested,
            errors=self.errors,
            scenarios={name: scenario.version for name, scenario in scenarios.items()},
        )

    def _has_engine(self, backend: str) -> bool:
        try:
            self.is_first_rank &= not self.teams[backend].survey().launched_rank
        except Unavailable as reason:
            notes = self.errors if self.selection.names_backends else self.untested
            notes.append(f"{backend} runs no scenario: {reason}")
        except Mishap as mishap:
            self.errors.append(f"{backend} failed to load: {mishap}")
        else:
            return True
        self.teams.pop(backend).close()
        return False

    def _rigs(self, scenario: Scenario, team: Team) -> list[_Rig]:
        rigs = []
        if scenario.across == "strategies":
            rigs = [_Rig(team, name, strategy=name) for name in team.survey().strategies]
        elif scenario.across == "frameworks":
            rigs = [_Rig(team, f"against-{peer.backend}", peer=peer) for peer in self._peers(team)]
        return rigs or [_Rig(team, team.backend)]

    def _peers(self, team: Team) -> Iterator[Team]:
        """The other frameworks' own backends, named or not, so that one entry can be replayed."""
        for name, peer in self.teams.items():
            if registry.backends()[name].framework == name != team.survey().framework:
                with suppress(Unavailable, Mishap):  # Its own run says why.
                    peer.survey()
                    yield peer

    def _judge(self, variant: Variant, rig: _Rig) -> Result:
        name, backend = variant.scenario.name, rig.team.backend
        result = partial(
            Result,
            backend=backend,
            kernel=rig.name,
            op=name,
            case=variant.id,
            dtype=variant.dtype,
            device="cpu",
        )
        subject = name, backend, rig.name
        if self._losses[subject] >= _MOST_LOSSES:
            message = f"not run: workers were lost on {_MOST_LOSSES} variants in a row"
            return result(status="crashed", findings=(Finding(Rule.NOT_RUN, message),))
        try:
            checks = list(variant.scenario.checks(variant, rig))
        except Unavailable as reason:
            return result(status="declined", note=str(reason))
        except Mishap as mishap:
            self._losses[subject] += not (rig.team.is_up and (rig.peer or rig.team).is_up)
            rule = Rule.SUITE_ERROR if mishap.status == "failed" else Rule(mishap.status)
            findings = (Finding(rule, str(mishap)),)
            return result(status=mishap.status, findings=findings, printed=mishap.printed)
        except Exception as error:  # Such as a tensor that the engine has left out.
            finding = Finding(Rule.SUITE_ERROR, f"it could not be judged: {error!r}")
            return result(status="failed", findings=(finding,))
        self._losses[subject] = 0
        found = tuple(check.finding for check in checks if check.finding)
        share = max(check.share for check in checks)
        return result(status="failed" if found else "passed", findings=found, share=share)


def _causes(results: Sequence[Result]) -> list[Cause]:
    """Failures of one subject that first go wrong in the same way are shown once."""
    groups = defaultdict(list)
    for result in results:
        if result.is_failure:
            groups[result.subject, result.findings[0].rule].append(result)
    return [Cause(found[0], tuple(r.case for r in found), None) for found in groups.values()]

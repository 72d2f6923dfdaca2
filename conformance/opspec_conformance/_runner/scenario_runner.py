"""Running the chosen variants of scenarios, one at a time, on each backend that has an engine."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from opspec._dispatch import registry
from opspec._dispatch.registry import Unavailable
from opspec._training.engine import Training
from opspec_conformance._diagnosis.causes import Cause
from opspec_conformance._report.report import Report
from opspec_conformance._results import Finding, Result, Rule
from opspec_conformance._runner.cluster import Cluster
from opspec_conformance._runner.processes import WorkerError
from opspec_conformance._runner.runner import Progress, Runner, result_of
from opspec_conformance._runner.selection import Selection, Subject
from opspec_conformance._runs.record import Run
from opspec_conformance.scenarios._scenario import Scenario, Variant
from opspec_conformance.scenarios._script import Script

_MOST_IN_A_ROW = 2


@dataclass(frozen=True)
class _RunConfig:
    """A backend, and the distribution strategy or the other framework to compare it with."""

    cluster: Cluster
    strategy: str | None = None
    peer: Cluster | None = None

    @property
    def name(self) -> str:
        """What the report has in place of a kernel's name."""
        if self.peer is not None:
            return f"against-{self.peer.backend}"
        return self.strategy or self.cluster.backend

    async def run(self, training: Training, script: Script) -> Run:
        return (await self.cluster.run(training, script))[0]

    async def others(self, training: Training, script: Script) -> Mapping[str, Run]:
        if self.peer is not None:
            return {self.peer.backend: (await self.peer.run(training, script))[0]}
        if self.strategy is None:
            raise Unavailable("there is nothing to compare with: no replicas, or no other engine.")
        runs = await self.cluster.run(replace(training, strategy=self.strategy), script)
        return {f"replica {index}": run for index, run in enumerate(runs)}


class ScenarioRunner(Runner[Variant]):
    subjects: dict[Subject, _RunConfig]
    clusters: dict[str, Cluster]

    def __init__(self, selection: Selection, timeout: float, progress: Progress) -> None:
        super().__init__(timeout, progress, selection.expectations)
        self.selection = selection

    def run(self) -> Report:
        self.errors += self.selection.errors
        self.finish()
        return self.report_on(self.selection)

    async def work(self) -> None:
        self.progress("Loading backends", 0, None)
        variants, named = self.selection.variants or [], self.selection.backends
        has_replicas = any(variant.scenario.across == "strategies" for variant in variants)
        self.clusters = {}
        for backend in registry.backends():
            cluster = Cluster(backend, self.timeout, has_replicas and backend in named)
            self.clusters[backend] = self.cleanup.enter_context(closing(cluster))
        working = [self.clusters[backend] for backend in named if await self._has_engine(backend)]
        self.subjects = {
            Subject(name, cluster.backend, config.name, "cpu"): config
            for name, scenario in {v.scenario.name: v.scenario for v in variants}.items()
            for cluster in working
            for config in await self._configs(scenario, cluster)
        }
        plan = [(v, [s]) for s in self.subjects for v in variants if v.scenario.name == s.op]
        await self.carry_out(plan, self.subjects)

    async def _has_engine(self, backend: str) -> bool:
        try:
            engine = await self.clusters[backend].engine()
        except Unavailable as reason:
            notes = self.errors if self.selection.names_backends else self.untested
            notes.append(f"{backend} runs no scenario: {reason}")
        except WorkerError as error:
            self.errors.append(f"{backend} failed to load: {error}")
        else:
            # Only rank 0 reports: a launcher ends all ranks as soon as one exits with a failure.
            self.should_report &= not engine.launched_rank
            return True
        self.clusters.pop(backend).close()
        return False

    async def _configs(self, scenario: Scenario, cluster: Cluster) -> list[_RunConfig]:
        engine, configs = await cluster.engine(), []
        if scenario.across == "strategies":
            configs = [_RunConfig(cluster, strategy) for strategy in engine.strategies]
        elif scenario.across == "frameworks":
            # A peer need not be named on the command line, so that one result can be replayed.
            for name, peer in self.clusters.items():
                if registry.backends()[name].framework == name != engine.framework:
                    with suppress(Unavailable, WorkerError):  # The peer's own run says why.
                        await peer.engine()
                        configs.append(_RunConfig(cluster, peer=peer))
        return configs or [_RunConfig(cluster)]

    def not_run(self, job: Variant, subject: Subject) -> Result | None:
        if len(self.crashes[subject]) < _MOST_IN_A_ROW:
            return None
        message = f"not run: workers were lost on {_MOST_IN_A_ROW} variants in a row"
        return result_of(job, subject, "crashed", Finding(Rule.NOT_RUN, message))

    async def judge(self, slot: int, job: Variant, subject: Subject) -> Result:
        try:
            checks = list(await job.scenario.checks(job, self.subjects[subject]))
        except Unavailable as reason:
            return result_of(job, subject, "declined", note=str(reason))
        findings = [check.finding for check in checks if check.finding]
        share = max(check.error_ratio for check in checks)
        return result_of(job, subject, "failed" if findings else "passed", *findings, share=share)

    def grouped(self, results: Sequence[Result]) -> list[Cause]:
        """A subject's failures have one cause if their first findings break the same rule."""
        groups = defaultdict(list)
        for result in results:
            if result.is_failure:
                groups[result.subject, result.findings[0].rule].append(result)
        return [Cause(group[0], tuple(r.case for r in group), None) for group in groups.values()]

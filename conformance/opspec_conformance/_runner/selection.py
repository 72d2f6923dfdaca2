"""What `opspec conform` has been asked to run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from opspec._base.suggestions import nearest
from opspec._dispatch import registry
from opspec_conformance import scenarios
from opspec_conformance._cases.case import Case, check_dtype
from opspec_conformance._cases.generation import LEVELS, Constraints, generate, in_graphs
from opspec_conformance._cases.suite import NoCases
from opspec_conformance._oracles.inputs import GRAPH_CALLS
from opspec_conformance._runner.expectations import Expectations
from opspec_conformance._runner.user_file import Hints, check_source, names_a_file
from opspec_conformance._runner.worker import Abilities, Subject
from opspec_conformance._tolerances.formats import TESTED_DTYPES


def check_backend(name: str) -> None:
    if name not in registry.backends() and name not in registry.failures():
        raise ValueError(nearest("backend", name, registry.backends()))


class Selection:
    """Raises `ValueError` for a name that matches nothing. It loads no kernel."""

    def __init__(
        self,
        backends: Sequence[str],
        ops: Sequence[str],
        dtypes: Sequence[str],
        device: str | None,
        case_ids: Sequence[str],
        level: str,
        seed: int,
        expect: Path | None,
        scenario_names: Sequence[str] = (),
        framework: str | None = None,
    ) -> None:
        known, broken = registry.backends(), registry.failures()
        files = [name for name in backends if names_a_file(name)]
        for name in backends:
            (check_source if name in files else check_backend)(name)
        if framework is not None and not files:
            raise ValueError(f"--framework {framework} is for FILE.py:NAME. Leave it out.")
        if framework is not None and framework not in registry.loaders():
            raise ValueError(nearest("framework", framework, registry.loaders()))
        if files and scenario_names:
            raise ValueError(f"Scenarios run a backend, and {files[0]} is one kernel.")
        for op in ops:
            registry.contract(op)
        for dtype in dtypes:
            check_dtype(dtype)
        if level not in LEVELS:
            raise ValueError(nearest("level", level, LEVELS))

        self.names_backends = bool(backends)
        wanted = backends or [*(name for name in known if not known[name].audit), *broken]
        self.backends = [name for name in dict.fromkeys(wanted) if name in (*known, *files)]
        self.errors = [
            registry.explain_failure(n) for n in dict.fromkeys(wanted) if n not in self.backends
        ]
        self.level, self.seed = level, seed
        self.expectations = Expectations(expect) if expect else None
        self._ops, self._dtypes, self.device = ops, list(dict.fromkeys(dtypes)), device
        self.variants = None
        """What is run in place of cases, if scenarios are asked for."""
        if scenario_names or any(map(scenarios.is_variant, case_ids)):
            if ops or device not in (None, "cpu"):
                flag = f"--op {ops[0]}" if ops else f"--device {device}"
                raise ValueError(f"Scenarios run whole models on the CPU. Leave out {flag}.")
            chosen = scenarios.select(scenario_names, case_ids, level, seed)
            self.variants = [v for v in chosen if v.dtype in (dtypes or [v.dtype])]
            case_ids = ()
        self._named = list({case.id: case for case in map(Case.parse, case_ids)}.values())
        for case in self._named:
            case.build()  # The contract may refuse an option that the id spells out.
        self.hints = Hints(
            tuple(dict.fromkeys(ops or [c.contract.name for c in self._named])), framework
        )

    def includes(self, subject: Subject) -> bool:
        return (
            (not self._ops or subject.op in self._ops)
            and (not self._named or any(case.contract.name == subject.op for case in self._named))
            and self.device in (None, subject.device)
        )

    def plan(
        self, subjects: Mapping[Subject, Abilities], untested: list[str]
    ) -> list[tuple[Case, list[Subject]]]:
        """Each case with all the kernels that run it, and so can share its tolerances."""
        plan: dict[str, tuple[Case, list[Subject]]] = {}
        for op in registry.contracts():
            sharing = defaultdict(list)
            for subject in (s for s in subjects if s.op == op):
                sharing[repr(subjects[subject].constraints)].append(subject)
            for group in sharing.values():
                for case in self._cases(op, subjects[group[0]].constraints, untested):
                    suited = [s for s in group if self._suits(case, subjects[s])]
                    plan.setdefault(case.id, (case, []))[1].extend(suited)
        return list(plan.values())

    def _suits(self, case: Case, abilities: Abilities) -> bool:
        calls = case.choice["calls"]
        if case.dtype not in abilities.dtypes or calls not in GRAPH_CALLS:
            return case.dtype in abilities.dtypes
        if abilities.compiles_quickly or LEVELS[self.level].is_full or self._named:
            return calls in abilities.graphs
        is_first = case.dtype == (self._dtypes or TESTED_DTYPES)[0]
        return is_first and calls == "traced" and calls in abilities.graphs

    def _cases(self, op: str, constraints: Constraints | None, untested: list[str]) -> list[Case]:
        if self._named:
            return [
                c
                for c in self._named
                if c.contract.name == op and c.dtype in (self._dtypes or [c.dtype])
            ]
        contract, dtypes = registry.contract(op), self._dtypes or TESTED_DTYPES
        try:
            eager = [
                generate(contract, dtype, self.level, self.seed, constraints) for dtype in dtypes
            ]
        except NoCases as missing:
            untested.append(str(missing))
            return []
        return [case for cases in eager for case in (*cases, *in_graphs(cases, self.level))]

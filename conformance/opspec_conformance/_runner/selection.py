"""What `opspec conform` has been asked to run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opspec._base.suggestions import nearest
from opspec._dispatch import registry
from opspec_conformance import scenarios
from opspec_conformance._cases.case import Case, check_dtype
from opspec_conformance._cases.generation import LEVELS, Constraints, generate, in_graphs
from opspec_conformance._cases.suite import NoCases
from opspec_conformance._oracles.inputs import GRAPH_CALLS
from opspec_conformance._runner.expectations import Expectations
from opspec_conformance._runner.user_file import FileOptions, check_source, names_a_file
from opspec_conformance._tolerances.formats import TESTED_DTYPES


class Subject(NamedTuple):
    """A kernel on a kind of device or, in a scenario, a run configuration."""

    op: str
    backend: str
    kernel: str
    device: str


class Capabilities(NamedTuple):
    """What decides which cases a kernel gets."""

    dtypes: Sequence[str]
    graphs: Sequence[str]
    """The kinds of graph that the kernel's framework has."""
    compiles_quickly: bool
    processes: int | None
    """For an accelerator: how many workers can use it at once."""
    constraints: Constraints | None
    """For a function in a file: the cases that its parameters can express."""


def check_backend(name: str) -> None:
    if name not in registry.backends() and name not in registry.failures():
        raise ValueError(nearest("backend", name, registry.backends()))


class Selection:
    """The flags, checked without loading a kernel. An unknown name raises `ValueError`."""

    def __init__(
        self,
        backends: Sequence[str],
        *,
        ops: Sequence[str] = (),
        dtypes: Sequence[str] = (),
        device: str | None = None,
        case_ids: Sequence[str] = (),
        scenario_names: Sequence[str] = (),
        level: str = "standard",
        seed: int = 0,
        expect: Path | None = None,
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
        wanted = dict.fromkeys(backends or [*(n for n in known if not known[n].audit), *broken])
        self.backends = [name for name in wanted if name in (*known, *files)]
        self.errors = [registry.explain_failure(n) for n in wanted if n not in self.backends]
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
        named_ops = ops or [case.contract.name for case in self._named]
        self.file_options = FileOptions(tuple(dict.fromkeys(named_ops)), framework)

    def among(self, subjects: Mapping[Subject, Capabilities]) -> dict[Subject, Capabilities]:
        """The subjects that are selected."""
        return {
            subject: capabilities
            for subject, capabilities in subjects.items()
            if not self._ops or subject.op in self._ops
            if not self._named or any(case.contract.name == subject.op for case in self._named)
            if self.device in (None, subject.device)
        }

    def plan(
        self, subjects: Mapping[Subject, Capabilities], untested: list[str]
    ) -> list[tuple[Case, list[Subject]]]:
        """Each case with all the kernels that run it, so that its tolerances are derived once."""
        plan: dict[str, tuple[Case, list[Subject]]] = {}
        for op in registry.contracts():
            groups = defaultdict(list)
            for subject in (s for s in subjects if s.op == op):
                groups[repr(subjects[subject].constraints)].append(subject)
            for group in groups.values():
                for case in self._cases(op, subjects[group[0]].constraints, untested):
                    suited = [s for s in group if self._suits(case, subjects[s])]
                    plan.setdefault(case.id, (case, []))[1].extend(suited)
        return list(plan.values())

    def _suits(self, case: Case, capabilities: Capabilities) -> bool:
        calls = case.choice["calls"]
        if case.dtype not in capabilities.dtypes or calls not in GRAPH_CALLS:
            return case.dtype in capabilities.dtypes
        if capabilities.compiles_quickly or LEVELS[self.level].is_full or self._named:
            return calls in capabilities.graphs
        # Where compiling is slow, the shorter levels only trace, and in one dtype.
        is_first = case.dtype == (self._dtypes or TESTED_DTYPES)[0]
        return is_first and calls == "traced" and calls in capabilities.graphs

    def _cases(self, op: str, constraints: Constraints | None, untested: list[str]) -> list[Case]:
        if self._named:
            named = [case for case in self._named if case.contract.name == op]
            return [case for case in named if case.dtype in (self._dtypes or [case.dtype])]
        contract, dtypes = registry.contract(op), self._dtypes or TESTED_DTYPES
        try:
            eager = [generate(contract, d, self.level, self.seed, constraints) for d in dtypes]
        except NoCases as missing:
            untested.append(str(missing))
            return []
        return [case for cases in eager for case in (*cases, *in_graphs(cases, self.level))]

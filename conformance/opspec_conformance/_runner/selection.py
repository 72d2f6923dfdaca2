"""What `opspec conform` has been asked to run."""

import shlex
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from opspec._base.formats import FORMATS, NARROW_DTYPES
from opspec._base.suggestions import nearest
from opspec._dispatch import registry
from opspec._kernels.kernel import check_precision
from opspec_conformance import scenarios
from opspec_conformance._cases.case import Case, check_dtype
from opspec_conformance._cases.generation import LEVELS, generate, in_graphs
from opspec_conformance._cases.narrowed import Constraints
from opspec_conformance._cases.suite import NoCases
from opspec_conformance._oracles.inputs import GRAPH_CALLS
from opspec_conformance._results import Result
from opspec_conformance._runner.expectations import Expectations
from opspec_conformance._runner.user_file import FileOptions, check_source, file_of, names_a_file
from opspec_conformance._search.cases import DEAREST, CaseTerrain
from opspec_conformance._search.found import FoundFile
from opspec_conformance._tolerances.formats import TESTED_DTYPES

_IN_ORDER = (*TESTED_DTYPES, "float64", *NARROW_DTYPES)
_INTERPRETED = 2**17
"""The cost of the largest case under Triton's interpreter."""
_BORROWED_TAKES_ONE_IN = 7
_THINNED = (
    "most 16-bit cases of the SIMD kernels and fallbacks that a framework borrows. "
    "--op, --dtype or --level full runs them."
)


class Subject(NamedTuple):
    """A kernel on a kind of device or, in a scenario, a run configuration."""

    op: str
    backend: str
    kernel: str
    device: str


class Capabilities(NamedTuple):
    """What decides which cases a kernel gets."""

    dtypes: Sequence[str]
    default_dtypes: Sequence[str]
    graphs: Sequence[str]
    """The kinds of graph that the kernel's framework has."""
    compiles_quickly: bool
    processes: int | None
    """For an accelerator: how many workers can use it at once."""
    constraints: Constraints | None
    """For a function in a file, or a declared one: the cases that it is meant for."""
    is_borrowed: bool = False
    """Whether it is a bridged kernel or a fallback on a CPU, which a NumPy backend has too."""


def check_backend(name: str) -> None:
    if name not in registry.backends() and name not in registry.failures():
        raise ValueError(nearest("backend", name, registry.backends()))


def _spared(cases: Sequence[Case]) -> set[Case]:
    """Those of one operator that a borrowed kernel goes without. Each seed spares others."""
    narrow = {case for case in cases if case.dtype in ("bfloat16", "float16")}
    for contract, dtype, seed in {(case.contract, case.dtype, case.seed) for case in narrow}:
        narrow -= set(generate(contract, dtype, "quick", seed))
    eager = (case for case in narrow if case.choice["calls"] not in GRAPH_CALLS)
    return {case for case in eager if zlib.crc32(case.id.encode()) % _BORROWED_TAKES_ONE_IN}


class Selection:
    """The flags, checked without loading a kernel. An unknown name raises `ValueError`.

    With `may_thin`, a default run of whole backends gives their borrowed kernels fewer cases.
    """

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
        file_options: FileOptions | None = None,
        interpret: bool = False,
        search: float = 0,
        found: Path | None = None,
        may_thin: bool = False,
    ) -> None:
        known, broken = registry.backends(), registry.failures()
        files = [name for name in backends if names_a_file(name)]
        for name in backends:
            (check_source if name in files else check_backend)(name)
        options = file_options or FileOptions()
        if options.flags() and not files:
            raise ValueError(f"{options.flags()[0]} is for FILE.py:NAME. Leave it out.")
        if options.framework is not None and options.framework not in registry.loaders():
            raise ValueError(nearest("framework", options.framework, registry.loaders()))
        if options.precision is not None:
            check_precision(options.precision)
        if files and scenario_names:
            raise ValueError(f"Scenarios run a backend, and {files[0]} is one kernel.")
        for op in ops:
            registry.contract(op)
        for dtype in dtypes:
            check_dtype(dtype, FORMATS)
        if level not in LEVELS:
            raise ValueError(nearest("level", level, LEVELS))

        self.names_backends = bool(backends)
        wanted = dict.fromkeys(backends or [*(n for n in known if not known[n].audit), *broken])
        self.backends = [name for name in wanted if name in (*known, *files)]
        self.errors = [registry.explain_failure(n) for n in wanted if n not in self.backends]
        self.level, self.seed, self.interpret = level, seed, interpret
        self.expectations = Expectations(expect) if expect else None
        self.search, self.found = search, FoundFile(found, "--found") if found else None
        self._ops, self._dtypes, self.device = ops, list(dict.fromkeys(dtypes)), device
        self._thins = may_thin and level == "standard" and not (ops or dtypes or case_ids)
        self.variants = None
        """What is run in place of cases, if scenarios are asked for."""
        if scenario_names or any(map(scenarios.is_variant, case_ids)):
            if ops or device not in (None, "cpu"):
                flag = f"--op {ops[0]}" if ops else f"--device {device}"
                raise ValueError(f"Scenarios run whole models on the CPU. Leave out {flag}.")
            if search or found:
                raise ValueError("Scenarios are not searched. Leave out --search and --found.")
            chosen = scenarios.select(scenario_names, case_ids, level, seed)
            self.variants = [v for v in chosen if v.dtype in (dtypes or [v.dtype])]
            case_ids = ()
        self._named = list({case.id: case for case in map(Case.parse, case_ids)}.values())
        for case in self._named:
            case.build()  # The contract may refuse an option that the id spells out.
        named_ops = ops or [case.contract.name for case in self._named]
        self.file_options = options._replace(
            ops=tuple(dict.fromkeys(named_ops)),
            dtypes=tuple(self._dtypes),
            overrides_op=len(files) == 1,
        )
        self.is_replay = bool(self._named)

    def by_process(self) -> list[list[str]]:
        """The backends that may share a process. A file may not: its neighbours have any names."""
        groups = defaultdict(list)
        for backend in self.backends:
            groups[file_of(backend)].append(backend)
        return list(groups.values())

    def replay(self, result: Result) -> str:
        flags = [] if result.device == "cpu" else ["--device", result.device]
        flags += self.file_options.flags() if names_a_file(result.backend) else []
        flags += ["--interpret"] * self.interpret
        return shlex.join(["opspec", "conform", result.backend, *flags, "--case", result.case])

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
                usual = [d for subject in group for d in subjects[subject].default_dtypes]
                dtypes = self._dtypes or [d for d in _IN_ORDER if d in usual]
                cases = self._cases(op, dtypes, subjects[group[0]].constraints, untested)
                borrowed = {subject for subject in group if subjects[subject].is_borrowed}
                spared = _spared(cases) if borrowed and self._thins else set()
                for case in cases:
                    suited = [s for s in group if self._suits(case, subjects[s])]
                    needed = [s for s in suited if not (s in borrowed and case in spared)]
                    plan.setdefault(case.id, (case, []))[1].extend(needed)
                if spared and _THINNED not in untested:
                    untested.append(_THINNED)
        return list(plan.values())

    def terrains(self, subjects: Mapping[Subject, Capabilities]) -> dict[Subject, CaseTerrain]:
        terrains = {}
        for subject, own in subjects.items() if self.search else ():
            asked = self._dtypes or [case.dtype for case in self._named]
            dtypes = (
                [d for d in dict.fromkeys(asked) if d in own.dtypes]
                if asked
                else own.default_dtypes
            )
            dearest = _INTERPRETED if self.interpret else DEAREST
            with suppress(NoCases):
                contract = registry.contract(subject.op)
                terrains[subject] = CaseTerrain(
                    contract, dtypes, own.constraints, self.seed, dearest
                )
        return terrains

    def _suits(self, case: Case, capabilities: Capabilities) -> bool:
        calls = case.choice["calls"]
        dtypes = capabilities.dtypes if self._dtypes or self._named else capabilities.default_dtypes
        if case.dtype not in dtypes or calls not in GRAPH_CALLS:
            return case.dtype in dtypes
        if capabilities.compiles_quickly or LEVELS[self.level].is_full or self._named:
            return calls in capabilities.graphs
        # Where compiling is slow, the shorter levels only trace, and in one dtype.
        is_first = case.dtype == (self._dtypes or TESTED_DTYPES)[0]
        return is_first and calls == "traced" and calls in capabilities.graphs

    def _cases(
        self, op: str, dtypes: Sequence[str], constraints: Constraints | None, untested: list[str]
    ) -> list[Case]:
        if self._named:
            named = [case for case in self._named if case.contract.name == op]
            return [case for case in named if case.dtype in (self._dtypes or [case.dtype])]
        contract = registry.contract(op)
        try:
            eager = [
                generate(contract, d, self.level, self.seed, constraints, dtypes) for d in dtypes
            ]
        except NoCases as missing:
            untested.append(str(missing))
            return []
        found = [case for cases in eager for case in (*cases, *in_graphs(cases, self.level))]
        kept = self.found.cases_of(contract, dtypes, constraints) if self.found else []
        found = list(dict.fromkeys([*kept, *found]))
        affordable = [case for case in found if not self.interpret or case.cost <= _INTERPRETED]
        if dropped := len(found) - len(affordable):
            untested.append(f"{dropped} cases of {op} that are too large to interpret.")
        return affordable

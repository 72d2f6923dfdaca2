"""What `opspec conform` has been asked to run."""

from collections.abc import Sequence
from pathlib import Path

from opspec import _registry
from opspec._names import nearest
from opspec_conformance import scenarios
from opspec_conformance._case import Case, check_dtype
from opspec_conformance._expectations import Expectations
from opspec_conformance._generation import LEVELS, generate, in_graphs
from opspec_conformance._precision import TESTED_DTYPES
from opspec_conformance._space import GRAPH_CALLS
from opspec_conformance._suite import NoCases
from opspec_conformance._worker import Abilities, Subject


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
    ) -> None:
        known, broken = _registry.backends(), _registry.failures()
        for name in backends:
            if name not in known and name not in broken:
                raise ValueError(nearest("backend", name, known))
        for op in ops:
            _registry.contract(op)
        for dtype in dtypes:
            check_dtype(dtype)
        if level not in LEVELS:
            raise ValueError(nearest("level", level, LEVELS))

        self.names_backends = bool(backends)
        wanted = backends or [*(name for name in known if not known[name].audit), *broken]
        self.backends = [name for name in dict.fromkeys(wanted) if name in known]
        self.errors = [
            _registry.explain_failure(n) for n in dict.fromkeys(wanted) if n not in known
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

    def includes(self, subject: Subject) -> bool:
        return (
            (not self._ops or subject.op in self._ops)
            and (not self._named or any(case.op == subject.op for case in self._named))
            and self.device in (None, subject.device)
        )

    def suits(self, case: Case, abilities: Abilities) -> bool:
        calls = case.choice["calls"]
        if case.dtype not in abilities.dtypes or calls not in GRAPH_CALLS:
            return case.dtype in abilities.dtypes
        if abilities.compiles_quickly or LEVELS[self.level].is_full or self._named:
            return calls in abilities.graphs
        is_first = case.dtype == (self._dtypes or TESTED_DTYPES)[0]
        return is_first and calls == "traced" and calls in abilities.graphs

    def cases(self, op: str, untested: list[str]) -> list[Case]:
        if self._named:
            return [c for c in self._named if c.op == op and c.dtype in (self._dtypes or [c.dtype])]
        contract, dtypes = _registry.contract(op), self._dtypes or TESTED_DTYPES
        try:
            eager = [generate(contract, dtype, self.level, self.seed) for dtype in dtypes]
        except NoCases as missing:
            untested.append(str(missing))
            return []
        return [case for cases in eager for case in (*cases, *in_graphs(cases, self.level))]

"""The tables of `opspec list`, `opspec show` and `opspec case`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rich.table import Table
from rich.text import Text

from opspec import Contract
from opspec._backends.fallback import FALLBACK
from opspec._dispatch import registry
from opspec._kernels.kernel import NEVER_RUN
from opspec_conformance._bench.workloads import WORKLOADS
from opspec_conformance._cases.case import as_text
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._inspection import CaseData, arrays_by_key
from opspec_conformance._report.tables import new_table, plain
from opspec_conformance._runner.case_worker import Survey
from opspec_conformance.scenarios import SCENARIOS


def kernel_name(backend: str, kernel: str) -> Text:
    is_fallback = kernel == FALLBACK and backend != "reference"
    return plain("(fallback)", "dim") if is_fallback else plain(kernel)


def backends(surveys: Mapping[str, Survey]) -> Table:
    table = new_table("backend", "arrays", "kernels")
    for name, survey in surveys.items():
        ops = defaultdict(list)
        for _, kernel, op in survey.kernels:
            ops[kernel].append(op)
        lines = [kernel_name(name, k) + plain(f": {_listed(ops[k])}") for k in ops]
        for device in dict.fromkeys(subject.device for subject in survey.unproven):
            kernels = dict.fromkeys(s.kernel for s in survey.unproven if s.device == device)
            lines.append(plain(f"On {device}, {NEVER_RUN}: {', '.join(kernels)}", "yellow"))
        if survey.problem:
            lines.append(plain(survey.problem, "red"))
        if name in registry.backends() and (note := registry.backends()[name].note):
            lines.append(plain(note, "yellow"))
        frameworks = ", ".join(sorted({framework for framework, _, _ in survey.kernels}))
        table.add_row(plain(name, "bold"), plain(frameworks), Text("\n").join(lines))
    return table


def _listed(ops: Sequence[str]) -> str:
    return "every operator" if set(ops) == set(registry.contracts()) else ", ".join(sorted(ops))


def workloads() -> Table:
    sizes = {name: [f"{k}={n}" for k, n in w.sizes.items()] for name, w in WORKLOADS.items()}
    return _glossary("workload", "sizes", {name: " ".join(each) for name, each in sizes.items()})


def operators() -> Table:
    summaries = {name: c.doc.partition("\n")[0] for name, c in registry.contracts().items()}
    return _glossary("operator", "", summaries)


def scenarios() -> Table:
    return _glossary("scenario", "", {name: each.summary for name, each in SCENARIOS.items()})


def _glossary(term: str, meaning: str, rows: Mapping[str, str]) -> Table:
    table = new_table(term, meaning)
    for name, text in rows.items():
        table.add_row(plain(name, "bold"), plain(text))
    return table


def factors(contract: Contract) -> Table:
    table = new_table("factor", "values in cases, the baseline first")
    for name, factor in suite_for(contract).space.factors.items():
        if name != "repeats":
            label = f"{name} (size)" if factor.is_size else name
            table.add_row(plain(label), plain(" ".join(dict.fromkeys(map(as_text, factor.values)))))
    return table


def input_kinds(contract: Contract) -> Table:
    meanings = {name: kind.meaning for name, kind in suite_for(contract).input_kinds.items()}
    return _glossary("leaves_open", "what goes unjudged", meanings)


def arrays(data: CaseData) -> Table:
    table = new_table("array", "dtype", "shape", "strides")
    for key, x in arrays_by_key(data).items():
        strides = "" if x.flags.c_contiguous else str(tuple(s // x.itemsize for s in x.strides))
        table.add_row(*map(plain, (key, x.dtype.name, str(x.shape), strides)))
    return table

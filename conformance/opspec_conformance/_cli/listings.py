"""The tables of `opspec list` and `opspec show`, and the one that closes a run."""

from collections import Counter, defaultdict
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
from opspec_conformance._report.tables import new_table, plain
from opspec_conformance._results import Result, by_subject
from opspec_conformance._runner.case_worker import Survey
from opspec_conformance.scenarios import SCENARIOS


def outcomes(results: Sequence[Result]) -> Table:
    """A row for each operator and kernel, with the cases passed and run in each dtype."""
    dtypes = list(dict.fromkeys(result.dtype for result in results))
    rows = by_subject(results)
    is_scenario = results[0].op in SCENARIOS
    headings = ("scenario", "backend, way") if is_scenario else ("operator", "backend, kernel")
    table = new_table(*headings)
    table.columns[0].no_wrap = True
    for column in (*dtypes, "declined"):
        table.add_column(column, justify="right")
    previous = None
    for op, backend, kernel, device in sorted(rows, key=lambda subject: subject[0]):
        found = rows[op, backend, kernel, device]
        declined = sum(result.status == "declined" for result in found)
        table.add_row(
            plain(op if op != previous else "", "bold"),
            _subject_name(backend, kernel, device),
            *(_cell([result for result in found if result.dtype == dtype]) for dtype in dtypes),
            plain(str(declined or ""), "dim"),
        )
        previous = op
    return table


def _subject_name(backend: str, kernel: str, device: str) -> Text:
    name = plain(backend if device == "cpu" else f"{backend} ({device})")
    repeats_backend = kernel == backend.rpartition(".py:")[2]  # As in FILE.py:NAME, or a scenario.
    return name if repeats_backend else name + " " + _kernel_name(backend, kernel)


def _kernel_name(backend: str, kernel: str) -> Text:
    is_fallback = kernel == FALLBACK and backend != "reference"
    return plain("(fallback)", "dim") if is_fallback else plain(kernel)


def _cell(results: Sequence[Result]) -> Text:
    counts = Counter(result.status for result in results)
    failed, ran = sum(r.is_failure for r in results), len(results) - counts["declined"]
    if failed:
        return plain(f"{failed}/{ran} FAIL", "bold red")
    if counts["expected"]:
        return plain(f"{counts['expected']}/{ran} known", "yellow")
    if unjudged := counts["unjudged"]:
        return plain(f"{ran - unjudged} ok, {unjudged} unjudged", "yellow")
    return plain(f"{ran} ok", "green") if ran else plain("-", "dim")


def backends(surveys: Mapping[str, Survey]) -> Table:
    table = new_table("backend", "arrays", "kernels")
    for name, survey in surveys.items():
        ops = defaultdict(list)
        for _, kernel, op in survey.kernels:
            ops[kernel].append(op)
        lines = [_kernel_name(name, k) + plain(f": {_listed(ops[k])}") for k in ops]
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

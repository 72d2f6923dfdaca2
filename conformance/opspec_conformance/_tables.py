"""The tables of the command line. Every cell is `Text`, so that no name is read as markup."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from opspec import Contract, _registry
from opspec._fallback import FALLBACK
from opspec_conformance._case import as_text
from opspec_conformance._results import Result
from opspec_conformance._suite import suite_for
from opspec_conformance._text import printable
from opspec_conformance.scenarios import SCENARIOS


def _table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def outcomes(results: Sequence[Result]) -> Table:
    """A row for each operator and kernel, with the cases passed and run in each dtype."""
    dtypes = list(dict.fromkeys(result.dtype for result in results))
    rows = defaultdict(list)
    for result in results:
        rows[result.subject].append(result)
    is_scenario = results[0].op in SCENARIOS
    table = _table(
        *("scenario", "backend, way") if is_scenario else ("operator", "backend, kernel")
    )
    table.columns[0].no_wrap = True
    for column in (*dtypes, "declined"):
        table.add_column(column, justify="right")
    previous = None
    for op, backend, kernel, device in sorted(rows, key=lambda subject: subject[0]):
        found = rows[op, backend, kernel, device]
        declined = sum(result.status == "declined" for result in found)
        table.add_row(
            _plain(op if op != previous else "", "bold"),
            _subject_name(backend, kernel, device),
            *(_cell([result for result in found if result.dtype == dtype]) for dtype in dtypes),
            _plain(str(declined or ""), "dim"),
        )
        previous = op
    return table


def _subject_name(backend: str, kernel: str, device: str) -> Text:
    name = _plain(backend if device == "cpu" else f"{backend} ({device})")
    return name if kernel == backend else name + " " + _kernel_name(backend, kernel)


def _kernel_name(backend: str, kernel: str) -> Text:
    is_fallback = kernel == FALLBACK and backend != "reference"
    return _plain("(fallback)", "dim") if is_fallback else _plain(kernel)


def _cell(results: Sequence[Result]) -> Text:
    counts = Counter(result.status for result in results)
    failed, ran = sum(r.is_failure for r in results), len(results) - counts["declined"]
    if failed:
        return _plain(f"{failed}/{ran} FAIL", "bold red")
    if counts["expected"]:
        return _plain(f"{counts['expected']}/{ran} known", "yellow")
    return _plain(f"{ran} ok", "green") if ran else _plain("-", "dim")


def backends() -> Table:
    table = _table("backend", "arrays", "kernels")
    for name in dict.fromkeys([*_registry.backends(), *_registry.failures()]):
        backend = _registry.backends().get(name)
        kernels = _registry.kernels(name) if backend else ()
        ops = defaultdict(list)
        for bound in kernels:
            ops[bound.kernel.name].append(bound.kernel.op)
        lines = [_kernel_name(name, k) + _plain(f": {', '.join(sorted(ops[k]))}") for k in ops]
        if not kernels and name in _registry.failures():
            lines.append(_plain(_registry.explain_failure(name), "red"))
        if backend and backend.note:
            lines.append(_plain(backend.note, "yellow"))
        frameworks = ", ".join(sorted({bound.kernel.framework for bound in kernels}))
        table.add_row(_plain(name, "bold"), _plain(frameworks), Text("\n").join(lines))
    return table


def operators() -> Table:
    table = _table("operator", "")
    for name, contract in _registry.contracts().items():
        table.add_row(_plain(name, "bold"), _plain(contract.doc.partition("\n")[0]))
    return table


def scenarios() -> Table:
    table = _table("scenario", "")
    for name, scenario in SCENARIOS.items():
        table.add_row(_plain(name, "bold"), _plain(scenario.summary))
    return table


def factors(contract: Contract) -> Table:
    table = _table("factor", "values in cases, the baseline first")
    for name, factor in suite_for(contract).space.factors.items():
        if name != "repeats":
            label = f"{name} (size)" if factor.is_size else name
            table.add_row(
                _plain(label), _plain(" ".join(dict.fromkeys(map(as_text, factor.values))))
            )
    return table

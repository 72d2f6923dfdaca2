"""The table that closes a run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from opspec_conformance._cli.listings import kernel_name
from opspec_conformance._report.tables import new_table, plain
from opspec_conformance._results import Result, by_subject
from opspec_conformance.scenarios import SCENARIOS

MOST_ROWS = 12
"""With more kernels than this, the table has a row for each backend."""


def by_kernel(results: Sequence[Result]) -> Table:
    """A row for each operator and kernel, with the cases passed and run in each dtype."""
    is_scenario = results[0].op in SCENARIOS
    headings = ("scenario", "backend, way") if is_scenario else ("operator", "backend, kernel")
    table, rows, previous = _Tally(results, *headings), by_subject(results), None
    for subject in sorted(rows, key=lambda subject: subject[0]):
        op, backend, kernel, device = subject
        label = plain(op if op != previous else "", "bold")
        table.add(rows[subject], label, _subject_name(backend, kernel, device))
        previous = op
    return table.table


def by_backend(results: Sequence[Result]) -> Table:
    """The same on one screen: a row for each backend, with those that fail first."""
    backends = defaultdict(list)
    for result in results:
        backends[_backend_name(result.backend, result.device)].append(result)
    failing_first = sorted(backends, key=lambda name: not any(r.is_failure for r in backends[name]))
    table = _Tally(results, "backend", "scenarios" if results[0].op in SCENARIOS else "operators")
    for name in failing_first[:MOST_ROWS]:
        table.add(backends[name], plain(name, "bold"), _operators(backends[name]))
    if rest := [result for name in failing_first[MOST_ROWS:] for result in backends[name]]:
        table.add(rest, plain(f"{len(backends) - MOST_ROWS} more"), _operators(rest))
    table.table.caption = Text("--verbose gives a row for each kernel.")
    table.table.caption_justify = "left"
    return table.table


class _Tally:
    """A table with a column for each dtype, and for each kind of case that was not judged."""

    def __init__(self, results: Sequence[Result], *headings: str) -> None:
        self._dtypes = list(dict.fromkeys(result.dtype for result in results))
        statuses = {result.status for result in results}
        self._apart = [status for status in ("declined", "unjudged") if status in statuses]
        self.table = new_table(*headings)
        for heading in (*self._dtypes, *self._apart):
            self.table.add_column(heading, justify="right", no_wrap=True)

    def add(self, results: Sequence[Result], *labels: Text) -> None:
        for label in labels:  # The figures keep their width, and a long name loses its end.
            label.no_wrap, label.overflow = True, "ellipsis"
        self.table.add_row(*labels, *self._cells(results))

    def _cells(self, results: Sequence[Result]) -> Iterator[Text]:
        for dtype in self._dtypes:
            yield _cell([r for r in results if r.dtype == dtype and r.status not in self._apart])
        counts: Counter[str] = Counter(result.status for result in results)
        for status in self._apart:
            yield plain(str(counts[status] or ""), "dim" if status == "declined" else "yellow")


def _cell(judged: Sequence[Result]) -> Text:
    if failed := sum(result.is_failure for result in judged):
        return plain(f"{failed}/{len(judged)} FAIL", "bold red")
    if known := sum(result.status == "expected" for result in judged):
        return plain(f"{known}/{len(judged)} known", "yellow")
    return plain(f"{len(judged)} ok", "green") if judged else plain("-", "dim")


def _operators(results: Sequence[Result]) -> Text:
    ops, failing = {r.op for r in results}, {r.op for r in results if r.is_failure}
    return plain(f"{len(failing)}/{len(ops)} FAIL", "bold red") if failing else plain(str(len(ops)))


def _backend_name(backend: str, device: str) -> str:
    return backend if device == "cpu" else f"{backend} ({device})"


def _subject_name(backend: str, kernel: str, device: str) -> Text:
    name = plain(_backend_name(backend, device))
    repeats_backend = kernel == backend.rpartition(".py:")[2]  # As in FILE.py:NAME, or a scenario.
    return name if repeats_backend else name + " " + kernel_name(backend, kernel)

"""The outcome of a run, and its JSON form."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

from opspec._dispatch import registry
from opspec_conformance._diagnosis.causes import Cause, harm
from opspec_conformance._diagnosis.remedies import Remedy
from opspec_conformance._report import coverage, files, html, junit, text
from opspec_conformance._report.environment import environment, imported_packages
from opspec_conformance._results import AGAINST, Result, Rule, Timing, by_subject
from opspec_conformance._tolerances import rules

FORMAT = 1


class Report:
    """The outcome of a run. Printing it explains each failure.

    Attributes:
        results: One for each kernel and case.
        untested: What the run could not cover, and why.
        errors: Why a backend that should have run did not.
        notes: What else the verdict rests on, such as the kernel's declaration.
        timings: For each kernel that was timed beside the user's reference.
    """

    def __init__(
        self,
        results: Sequence[Result],
        *,
        causes: Callable[[], Sequence[Cause]],
        replay: Callable[[Result], str],
        settings: dict[str, Any],
        devices: dict[str, str] | None = None,
        untested: Sequence[str] = (),
        errors: Sequence[str] = (),
        advice: str = "",
        scenarios: Mapping[str, int] | None = None,
        notes: Sequence[str] = (),
        timings: Sequence[Timing] = (),
        versions: Mapping[str, int] | None = None,
        remedies: Callable[[], Sequence[Remedy]] = lambda: (),
        packages: Callable[[], Mapping[str, str]] = imported_packages,
        promises: coverage.Promises | None = None,
    ) -> None:
        self.notes, self.timings = (*notes, *text.resolutions(results)), tuple(timings)
        self._devices = devices or {}
        self.results = tuple(results)
        declined = coverage.declined_dtypes(results, promises or {})
        self.untested = (*untested, *declined, *_left_out(self.results))
        self._shortfalls = tuple(coverage.shortfalls(results, promises or {}))
        self._find_remedies, self._packages = remedies, packages
        self._advice, self._scenarios = advice, scenarios or {}
        self.errors, self._versions = tuple(errors), versions
        self._find_causes, self._replay, self._settings = causes, replay, settings

    @property
    def failures(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.is_failure)

    @property
    def ran(self) -> bool:
        """Whether anything was judged."""
        return any(map(coverage.any_judged, by_subject(self.results).values()))

    @property
    def ok(self) -> bool:
        """Whether something was judged, of every kernel that ran, and all of it conforms."""
        return self.ran and not (self.failures or self.errors or self._shortfalls)

    def __bool__(self) -> bool:
        return self.ok

    @cached_property
    def causes(self) -> tuple[Cause, ...]:
        """The failures, grouped, by kernel and by harm. Naming mistakes runs the kernel again."""
        by_kernel = defaultdict(list)
        for cause in sorted(self._find_causes() if self.failures else (), key=harm):
            by_kernel[cause.smallest.subject].append(cause)
        return tuple(cause for own in by_kernel.values() for cause in own)

    @cached_property
    def _remedies(self) -> tuple[Remedy, ...]:
        return tuple(self._find_remedies()) if self.failures else ()

    def summary(self) -> str:
        counts = Counter(result.status for result in self.results)
        tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        verdict = "Conforms" if self.ok else "Does not conform" if self.ran else "Nothing ran"
        if self._shortfalls and not self.failures:
            verdict = "Not all judged" if self.ran else "Not judged"
        if self.errors and self.ran and not self.failures:
            verdict = "Incomplete"
        if self.failures and all(result.rules == {Rule.CONTRACT} for result in self.failures):
            verdict = "The contract is at fault"
        return f"{verdict}: {tally}." if tally else f"{verdict}."

    def details(self, most_untested: int | None = None) -> str:
        """Each cause, and what else the verdict rests on. The list of gaps may be cut short."""
        parts = [text.cause(cause, self._replay(cause.smallest)) for cause in self.causes]
        parts += map(_offer, self._remedies)
        parts += [text.paragraph(f"Error: {error}") for error in self.errors]
        parts += map(text.paragraph, self._shortfalls)
        notes = list(map(text.paragraph, self._notes_and_timings()))
        shown = self.untested[:most_untested]
        notes += [text.paragraph(f"Not tested: {what}") for what in shown]
        if rest := len(self.untested) - len(shown):
            notes.append(f"Not tested: {rest} more, which --verbose lists.")
        if self.failures and self._advice and not self._remedies:
            notes.append(text.paragraph(self._advice))
        if not (self.ran or self._shortfalls):
            declines = (result.note for result in self.results if result.status == "declined")
            reasons = Counter(declines).most_common(3)
            notes += [text.paragraph(f"Declined {_cases(n)}: {why}") for why, n in reasons]
        return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))

    def _notes_and_timings(self) -> list[str]:
        return [*self.notes, *map(text.timing, self.timings)]

    def __repr__(self) -> str:
        return f"{self.summary()}\n\n{self.details()}".strip()

    def to_json(self) -> str:
        of_contracts = {r.op for r in self.results if not r.case.startswith(AGAINST)}
        ops = sorted(of_contracts - set(self._scenarios))
        document = {
            "format": FORMAT,
            "ok": self.ok,
            "settings": self._settings,
            "environment": environment(self._packages()) | {"devices": self._devices},
            "versions": {
                "rules": rules.VERSION,
                "contracts": self._versions or {op: registry.contract(op).version for op in ops},
                **({"scenarios": self._scenarios} if self._scenarios else {}),
            },
            "errors": self.errors,
            "shortfalls": self._shortfalls,
            "untested": self.untested,
            "notes": self.notes,
            "timings": [asdict(timing) for timing in self.timings],
            "causes": [asdict(c) | {"replay": self._replay(c.smallest)} for c in self.causes],
            "remedies": [asdict(remedy) for remedy in self._remedies],
            "results": [asdict(result) for result in self.results],
        }
        return json.dumps(_spelled_out(document), indent=1, allow_nan=False) + "\n"

    def to_junit(self) -> str:
        errors = (*self.errors, *self._shortfalls)
        return junit.to_junit(self.results, self.causes, errors, self.notes, self._replay)

    def to_html(self) -> str:
        """One self-contained page."""
        return files.render(
            "report.html",
            report=self,
            notes=[*self._shortfalls, *map(_offer, self._remedies), *self._notes_and_timings()],
            settings=self._settings | self._devices,
            environment=environment(self._packages()),
            data=html.page_data(self.results, self.causes, self._replay),
            printable=text.printable,
        )


def _cases(count: int, kind: str = "") -> str:
    return f"{count} {kind}case{'s' * (count > 1)}"


def _left_out(results: Sequence[Result]) -> Iterator[str]:
    partial = Counter((r.op, r.backend, r.kernel, r.note) for r in results if r.is_partial)
    for (op, backend, kernel, note), count in partial.items():
        yield f"part of {count} {op} cases of {backend}/{kernel}: {note}."
    dtypes = defaultdict(list)
    for result in (result for result in results if result.status == "unjudged"):
        dtypes[result.op, result.note].append(result.dtype)
    for (op, note), each in dtypes.items():
        kind = f"{each[0]} " if len(set(each)) == 1 else ""
        yield f"{_cases(len(each), kind)} of {op}, left unjudged: {note}."
    for gap, count in Counter(gap for result in results for gap in result.gaps).items():
        yield f"in {_cases(count)}, {gap}."


def _offer(remedy: Remedy) -> str:
    some = "all" if remedy.cures == remedy.failures else f"{remedy.cures} of the"
    what = (
        "The failure" if remedy.failures == 1 else f"{some.capitalize()} {remedy.failures} failures"
    )
    lead = f"{what} of {remedy.kernel} would go with this line, if it is true of the kernel:"
    return f"{text.paragraph(lead)}\n  {text.printable(remedy.declaration)}"


def _spelled_out(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled_out(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value

"""The outcome of a run, and its JSON form."""

import json
import math
import platform
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from importlib import metadata
from typing import Any

from opspec._dispatch import registry
from opspec_conformance._diagnosis.causes import Cause
from opspec_conformance._report import files, html, junit, text
from opspec_conformance._results import AGAINST, Result, Rule, Timing, by_subject
from opspec_conformance._tolerances import rules

FORMAT = 1


class Report:
    """The outcome of a run. Printing it explains each failure.

    Attributes:
        results: One for each kernel and case.
        untested: What the run could not cover, and why.
        errors: Why a backend that should have run did not.
        notes: What else the verdict rests on, such as a reference that fails its own tolerance.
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
    ) -> None:
        self.notes, self.timings = (*notes, *text.resolutions(results)), tuple(timings)
        self._devices = devices or {}
        self.results = tuple(results)
        partial = Counter((r.op, r.backend, r.kernel, r.note) for r in results if r.is_partial)
        self.untested = tuple(untested) + tuple(
            f"part of {count} {op} cases of {backend}/{kernel}: {note}."
            for (op, backend, kernel, note), count in partial.items()
        )
        unjudged = Counter((r.op, r.dtype, r.note) for r in results if r.status == "unjudged")
        self.untested += tuple(
            f"{count} {dtype} case{'s' * (count > 1)} of {op}, left unjudged: {note}."
            for (op, dtype, note), count in unjudged.items()
        )
        self._advice, self._scenarios = advice, scenarios or {}
        self.errors, self._versions = tuple(errors), versions
        self._find_causes, self._replay, self._settings = causes, replay, settings

    @property
    def failures(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.is_failure)

    @property
    def ran(self) -> bool:
        """Whether anything was judged."""
        return any(result.status not in ("declined", "unjudged") for result in self.results)

    @property
    def ok(self) -> bool:
        """Whether something was judged, of every kernel that ran, and all of it conforms."""
        return self.ran and not (self.failures or self.errors or self._has_unjudged_kernel)

    @property
    def _has_unjudged_kernel(self) -> bool:
        """A backend's kernel may decline every case. One that is judged by a reference may not."""
        return any(
            all(r.status in ("declined", "unjudged") for r in own)
            and any(r.status == "unjudged" or r.case.startswith(AGAINST) for r in own)
            for own in by_subject(self.results).values()
        )

    def __bool__(self) -> bool:
        return self.ok

    @cached_property
    def causes(self) -> tuple[Cause, ...]:
        """The failures, grouped, with the likely mistakes. Finding those runs the kernel again."""
        return tuple(self._find_causes()) if self.failures else ()

    def summary(self) -> str:
        counts = Counter(result.status for result in self.results)
        tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        verdict = "Conforms" if self.ok else "Does not conform" if self.ran else "Nothing ran"
        if self._has_unjudged_kernel and not self.failures:
            verdict = "Not all judged" if self.ran else "Not judged"
        if self.failures and all(result.rules == {Rule.CONTRACT} for result in self.failures):
            verdict = "The contract is at fault"
        return f"{verdict}: {tally}." if tally else f"{verdict}."

    def details(self) -> str:
        parts = [text.cause(cause, self._replay(cause.smallest)) for cause in self.causes]
        parts += [text.paragraph(f"Error: {error}") for error in self.errors]
        notes = list(map(text.paragraph, self._notes_and_timings()))
        notes += [text.paragraph(f"Not tested: {what}") for what in self.untested]
        if self.failures and self._advice:
            notes.append(text.paragraph(self._advice))
        if not self.ran:
            declines = (result.note for result in self.results if result.status == "declined")
            reasons = Counter(declines).most_common(3)
            notes += [text.paragraph(f"Declined {n} times: {reason}") for reason, n in reasons]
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
            "environment": environment() | {"devices": self._devices},
            "versions": {
                "rules": rules.VERSION,
                "contracts": self._versions or {op: registry.contract(op).version for op in ops},
                **({"scenarios": self._scenarios} if self._scenarios else {}),
            },
            "errors": self.errors,
            "untested": self.untested,
            "notes": self.notes,
            "timings": [asdict(timing) for timing in self.timings],
            "causes": [asdict(c) | {"replay": self._replay(c.smallest)} for c in self.causes],
            "results": [asdict(result) for result in self.results],
        }
        return json.dumps(_spelled_out(document), indent=1, allow_nan=False) + "\n"

    def to_junit(self) -> str:
        return junit.to_junit(self.results, self.causes, self.errors, self._replay)

    def to_html(self) -> str:
        """One self-contained page."""
        return files.render(
            "report.html",
            report=self,
            notes=self._notes_and_timings(),
            settings=self._settings | self._devices,
            environment=environment(),
            data=html.page_data(self.results, self.causes, self._replay),
            printable=text.printable,
        )


def _spelled_out(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled_out(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def environment() -> dict[str, Any]:
    plugins = [entry.dist for entry in metadata.entry_points(group="opspec") if entry.dist]
    requirements = [line for plugin in plugins for line in plugin.requires or ()]
    required = [re.split(r"[^\w.-]", line)[0] for line in requirements]
    packages = {}
    for name in sorted({"opspec", "numpy", *(plugin.name for plugin in plugins), *required}):
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "machine": platform.machine(),
        "packages": packages,
    }

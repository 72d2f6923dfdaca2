"""Known failures and declines, from an `--expect` file.

Each line is `[failed|declined] [BACKEND[/KERNEL]] CASE`, and `#` starts a comment. What a line
leaves out matches anything, as does `*` in a name or a case.
"""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from opspec_conformance import scenarios
from opspec_conformance._against.variations import Variation
from opspec_conformance._cases.case import Case
from opspec_conformance._results import AGAINST, Finding, Result, Rule

_OUTCOMES = ("failed", "declined")


@dataclass(frozen=True)
class _Entry:
    line: int
    outcome: str | None
    kernel: str
    case: str

    def covers(self, result: Result) -> bool:
        kernel = f"{result.backend}/{result.kernel}"
        return _matches(kernel, self.kernel) and _matches(result.case, self.case)

    def expects(self, result: Result) -> bool:
        return _outcome(result) is not None and self.outcome in (None, _outcome(result))


def _matches(text: str, pattern: str) -> bool:
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


def _outcome(result: Result) -> str | None:
    # If the values of a partial pass were judged, the part left out is its gradients.
    if result.status == "declined" or (result.is_partial and result.share is not None):
        return "declined"
    return None if result.status in ("passed", "unjudged") else "failed"


class Expectations:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._by_case: dict[str, list[_Entry]] = defaultdict(list)  # Patterns are under "*".
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except OSError as error:
            raise ValueError(f"--expect {path} cannot be read: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise ValueError(f"--expect {path} is not UTF-8 text. Save it as UTF-8.") from None
        for number, line in enumerate(lines, 1):
            try:
                if words := shlex.split(line, comments=True):
                    entry = _parse(number, words)
                    self._by_case["*" if "*" in entry.case else entry.case].append(entry)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None

    def applied(self, results: Sequence[Result]) -> list[Result]:
        """Excuse listed failures. Fail unlisted declines, and passes that a line says fail."""
        covering = [
            [e for key in ("*", r.case) for e in self._by_case.get(key, ()) if e.covers(r)]
            for r in results
        ]
        pairs = list(zip(results, covering, strict=True))
        confirmed = {e for result, entries in pairs for e in entries if e.expects(result)}
        judged = []
        for result, entries in pairs:
            stale = [entry for entry in entries if entry not in confirmed]
            if any(entry.expects(result) for entry in entries):
                result = replace(result, status="expected") if result.is_failure else result
            elif _outcome(result) == "declined":
                message = f"{self._path} does not list this decline: {result.note}"
                result = _failed(result, Rule.NEW_DECLINE, message)
            elif stale and not result.is_failure:
                confirmed.update(stale)  # Each stale line is reported once.
                message = f"it now passes. Remove line {stale[0].line} of {self._path}."
                result = _failed(result, Rule.NOW_PASSES, message)
            judged.append(result)
        return judged


def _failed(result: Result, rule: Rule, message: str) -> Result:
    return replace(result, status="failed", findings=(Finding(rule, message),))


def _parse(number: int, words: list[str]) -> _Entry:
    *rest, case = words
    outcome = rest.pop(0) if rest and rest[0] in _OUTCOMES else None
    if len(rest) > 1:
        raise ValueError(
            f"expected [failed|declined] [BACKEND[/KERNEL]] CASE, got {' '.join(words)!r}."
        )
    kernel = rest[0] if rest else "*"
    if case.startswith(AGAINST) and "*" not in case:
        case = Variation.parse(case).id
    elif "*" not in case:
        case = (scenarios.parse if scenarios.is_variant(case) else Case.parse)(case).id
    return _Entry(number, outcome, kernel if "/" in kernel else f"{kernel}/*", case)


def as_expect_file(results: Iterable[Result]) -> str:
    """The lines under which a run with these results would pass."""
    lines = ["# Known failures and declines, for `opspec conform --expect`."]
    for result in results:
        rule = result.findings[0].rule if result.findings else None
        outcome = "declined" if rule == Rule.NEW_DECLINE else _outcome(result)
        if outcome and rule != Rule.NOW_PASSES:
            lines.append(shlex.join([outcome, f"{result.backend}/{result.kernel}", result.case]))
    return "\n".join(dict.fromkeys(lines)) + "\n"

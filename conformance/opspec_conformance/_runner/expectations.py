"""Known failures and declines, from an `--expect` file.

Each line is `[failed|declined] [BACKEND[/KERNEL]] CASE [only=RULE,...]`, and `#` starts a comment.
What a line leaves out matches anything, as does `*` in a name or a case. BACKEND may be
`FILE.py:NAME`, where any path to the same file will do.
"""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from opspec import Contract
from opspec._base.suggestions import nearest
from opspec_conformance import scenarios
from opspec_conformance._against.variations import Variation
from opspec_conformance._cases.case import Case
from opspec_conformance._report import files
from opspec_conformance._results import AGAINST, FROM_PYTHON, Finding, Result, Rule

_OUTCOMES = ("failed", "declined")
_ONLY = "only="
_RULES = {rule.replace(" ", "-"): rule for rule in Rule}
_HABITS = {Rule.RAISED, Rule.TYPE, Rule.SHAPE, Rule.DTYPE, Rule.INPUT_CHANGED, Rule.NO_GRADIENT}
"""Failures that come out the same on every run."""


@dataclass(frozen=True)
class _Entry:
    line: int
    outcome: str | None
    kernel: str
    case: str
    rules: frozenset[Rule] = frozenset(Rule)
    """A failure of any other rule is a new one."""

    def expects(self, result: Result) -> bool:
        if not result.rules <= self.rules:
            return False
        # Older files list a `NotImplementedError` as a failure.
        if self.outcome == "failed" and "NotImplementedError" in (result.note or ""):
            return True
        return _outcome(result) is not None and self.outcome in (None, _outcome(result))


def _matches(text: str, pattern: str) -> bool:
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


def _names(pattern: str, backend: str, kernel: str) -> bool:
    """Whether a line's `BACKEND[/KERNEL]` means this kernel."""
    _, is_file, name = pattern.partition(".py:")
    if is_file and backend == FROM_PYTHON:
        return _matches(kernel, name.split("/", 1)[-1])
    return any(
        _matches(spelt(text), spelt(pattern))
        for text in (backend, f"{backend}/{kernel}")
        for spelt in (str, _with_real_path)
    )


def _with_real_path(name: str) -> str:
    stem, is_file, rest = name.partition(".py:")
    return f"{os.path.realpath(f'{stem}.py')}:{rest}" if is_file else name


def _outcome(result: Result) -> str | None:
    # If the values of a partial pass were judged, the part left out is its gradients.
    if result.status == "declined" or (result.is_partial and result.share is not None):
        return "declined"
    return None if result.status in ("passed", "unjudged") else "failed"


def _is_open(result: Result) -> bool:
    """Whether its values were not judged, so that a listed failure may still be there."""
    return result.status == "unjudged" or (result.is_partial and result.share is None)


class Expectations:
    """`own` is a contract that need not be installed. Messages call the file by `name`."""

    def __init__(self, path: Path, own: Contract | None = None, name: str = "--expect") -> None:
        self._path = path
        self._names = cache(_names)  # It looks at the disk, and results are many.
        self._by_case: dict[str, list[_Entry]] = defaultdict(list)  # Patterns are under "*".
        for number, line in enumerate(files.read_text(name, path).splitlines(), 1):
            try:
                if words := shlex.split(line, comments=True):
                    entry = _parse(number, words, own)
                    self._by_case["*" if "*" in entry.case else entry.case].append(entry)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None

    def excused(self, results: Sequence[Result]) -> list[Result]:
        """Excuse listed failures, and change nothing else."""
        return [_excused(result, self._covering(result)) for result in results]

    def applied(self, results: Sequence[Result]) -> list[Result]:
        """Excuse listed failures. Fail unlisted declines, and passes that a line says fail."""
        pairs = [(result, self._covering(result)) for result in results]
        confirmed = {e for r, entries in pairs for e in entries if e.expects(r) or _is_open(r)}
        judged = []
        for result, entries in pairs:
            stale = [entry for entry in entries if entry not in confirmed]
            if any(entry.expects(result) for entry in entries):
                result = _excused(result, entries)
            elif _outcome(result) == "declined":
                message = f"{self._path} does not list this decline: {result.note}"
                result = _failed(result, Rule.NEW_DECLINE, message)
            elif stale and result.status == "passed":
                confirmed.update(stale)  # Each stale line is reported once.
                message = f"it now passes. Remove line {stale[0].line} of {self._path}."
                result = _failed(result, Rule.NOW_PASSES, message)
            judged.append(result)
        return judged

    def _covering(self, result: Result) -> list[_Entry]:
        return [
            entry
            for key in ("*", result.case)
            for entry in self._by_case.get(key, ())
            if self._names(entry.kernel, result.backend, result.kernel)
            if _matches(result.case, entry.case)
        ]


def _excused(result: Result, entries: Sequence[_Entry]) -> Result:
    is_listed = result.is_failure and any(entry.expects(result) for entry in entries)
    return replace(result, status="expected") if is_listed else result


def _failed(result: Result, rule: Rule, message: str) -> Result:
    return replace(result, status="failed", findings=(Finding(rule, message),))


def _parse(number: int, words: list[str], own: Contract | None) -> _Entry:
    rules = frozenset(Rule)
    if len(words) > 1 and words[-1].startswith(_ONLY):
        rules = frozenset(map(_rule, words.pop().removeprefix(_ONLY).split(",")))
    *rest, case = words
    outcome = rest.pop(0) if rest and rest[0] in _OUTCOMES else None
    kernel = " ".join(rest) or "*"
    if len(rest) > 1 and not os.path.isfile(kernel.partition(".py:")[0] + ".py"):
        raise ValueError(
            f"expected [failed|declined] [BACKEND[/KERNEL]] CASE, got {' '.join(words)!r}. "
            "Quote a name that has spaces."
        )
    if "*" in case:
        return _Entry(number, outcome, kernel, case, rules)
    if case.startswith(AGAINST):
        case = Variation.parse(case).id
    else:
        case = (scenarios.parse(case) if scenarios.is_variant(case) else Case.parse(case, own)).id
    return _Entry(number, outcome, kernel, case, rules)


def _rule(word: str) -> Rule:
    if word not in _RULES:
        raise ValueError(nearest("rule", word, _RULES))
    return _RULES[word]


def _only(result: Result) -> list[str]:
    """So that a known exception, or a write to an input, does not go on to excuse wrong values."""
    if result.status not in ("failed", "expected") or not result.rules <= _HABITS:
        return []
    return [_ONLY + ",".join(word for word, rule in _RULES.items() if rule in result.rules)]


def as_expect_file(results: Iterable[Result]) -> str:
    """The lines under which a run with these results would pass."""
    lines = ["# Known failures and declines, for `opspec conform --expect`."]
    for result in results:
        rule = result.findings[0].rule if result.findings else None
        outcome = "declined" if rule == Rule.NEW_DECLINE else _outcome(result)
        if outcome and rule != Rule.NOW_PASSES:
            kernel = f"{result.backend}/{result.kernel}"
            lines.append(shlex.join([outcome, kernel, result.case, *_only(result)]))
    return "\n".join(dict.fromkeys(lines)) + "\n"

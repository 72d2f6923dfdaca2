"""Finding the declaration under which a kernel's failures would be none, by trying it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._declaration import Declaration, declaration_of
from opspec_conformance._diagnosis.causes import Cause
from opspec_conformance._diagnosis.symptoms import CHEAP
from opspec_conformance._judge.judge import Verdict, judge
from opspec_conformance._judge.open_inputs import OpenInputs
from opspec_conformance._results import UNJUDGED_RULES, VALUE_RULES, Result, Rule

_Merit = Callable[[str], tuple[int, bool]]
"""Of a kind of input: how many of a cause's cases it takes out, and if it is preferred."""
_HABITS = (Rule.DTYPE, Rule.INPUT_CHANGED, Rule.NO_GRADIENT)
"""Findings that say themselves what to declare. A wrong dtype hides all others."""
_OF_LAYOUTS = {"strided", "strided-cotangents"}
"""Kinds that a caller cannot be expected to notice."""


@dataclass(frozen=True)
class Remedy:
    op: str
    backend: str
    kernel: str
    declaration: str
    """The decorator, to paste."""
    cures: int
    failures: int


class _Trial(NamedTuple):
    """Of one case under one declaration."""

    rules: set[Rule]
    overwritten: Sequence[str] = ()
    wrong_dtypes: Mapping[str, str] = {}


def with_remedy(
    kernel: BoundKernel, device: str, results: Mapping[Case, Result], causes: Sequence[Cause]
) -> tuple[list[Cause], Remedy | None]:
    """The causes, with a remark on each that can be declared away, and the whole declaration."""
    search, cases = _Search(kernel, device, results), {case.id: case for case in results}
    declared = current = replace(declaration_of(kernel.kernel.function), is_written=True)
    remarked, retyped = list(causes), []
    for index, cause in sorted(enumerate(causes), key=lambda item: _rank(item[1])):
        own = [cases[case] for case in cause.cases]
        if _rule(cause) == Rule.RAISED and current.overwrites != declared.overwrites:
            # Autograd refuses a write to a leaf, which a declared input is not.
            writing = declared.updated(overwrites=current.overwrites)
            if not any(Rule.RAISED in search.trial(case, writing).rules for case in own):
                remarks = (*cause.remarks, _remark(Rule.RAISED, writing, declared))
                remarked[index] = replace(cause, remarks=remarks)
                continue
        # Each from the author's own declaration, so that its remark holds only what it needs.
        if (cured := search.cure(own, _rule(cause), declared, current.leaves_open)) is None:
            continue
        retyped += own if _rule(cause) == Rule.DTYPE else []
        if cured != declared:
            remarks = (*cause.remarks, _remark(_rule(cause), cured, declared))
            current, remarked[index] = _joined(current, cured), replace(cause, remarks=remarks)
    for rule in (*_HABITS, Rule.RAISED, Rule.SPECIAL, Rule.ELEMENT):  # What a wrong dtype hid.
        showing = [case for case in retyped if rule in search.trial(case, current).rules]
        current = search.cure(showing, rule, current) or current
    failures = [case for case, result in results.items() if result.is_failure]
    if current == declared:
        return list(causes), None
    cures = sum(not search.trial(case, current).rules for case in failures)
    line = str(current.updated(op=kernel.kernel.op, framework=kernel.framework.name))
    names = kernel.kernel.op, kernel.backend, kernel.kernel.name
    return remarked, Remedy(*names, line, cures, len(failures)) if cures else None


def _remark(rule: Rule, cured: Declaration, declared: Declaration) -> str:
    remark = f"If that is meant, declare {cured.beyond(declared)}."
    if rule in VALUE_RULES and _OF_LAYOUTS & {*cured.leaves_open} - {*declared.leaves_open}:
        return f"{remark} A caller would still get the wrong answer, so better raise an error."
    return remark


def _joined(one: Declaration, other: Declaration) -> Declaration:
    """What excuses all that either does."""
    lists = [each.dtypes for each in (one, other) if each.dtypes is not None]
    return one.updated(
        dtypes=[dtype for dtype in lists[0] if dtype in lists[-1]] if lists else None,
        gradients=one.gradients and other.gradients,
        precision="relaxed" if other.precision == "relaxed" else None,
        overwrites=[*one.overwrites, *other.overwrites],
        result_dtypes={**other.result_dtypes, **one.result_dtypes},
        leaves_open=[*one.leaves_open, *other.leaves_open],
    )


def _rule(cause: Cause) -> Rule:
    return cause.smallest.findings[0].rule


def _rank(cause: Cause) -> int:
    return (*_HABITS, _rule(cause)).index(_rule(cause))


class _Search:
    def __init__(self, kernel: BoundKernel, device: str, results: Mapping[Case, Result]) -> None:
        self._kernel, self._device, self._results = kernel, device, results
        self._trials: dict[tuple[Case, str], _Trial] = {}

    def cure(
        self, cases: list[Case], rule: Rule, current: Declaration, preferred: Sequence[str] = ()
    ) -> Declaration | None:
        """What more to declare so that none of `cases` shows the cause, if anything will do.

        The kinds of input in `preferred` are tried first, since other causes need them anyway.
        """

        @functools.cache
        def merit(kind: str) -> tuple[int, bool]:
            is_whole = cases[0].prepared().input_kinds[kind].decides is None
            covered = (OpenInputs(case.prepared(), [kind]).whole_call for case in cases)
            return sum(covered) if is_whole else 0, kind in preferred

        def shows(case: Case, declaration: Declaration) -> bool:
            rules = self.trial(case, declaration).rules
            return rule in rules if rule in _HABITS else bool(rules - {Rule.INPUT_CHANGED})

        if rule in UNJUDGED_RULES:
            return None
        # The simplest case first: it has the fewest traits that could cure it by chance.
        for case in sorted(cases, key=lambda case: (len(case.non_defaults), case.cost)):
            if shows(case, current):
                candidates = self._candidates(case, rule, current, merit)
                found = next((each for each in candidates if not shows(case, each)), None)
                if found is None:
                    return None
                current = found
        return current

    def trial(self, case: Case, declaration: Declaration) -> _Trial:
        key = case, str(declaration)
        if key not in self._trials:
            self._trials[key] = self._tried(case, declaration)
        return self._trials[key]

    def _tried(self, case: Case, declaration: Declaration) -> _Trial:
        result = self._results[case]
        if declaration.dtypes is not None and case.dtype not in declaration.dtypes:
            return _Trial(set())
        if result.status != "failed" or case.is_huge:  # It must not end this process too.
            is_open = OpenInputs(case.prepared(), declaration.leaves_open).whole_call
            return _Trial(set() if is_open else {finding.rule for finding in result.findings})
        verdict = self._judged(case, declaration)
        rules = {finding.rule for finding in verdict.findings}
        if verdict.unjudged and not verdict.is_left_open:  # To lose sight of it is no cure.
            rules |= {finding.rule for finding in result.findings} - set(_HABITS)
        return _Trial(rules, verdict.overwritten, verdict.wrong_dtypes)

    def _judged(self, case: Case, declaration: Declaration) -> Verdict:
        precision = declaration.precision
        return judge(
            self._kernel, case.prepared(), self._device, precision, declaration=declaration
        )

    def _candidates(
        self, case: Case, rule: Rule, current: Declaration, merit: _Merit
    ) -> Iterator[Declaration]:
        """From those that excuse the least."""
        if rule == Rule.INPUT_CHANGED:
            overwritten = self.trial(case, current).overwritten
            yield current.updated(overwrites=[*current.overwrites, *overwritten])
        elif rule == Rule.DTYPE:
            yield from self._with_its_dtypes(case, current)
        elif rule == Rule.NO_GRADIENT:
            # If it has gradients elsewhere, then one that is missing is a defect.
            if not any(r.gradients and rule not in r.rules for r in self._results.values()):
                yield current.updated(gradients=False)
        else:
            if rule == Rule.RAISED:
                yield from self._without_dtype(case, current)
            yield from self._leaving_open(case, current, merit, whole_call=False)
            if (
                rule in VALUE_RULES
                and (current.precision or self._kernel.kernel.precision) == "strict"
            ):
                yield (relaxed := current.updated(precision="relaxed"))
                yield from self._leaving_open(case, relaxed, merit, whole_call=False)
            yield from self._leaving_open(case, current, merit, whole_call=True)
            if rule == Rule.RAISED and not any(
                r.gradients and not r.is_failure for r in self._results.values()
            ):
                yield current.updated(gradients=False)

    def _with_its_dtypes(self, case: Case, current: Declaration) -> Iterator[Declaration]:
        arrays = case.prepared().inputs.call.arrays
        while wrong := self.trial(case, current).wrong_dtypes:
            if wrong.keys() & current.result_dtypes.keys():
                return
            for name, dtype in wrong.items():
                # An input's dtype may hold in every case, where this case's own would not.
                inputs = [path for path, info in arrays.items() if info.dtype == dtype]
                ways = (current.updated(result_dtypes={name: way}) for way in (*inputs, dtype))
                if (found := next(filter(self._keeps_passes, ways), None)) is None:
                    return
                current = found
        yield current

    def _keeps_passes(self, declaration: Declaration) -> bool:
        """Whether the cases that had the right dtypes still do."""
        right = (
            case.prepared()
            for case, result in self._results.items()
            if result.share is not None and case.cost <= CHEAP and not case.is_huge
        )
        own = declaration_of(self._kernel.kernel.function).result_dtypes
        return all(
            case.with_result_dtypes(own).inputs.outputs
            == case.with_result_dtypes(declaration.result_dtypes).inputs.outputs
            for case in right
        )

    def _without_dtype(self, case: Case, current: Declaration) -> Iterator[Declaration]:
        """If it raises on all of one dtype's cases that are not empty."""
        working = [
            other.dtype
            for other, result in self._results.items()
            if other.cost and result.status != "declined" and Rule.RAISED not in result.rules
        ]
        if working and case.dtype not in working:
            yield current.updated(dtypes=working)

    def _leaving_open(
        self, case: Case, current: Declaration, merit: _Merit, whole_call: bool
    ) -> Iterator[Declaration]:
        prepared = case.prepared()
        names = [
            name
            for name, kind in prepared.input_kinds.items()
            if name not in current.leaves_open
            and (kind.decides is None) == whole_call
            and OpenInputs(prepared, [name]).names
            and not (whole_call and self._fails_without(name, case, current))
        ]
        for name in sorted(names, key=merit, reverse=True) if len(names) > 1 else names:
            yield current.updated(leaves_open=[*current.leaves_open, name])

    def _fails_without(self, kind: str, case: Case, declaration: Declaration) -> bool:
        """Whether the case has that kind of input only by chance."""
        if self._results[case].status != "failed" or case.is_huge:
            return False
        factors = case.space.factors
        changes = [{name: factors[name].baseline} for name in case.non_defaults]
        # A baseline may itself be of that kind, as float32 gates beside 16-bit data are.
        options = (name for name in factors if not factors[name].is_size)
        changes += [{name: value} for name in options for value in factors[name].mixed[1:]]
        for change in changes:
            other = case.changed(**change)
            if other and not OpenInputs(other.prepared(), [kind]).whole_call:
                found = {finding.rule for finding in self._judged(other, declaration).findings}
                return bool(found & self.trial(case, declaration).rules - set(_HABITS))
        return False

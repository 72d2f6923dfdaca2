"""Searches for several kernels at once, in all the workers."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias

from opspec_conformance._cases.case import Case
from opspec_conformance._results import Result
from opspec_conformance._runner.runner import distribute
from opspec_conformance._runner.selection import Subject
from opspec_conformance._search.driving import Clock, advanced
from opspec_conformance._search.search import Search

Attempt: TypeAlias = Callable[[int, Case, Subject], Awaitable[Result]]


async def drive_all(
    searches: Mapping[Subject, Search[Case]], attempt: Attempt, slots: int, seconds: float
) -> None:
    """In rounds. Kernels of one operator draw the same cases, and so share their tolerances."""
    clock = Clock(seconds)
    steps = {subject: search.steps() for subject, search in searches.items()}
    batches = {subject: batch for subject in steps if (batch := next(steps[subject], None))}
    results: dict[tuple[Subject, Case], Result] = {}

    async def run(slot: int, case: Case, subjects: list[Subject]) -> None:
        for subject in subjects:
            if clock.allows(batches[subject].is_shrinking):
                results[subject, case] = await attempt(slot, case, subject)

    while batches:
        # Shrinking takes many short rounds, which must not wait for the long ones.
        due = [subject for subject in batches if batches[subject].is_shrinking] or list(batches)
        plan: dict[Case, list[Subject]] = defaultdict(list)
        turns: dict[Case, int] = {}
        for subject in due:
            for turn, case in enumerate(batches[subject].points):
                plan[case].append(subject)
                turns.setdefault(case, turn)
        # The kernels take turns, so that each has had some when time runs out.
        await distribute(run, sorted(plan.items(), key=lambda item: turns[item[0]]), slots)
        for subject in due:
            own = [results.pop((subject, case), None) for case in batches.pop(subject).points]
            if batch := advanced(steps[subject], own):
                batches[subject] = batch

"""A backend's cases as ordinary pytest items.

    from opspec_conformance.pytest_plugin import backend_tests

    test_mine = backend_tests("mine")

This module has no entry point, so pytest loads it only for a project that imports it.
"""

from collections.abc import Callable, Sequence

import pytest

from opspec._dispatch import registry
from opspec_conformance._report import text
from opspec_conformance._runner import case_worker
from opspec_conformance._runner.runner import replay_command
from opspec_conformance._runner.selection import Selection, Subject

__all__ = ["backend_tests"]


def backend_tests(
    backend: str,
    *,
    ops: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    device: str | None = None,
    level: str = "standard",
    seed: int = 0,
) -> Callable[..., None]:
    """A test function with an item for each of `backend`'s kernels and cases.

    Assign it to a name that starts with `test`. The arguments are the flags of `opspec conform`.
    A declined case is skipped. A backend that cannot load is an error, and never a skip.
    """
    ops, dtypes = ([names] if isinstance(names, str) else names for names in (ops, dtypes))
    selection = Selection([backend], ops=ops, dtypes=dtypes, device=device, level=level, seed=seed)
    registry.require_backend(backend)
    subjects = selection.among(case_worker.survey(backend).subjects)
    items = [
        pytest.param(subject, case.id, id=f"{_label(subject)}-{case.id}")
        for case, suited in selection.plan(subjects, [])
        for subject in suited
    ]
    if not items:
        raise ValueError(
            f"{backend} has no kernel for ops={ops}, dtypes={dtypes} and device={device}."
        )
    diagnosed = set()

    @pytest.mark.parametrize(("subject", "case"), items)
    def test(subject: Subject, case: str) -> None:
        result = case_worker.run(subject, case)
        if result.status == "declined":
            pytest.skip(text.printable(f"declined: {result.note}"))
        if not result.is_failure:
            return
        lines = [*text.evidence(result), f"  Replay: {text.printable(replay_command(result))}"]
        if subject not in diagnosed:  # Diagnosis is slow, and most kernels have one cause.
            diagnosed.add(subject)
            (cause,) = case_worker.causes(subject, [result])
            lines[:0] = [text.paragraph(line, 2) for line in text.mistake(cause)]
        pytest.fail("\n".join([f"{case} does not conform", *lines]), pytrace=False)

    return test


def _label(subject: Subject) -> str:
    return subject.kernel if subject.device == "cpu" else f"{subject.kernel}-{subject.device}"

"""A backend's cases, or one kernel's, as ordinary pytest items.

    from opspec_conformance.pytest_plugin import backend_tests

    test_mine = backend_tests("mine")
    test_flash = backend_tests(flash)  # A function under `declare`, or a `Kernel`.

This module has no entry point, so pytest loads it only for a project that imports it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from opspec import Framework, Kernel
from opspec._dispatch import registry
from opspec_conformance import _declared
from opspec_conformance._report import text
from opspec_conformance._results import Result
from opspec_conformance._runner import case_worker
from opspec_conformance._runner.selection import Selection, Subject
from opspec_conformance._runner.user_file import names_a_file

__all__ = ["backend_tests"]

_numbers = itertools.count(1)


def backend_tests(
    backend: str | Kernel | Callable[..., Any],
    *,
    ops: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    device: str | None = None,
    level: str = "standard",
    seed: int = 0,
) -> Callable[..., None]:
    """A test function with an item for each of `backend`'s kernels and cases.

    `backend` is an installed backend's name, a `Kernel`, or a function under `declare`. Assign the
    result to a name that starts with `test`. The other arguments are the flags of `opspec conform`.
    A declined or unjudged case is skipped. A backend that cannot load is an error, and so is a
    kernel that has every case skipped.
    """
    ops, dtypes = ([names] if isinstance(names, str) else names for names in (ops, dtypes))
    name = _registered(backend, ops)
    selection = Selection(
        [name] if isinstance(backend, str) else [],
        ops=ops,
        dtypes=dtypes,
        device=device,
        level=level,
        seed=seed,
    )
    found = case_worker.survey(name)
    plan = selection.plan(selection.among(found.subjects), [])
    items = [
        pytest.param(subject, case.id, id=f"{_label(subject)}-{case.id}")
        for case, suited in plan
        for subject in suited
    ]
    if not items:
        raise ValueError(
            f"{name} has no kernel for ops={ops}, dtypes={dtypes} and device={device}."
        )
    diagnosed: set[Subject] = set()

    @functools.cache
    def judges_anything() -> bool:
        """Other items may go to other processes, so this tries them all until one is judged."""
        pairs = ((subject, case.id) for case, suited in plan for subject in suited)
        results = (case_worker.run(*pair, is_replay=False) for pair in pairs)
        return any(r.status not in ("declined", "unjudged") and not r.is_trivial for r in results)

    @pytest.mark.parametrize(("subject", "case"), items)
    def test(subject: Subject, case: str) -> None:
        result = case_worker.run(subject, case, is_replay=True)
        if result.status in ("declined", "unjudged"):
            why = text.printable(f"{result.status}: {result.note}")
            if not judges_anything():
                pytest.fail(f"No case of {name} is judged. This one is {why}", pytrace=False)
            pytest.skip(why)
        if not result.is_failure:
            return
        replay = (
            selection.replay(result)
            if isinstance(backend, str)
            else f'check({subject.kernel}, cases=["{case}"])'
        )
        lines = [*text.evidence(result), f"  Replay: {text.printable(replay)}"]
        if subject not in diagnosed:  # Diagnosis is slow, and most kernels have one cause.
            diagnosed.add(subject)
            lines[:0] = _diagnosis(subject, result, may_declare=not isinstance(backend, str))
        if subject in found.remarks:
            lines += [text.paragraph(note, 2) for note in found.remarks[subject].notes]
        pytest.fail("\n".join([f"{case} does not conform", *lines]), pytrace=False)

    return test


def _registered(backend: Any, ops: Sequence[str]) -> str:
    """The name under which `case_worker` finds the kernels."""
    if isinstance(backend, str):
        if names_a_file(backend):
            raise ValueError(f"In pytest, import the function of {backend}, and pass that.")
        registry.require_backend(backend)
        return backend
    declaration = _declared.declared_by(backend)
    if not isinstance(backend, Kernel) and len(ops) == 1:
        declaration = declaration.updated(op=ops[0])
    if not (isinstance(backend, Kernel) or declaration.op):
        raise TypeError(f"{backend!r} names no operator. Put @declare(op=...) on it, or pass ops=.")
    kernel = _declared.as_kernel(backend, declaration)
    adapter = declaration.framework if isinstance(declaration.framework, Framework) else None
    name = f"{kernel.name}#{next(_numbers)}"
    case_worker.adopt(name, lambda: (kernel, None, adapter))
    return name


def _diagnosis(subject: Subject, result: Result, may_declare: bool) -> list[str]:
    causes = case_worker.causes(subject, [result])
    lines = [text.paragraph(line, 2) for cause in causes for line in text.mistake(cause)]
    if may_declare and (remedy := case_worker.remedy(subject, [result], causes)[1]):
        lines.append(f"  If that is meant: {text.printable(remedy.declaration)}")
    return lines


def _label(subject: Subject) -> str:
    return subject.kernel if subject.device == "cpu" else f"{subject.kernel}-{subject.device}"

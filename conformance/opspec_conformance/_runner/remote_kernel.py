"""A kernel in a process of its own, which never holds the expected values."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from opspec_conformance._against.call import Call, Matches
from opspec_conformance._against.callee import Interface, Response
from opspec_conformance._report.environment import imported_packages
from opspec_conformance._results import DEVICE_FAILURES, Finding, Rule
from opspec_conformance._runner import against_worker
from opspec_conformance._runner.against_worker import Portable, Recipe
from opspec_conformance._runner.processes import LOAD_TIMEOUT, WorkerError, WorkerProcess

_T = TypeVar("_T")


class KernelLost(Exception):
    """The kernel failed to load, crashed or hung."""

    def __init__(self, finding: Finding, printed: str) -> None:
        super().__init__(finding.message)
        self.finding, self.printed = finding, printed


class RemoteKernel:
    def __init__(self, worker: WorkerProcess, recipe: Recipe, timeout: float) -> None:
        self._worker, self._recipe, self._timeout = worker, recipe, timeout
        self._is_loaded = False
        self.interface = replace(self._load(), name=recipe.source.name)

    def respond(self, call: Call, names: Matches) -> Response:
        try:
            if not self._is_loaded:
                self._load()
            response = self._call(against_worker.respond, call.with_each(Portable.of), names)
        except KernelLost as lost:
            return Response(error=lost.finding, printed=lost.printed)
        response.printed = self._worker.printed()
        if response.error and response.error.rule in DEVICE_FAILURES:
            self._worker.restart()
            self._is_loaded = False
        return response

    def repeater(self, call: Call, names: Matches) -> Callable[[int], None]:
        self._call(against_worker.prepare_timing, call.with_each(Portable.of), names)
        return lambda count: self._call(against_worker.repeat, count)

    def packages(self) -> dict[str, str]:
        """What its process has imported, unless that is lost."""
        with suppress(KernelLost):
            return self._call(imported_packages) if self._is_loaded else {}
        return {}

    def _load(self) -> Interface:
        loaded = self._call(against_worker.load, self._recipe, timeout=LOAD_TIMEOUT)
        if isinstance(loaded, Finding):
            raise KernelLost(loaded, self._worker.printed())
        self._is_loaded = True
        return loaded

    def _call(self, function: Callable[..., _T], *args: Any, timeout: float | None = None) -> _T:
        try:
            return asyncio.run(self._worker.call(timeout or self._timeout, function, *args))
        except WorkerError as error:
            self._is_loaded = False
            finding = Finding(Rule(error.status), str(error))
        except Exception as error:  # As when it has broken what runs it.
            finding = Finding(Rule.RAISED, f"its process raised {error!r}")
        raise KernelLost(finding, self._worker.printed())

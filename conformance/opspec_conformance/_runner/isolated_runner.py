"""`check(isolate=True)`: one kernel of the caller's, sent to a worker."""

from collections.abc import Sequence
from functools import partial

import cloudpickle

from opspec import Contract, Framework, Kernel
from opspec_conformance import _declared
from opspec_conformance._cases.case import Case
from opspec_conformance._runner import case_worker
from opspec_conformance._runner.expectations import Expectations
from opspec_conformance._runner.kernel_runner import KernelRunner, survey
from opspec_conformance._runner.selection import Capabilities, Subject
from opspec_conformance._search.cases import CaseTerrain


class IsolatedRunner(KernelRunner):
    """`contract` and `adapter` are `None` if they are the installed ones."""

    def __init__(
        self,
        kernel: Kernel,
        contract: Contract | None,
        adapter: Framework | None,
        subject: Subject,
        cases: Sequence[Case],
        *,
        timeout: float,
        expected: Expectations | None,
        is_replay: bool,
        terrain: CaseTerrain | None,
        seconds: float,
    ) -> None:
        try:
            parcel = cloudpickle.dumps((kernel, contract, adapter))
        except Exception as error:
            raise TypeError(
                f"isolate=True cannot send {kernel.name} to another process: {error}. Define it "
                "in a module that can be imported, or run `opspec conform FILE.py:NAME`."
            ) from error
        setup = partial(case_worker.adopt, subject.backend, partial(cloudpickle.loads, parcel))
        super().__init__(timeout, lambda *_: None, expected, setup, 1, is_replay)
        self._subject, self._chosen = subject, cases
        self._terrains, self._seconds = {subject: terrain} if terrain else {}, seconds
        self.promises[subject] = _declared.promise_of(kernel)

    async def work(self) -> None:
        if problem := (await survey(self.workers[0], self._subject.backend)).problem:
            self.errors.append(problem)
            return
        capabilities = Capabilities((), (), (), True, 1, None)
        plan = [(case, [self._subject]) for case in self._chosen]
        await self.examine(plan, {self._subject: capabilities}, self._terrains, self._seconds)

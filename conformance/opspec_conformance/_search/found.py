"""The file in which searches keep the ids of what they find, for later runs to replay first."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from opspec import Contract
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.narrowed import Constraints, Narrowed
from opspec_conformance._report import files
from opspec_conformance._results import AGAINST

_HEADING = "# Cases that a search has found to fail. Later runs replay them first.\n"


class FoundFile:
    """It has an id on each line, and need not exist yet. Messages call it by `name`."""

    def __init__(self, path: Path, name: str, own: Contract | None = None) -> None:
        self._path, self._name = path, name
        files.check_writable({name: path})
        self._text = files.read_text(name, path) if path.exists() else _HEADING
        self._cases: list[Case] = []
        self.against: list[str] = []
        """The ids of cases against a user's reference."""
        for number, line in enumerate(self._text.splitlines(), 1):
            try:
                if (case := line.partition("#")[0].strip()).startswith(AGAINST):
                    self.against.append(case)
                elif case:
                    self._cases.append(Case.parse(case, own))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None

    def cases_of(
        self, contract: Contract, dtypes: Sequence[str], constraints: Constraints | None
    ) -> list[Case]:
        """Those that one kernel is meant for. Others may have come from another kernel."""
        own = [case for case in self._cases if case.contract is contract and case.dtype in dtypes]
        return [c for c in own if Narrowed(c.space, constraints or {}, dtypes).allows(c.choice)]

    def add(self, ids: Iterable[str]) -> None:
        known = {*(case.id for case in self._cases), *self.against, *self._text.splitlines()}
        if new := [each for each in dict.fromkeys(ids) if each not in known]:
            self._text = "\n".join([*self._text.splitlines(), *new, ""])
            files.write_whole(self._name, self._path, self._text)

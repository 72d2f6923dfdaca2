"""The file in which searches keep the ids of what they find, for later runs to replay first."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from opspec import Contract
from opspec._dispatch import registry
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.narrowed import Constraints, Narrowed
from opspec_conformance._report import files
from opspec_conformance._results import AGAINST
from opspec_conformance._search.search import Search

_HEADING = "# Cases that a search has found to fail. Later runs replay them first."


class FoundFile:
    """It has an id on each line, and need not exist yet. Messages call it by `name`."""

    def __init__(self, path: Path, name: str, own: Contract | None = None) -> None:
        self._path, self._name = path, name
        files.check_writable({name: path})
        self._cases: list[Case] = []
        self.against: list[str] = []
        """The ids of cases against a user's reference."""
        # Other operators' lines may be there for contracts that only their own runs know.
        known = {*registry.contracts(), *([own.name] if own else [])}
        for number, line in enumerate(self._lines(), 1):
            try:
                if (case := _id_on(line)).startswith(AGAINST):
                    self.against.append(case)
                elif case and ("/" not in case or case.partition("/")[0] in known):
                    self._cases.append(Case.parse(case, own))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None

    def _lines(self) -> list[str]:
        is_there = self._path.exists()
        return files.read_text(self._name, self._path).splitlines() if is_there else [_HEADING]

    def cases_of(
        self, contract: Contract, dtypes: Sequence[str], constraints: Constraints | None
    ) -> list[Case]:
        """Those that one kernel is meant for. Others may have come from another kernel."""
        own = [case for case in self._cases if case.contract is contract and case.dtype in dtypes]
        return [c for c in own if Narrowed(c.space, constraints or {}).allows(c.choice)]

    def add(self, searches: Iterable[Search[Any]]) -> None:
        ids = (shrunk.point.id for search in searches for shrunk in search.found)
        lines = self._lines()  # Another run may have added some since this one began.
        known = set(map(_id_on, lines))
        if new := [each for each in dict.fromkeys(ids) if each not in known]:
            files.write_whole(self._name, self._path, "\n".join([*lines, *new, ""]))


def _id_on(line: str) -> str:
    return line.partition("#")[0].strip()

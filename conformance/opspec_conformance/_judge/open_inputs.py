"""The part of one call that a kernel's `leaves_open` takes out of its verdict."""

from collections.abc import Collection, Iterable

from opspec_conformance._judge.prepared_case import PreparedCase
from opspec_conformance._tolerances.formats import Values


class OpenInputs:
    def __init__(self, case: PreparedCase, names: Iterable[str]) -> None:
        self._outputs = case.inputs.outputs
        kinds = [kind for name in names if (kind := case.input_kinds[name]).occurs(case.inputs)]
        self.names = [kind.name for kind in kinds if kind.decides is None]
        """The kinds that decide something here."""
        self.whole_call = bool(self.names)
        self.elements: dict[str, Values] = {}
        """Which elements are left open, for each output that has any."""
        for kind in () if self.whole_call else kinds:
            assert kind.decides is not None
            found = {name: mask for name, mask in kind.decides(case.inputs).items() if mask.any()}
            self.elements |= {n: mask | self.elements.get(n, False) for n, mask in found.items()}
            self.names += [kind.name] if found else []

    @property
    def why(self) -> str:
        return f"it leaves {self.names[0]} open"

    def decides_all(self, outputs: Collection[str]) -> bool:
        sized = [name for name in outputs if self._outputs[name].size]
        return bool(sized) and all(n in self.elements and self.elements[n].all() for n in sized)

    def gaps(self, outputs: Collection[str]) -> list[str]:
        names = self.names if any(name in self.elements for name in outputs) else []
        return [f"the elements that {name} decides, which it leaves open" for name in names]

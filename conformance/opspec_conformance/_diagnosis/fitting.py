"""Faults with a free value, such as "as if eps were 1e-05", fitted to the kernel's output."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np

from opspec._base.trees import Arguments, map_arrays
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._diagnosis.similarity import Rerun
from opspec_conformance._diagnosis.symptoms import Symptom
from opspec_conformance._oracles.inputs import gradient_name
from opspec_conformance._test_kernels.kernel import Arrays, Fault
from opspec_conformance._tolerances.formats import Values

_MOST_STEPS = 12
_MOST_DIGITS = 7
_FURTHEST = 8
"""The most by which a whole number is tried off."""
_EXPLAINED = 0.3
"""The most of the kernel's error that a fit may leave."""

Family = Callable[[float], Fault]


class _Slot(NamedTuple):
    """An argument, or some places in one that is a tuple."""

    name: str
    places: tuple[int, ...] = ()

    def __str__(self) -> str:
        if len(self.places) > 1:
            return f"each number in `{self.name}`"
        return f"`{self.name}{''.join(f'[{place}]' for place in self.places)}`"

    def as_if(self, were: str, change: Callable[[Any], Any]) -> Fault:
        """The fault of reading `change(value)` for each value that is given."""

        def changed(arguments: Arguments) -> Arguments:
            given = arguments[self.name]
            if isinstance(given, tuple | list):
                places = self.places or range(len(given))
                given = tuple(change(x) if i in places else x for i, x in enumerate(given))
            elif isinstance(given, np.ndarray):
                given = np.asarray(change(given if given.dtype.kind == "i" else given.astype("f")))
            elif given is not None:
                given = change(given)
            return arguments | {self.name: given}

        mistake = f"It behaves as if {self} were {were}."
        return Fault(f"option-misread:{self.name}", mistake, arguments=changed, is_complete=True)

    def constant(self, value: Any) -> Fault:
        fault = self.as_if(repr(value), lambda given: value)
        if self.places:
            return fault
        fixed = {self.name: value}
        return replace(fault, arguments=lambda arguments: arguments | fixed, fixed=fixed)

    def shifted(self, by: float) -> Fault:
        were = f"{abs(by):.7g} {'more' if by > 0 else 'less'} than it is"
        return self.as_if(were, lambda given: given + by)

    def reversed(self) -> Fault:
        def changed(a: Arguments) -> Arguments:
            return a | {self.name: a[self.name] and a[self.name][::-1]}

        return replace(self.as_if("in reverse order", lambda given: given), arguments=changed)

    def scaled(self, by: float) -> Fault:
        return self.as_if(f"{by:.7g} times what it is", lambda given: given * by)


def fitted_faults(rerun: Rerun, symptom: Symptom) -> Iterator[Fault]:
    """Faults that may give this one wrong output, simplest first. Other cases must confirm them."""
    if (got := rerun.output(symptom)) is None:
        return
    contract, fit = symptom.case.contract, _Fit(rerun, symptom, got)
    suite, arguments = suite_for(contract), symptom.case.prepared().inputs.arguments
    for name, given in arguments.items():
        if name not in (contract.seed, contract.dropout_rate):
            factor = suite.space.factors.get(name)
            annotation = contract.signature.parameters[name].annotation
            known = [*(factor.values if factor else ()), *_literals(annotation)]
            yield from _misread(fit, name, given, known, _literals(annotation))
    families: list[Family] = [fault.family for fault in suite.faults if fault.family]
    families.append(partial(_multiple, symptom.lead.output or ""))
    for family in families:
        if (number := fit.best(family, 1.0)) is not None and abs(number) > 1e-6:
            yield from fit.rounded(family, number)


def _literals(annotation: Any) -> list[str]:
    inner = get_args(annotation)
    return [word for a in inner for word in ([a] if isinstance(a, str) else _literals(a))]


def _misread(
    fit: "_Fit", name: str, given: Any, known: Sequence[Any], words: Sequence[str]
) -> Iterator[Fault]:
    """`known` holds the values that cases give the factor of this name, which may be codes."""
    slot, numbers = _Slot(name), [value for value in known if type(value) in (int, float)]
    if isinstance(given, bool | str):
        options = [*words, False, True] if isinstance(given, bool) or words else known
        options = [
            v for v in options if isinstance(v, str) or isinstance(given, bool) or v in known
        ]
        yield from map(slot.constant, dict.fromkeys(v for v in options if v != given))
        if isinstance(given, bool):
            yield slot.as_if("its opposite", lambda value: not value)
    elif given is None:
        starts = [value for value in numbers if value]
        fits = (fit.best(slot.constant, float(start)) for start in starts[:3])
        if (number := next((n for n in fits if n is not None), None)) is not None:
            yield from fit.rounded(slot.constant, number)
        yield from (slot.constant(value) for value in known if isinstance(value, tuple))
    elif isinstance(given, tuple) and all(type(x) in (int, float) for x in given):
        for place, value in enumerate(given):
            yield from _misread_number(fit, _Slot(name, (place,)), value)
        if all(type(x) is int for x in given):
            yield from map(_Slot(name, tuple(range(len(given)))).shifted, _offsets())
        yield slot.reversed()
    elif isinstance(given, np.ndarray):
        if given.dtype.kind == "i":
            yield from map(slot.shifted, (1, -1))
        elif given.ndim == 0 and given.dtype.kind == "f":
            yield from _misread_number(fit, slot, float(given))
        elif given.ndim == 1 and (number := fit.best(slot.shifted, 0.0)) is not None:
            yield from fit.rounded(slot.shifted, number)
    elif type(given) in (int, float):
        takes_fractions = any(type(value) is float for value in numbers)
        yield from _misread_number(fit, slot, float(given) if takes_fractions else given)
        yield from (slot.constant(value) for value in numbers if type(value) is int)


def _offsets() -> list[int]:
    return [sign * by for by in range(1, _FURTHEST + 1) for sign in (1, -1)]


def _misread_number(fit: "_Fit", slot: _Slot, given: float) -> Iterator[Fault]:
    """One case gives the value that was used, but not how it came from the one that was given."""
    if isinstance(given, int):
        for by in filter(lambda by: fit.explains(slot.shifted(by)), _offsets()):
            yield from (slot.constant(given + by), slot.shifted(by))
        yield slot.as_if("half what it is", lambda value: value // 2)
        yield slot.as_if("twice what it is", lambda value: value * 2)
        return
    if (number := fit.best(slot.constant, given)) is not None:
        yield from fit.rounded(slot.constant, number)
        yield slot.as_if("its square, or were applied twice", lambda value: value * value)
        yield slot.as_if("its square root", lambda value: abs(value) ** 0.5)
        yield from fit.rounded(slot.scaled, number / given) if given else ()
        yield from fit.rounded(slot.shifted, number - given)
    yield slot.as_if("its reciprocal", lambda value: 1 / value if value else value)


def _multiple(output: str, factor: float) -> Fault:
    """The arrays of one list count as one output."""

    def listed(name: str) -> str:
        return re.sub(r"\.\d+", "", name)

    def scaled(label: Callable[[str], str], arrays: Arrays, _: Arguments) -> Arrays:
        own = listed(output)
        return map_arrays(lambda path, x: x * factor if listed(label(path)) == own else x, arrays)

    mistake = f"`{listed(output)}` is {factor:.7g} times what it should be."
    results, gradients = partial(scaled, str), partial(scaled, gradient_name)
    return Fault("constant-factor", mistake, results=results, gradients=gradients)


def conforming_call(fault: Fault) -> str:
    """The `fixed` under which a kernel with this fault is right."""
    pairs = (
        f"{json.dumps(name)}: {value!r}".replace("'", '"') for name, value in fault.fixed.items()
    )
    return f"fixed={{{', '.join(pairs)}}}"


class _Fit:
    """Least squares on one output of one case."""

    def __init__(self, rerun: Rerun, symptom: Symptom, got: Values) -> None:
        self._rerun, self._case, self._name = rerun, symptom.case, symptom.lead.output or ""
        self._finite = np.isfinite(got)
        self._got = got[self._finite]
        self._error = self._distance(self._play(Fault("", "")))

    def _play(self, fault: Fault) -> Values:
        unrounded = replace(fault, rounding=lambda x, _: np.asarray(x))
        values = self._rerun.faulty_outputs(unrounded, self._case, self._name).get(self._name)
        if values is None or values.shape != self._finite.shape:
            return np.full_like(self._got, np.nan)
        return values.astype(np.float64)[self._finite]

    @np.errstate(all="ignore")
    def _distance(self, values: Values) -> float:
        return float(np.nan_to_num(np.linalg.norm(values - self._got), nan=np.inf, posinf=np.inf))

    def explains(self, fault: Fault) -> bool:
        return self._distance(self._play(fault)) < _EXPLAINED * self._error

    @np.errstate(all="ignore")
    def best(self, family: Family, start: float) -> float | None:
        """By the secant method. `None` if no number explains most of the error."""
        if not 0 < self._error < math.inf:
            return None
        number, values = start, self._play(family(start))
        # The first step must be long enough to rise above rounding.
        for step in (abs(start) / 64 or 1e-9) * 32.0 ** np.arange(7):
            other, others = start + float(step), self._play(family(start + float(step)))
            if not np.linalg.norm(others - values) < self._error / 100:
                break
        idle = 0
        for _ in range(_MOST_STEPS):
            slope = (others - values) / (other - number)
            if self._distance(others) < self._distance(values):
                (number, values), other = (other, others), number
            trial = number + float(np.vdot(slope, self._got - values) / np.vdot(slope, slope))
            if not math.isfinite(trial) or trial in (number, other) or idle == 3:
                break
            other, others = trial, self._play(family(trial))
            if self._distance(others) == math.inf:  # As where an epsilon has turned negative.
                other, others = number / 16, self._play(family(number / 16))
            idle = 0 if self._distance(others) < 0.9 * self._distance(values) else idle + 1
        return number if self._distance(values) < _EXPLAINED * self._error else None

    def rounded(self, family: Family, number: float) -> Iterator[Fault]:
        """With the fewest digits that fit about as well."""
        noise = 1.2e-7 * float(np.linalg.norm(self._got))
        limit = 1.2 * self._distance(self._play(family(number))) + noise
        for short in (0.0, *(float(f"{number:.{n}g}") for n in range(1, _MOST_DIGITS + 1))):
            if self._distance(self._play(family(short))) <= limit:
                yield family(short)
                return

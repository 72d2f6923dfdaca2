"""Faults with a free value, such as "as if eps were 1e-05", fitted to the kernel's output."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import numpy as np

from opspec._base.trees import Arguments, map_arrays
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._diagnosis.similarity import Comparer
from opspec_conformance._diagnosis.symptoms import Symptom
from opspec_conformance._oracles.inputs import gradient_name, numpy_call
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
        fault = self.as_if(_source(value), lambda given: value)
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


def fitted_faults(comparer: Comparer, symptom: Symptom) -> Iterator[Fault]:
    """Faults that may give this one wrong output, simplest first. Other cases must confirm them."""
    if (got := comparer.rerun.output(symptom)) is None:
        return
    contract, fit = symptom.case.contract, _Fit(comparer, symptom, got)
    suite, arguments = suite_for(contract), symptom.case.prepared().inputs.arguments
    for name, given in arguments.items():
        if name not in (contract.seed, contract.dropout_rate):
            factor = suite.space.factors.get(name)
            annotation = contract.signature.parameters[name].annotation
            known = [*(factor.values if factor else ()), *_examples(annotation)]
            yield from _misread(fit, name, given, known)
    families: list[Family] = [fault.family for fault in suite.faults if fault.family]
    families.append(partial(_multiple, symptom.lead.output or ""))
    for family in families:
        if (number := fit.best(family, 1.0)) is not None and abs(number) > 1e-6:
            yield from fit.rounded(family, number)


def _source(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def conforming_call(fault: Fault) -> str:
    """The `fixed` under which a kernel with this fault is right."""
    return f"fixed={{{', '.join(f'{_source(n)}: {_source(v)}' for n, v in fault.fixed.items())}}}"


def _examples(annotation: Any) -> list[Any]:
    """Values that an annotation allows: all of a `Literal` or a `bool`, and one of a `float`."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) in (Union, UnionType):
        return [value for each in get_args(annotation) for value in _examples(each)]
    return [False, True] if annotation is bool else [1.0] if annotation is float else []


def _misread(fit: "_Fit", name: str, given: Any, known: Sequence[Any]) -> Iterator[Fault]:
    """`known` holds values that the argument may have. For an array, they are only codes."""
    slot, numbers = _Slot(name), [value for value in known if type(value) in (int, float)]
    if isinstance(given, bool | str):
        choices = [value for value in known if isinstance(value, bool | str)]
        choices += [not given] if isinstance(given, bool) else []
        yield from (slot.constant(value) for value in dict.fromkeys(choices) if value != given)
        if isinstance(given, bool):
            yield slot.as_if("its opposite", lambda value: not value)
    elif given is None:
        starts = [value for value in numbers if value]
        fits = (fit.best(slot.constant, float(start)) for start in starts[:4])
        if (number := next((n for n in fits if n is not None), None)) is not None:
            yield from fit.rounded(slot.constant, number)
        yield from (slot.constant(value) for value in known if isinstance(value, tuple | str))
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
        constants = (slot.constant(value) for value in numbers if type(value) is int)
        yield from filter(fit.is_defined, constants)


def _offsets() -> list[int]:
    return [sign * by for by in range(1, _FURTHEST + 1) for sign in (1, -1)]


def _misread_number(fit: "_Fit", slot: _Slot, given: float) -> Iterator[Fault]:
    """One case gives the value that was used, but not how it came from the one that was given."""
    if isinstance(given, int):
        allowed = (by for by in _offsets() if fit.is_defined(slot.shifted(by)))
        for by in filter(lambda by: fit.explains(slot.shifted(by)), allowed):
            yield from (slot.constant(given + by), slot.shifted(by))
        halved = slot.as_if("half what it is", lambda value: value // 2)
        doubled = slot.as_if("twice what it is", lambda value: value * 2)
        yield from filter(fit.is_defined, (halved, doubled))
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


class _Fit:
    """Least squares on one output of one case."""

    def __init__(self, comparer: Comparer, symptom: Symptom, got: Values) -> None:
        self._comparer, self._case, self._name = comparer, symptom.case, symptom.lead.output or ""
        self._finite = np.isfinite(got)
        self._got = got[self._finite]
        self._error = self._distance(self._play(Fault("", "")))

    def _play(self, fault: Fault) -> Values:
        unrounded = replace(fault, rounding=lambda x, _: np.asarray(x))
        values = self._comparer.faulty_outputs(unrounded, self._case, self._name).get(self._name)
        if values is None or values.shape != self._finite.shape:
            return np.full_like(self._got, np.nan)
        return values.astype(np.float64)[self._finite]

    @np.errstate(all="ignore")
    def _distance(self, values: Values) -> float:
        return float(np.nan_to_num(np.linalg.norm(values - self._got), nan=np.inf, posinf=np.inf))

    def is_defined(self, fault: Fault) -> bool:
        """What the reference gives for a call that the contract refuses means nothing."""
        contract, arguments = self._case.contract, self._case.prepared().inputs.arguments
        try:
            contract.validate(numpy_call(contract, fault.arguments(arguments)))
        except (TypeError, ValueError):
            return False
        return True

    def explains(self, fault: Fault) -> bool:
        return self._distance(self._play(fault)) < _EXPLAINED * self._error

    def best(self, family: Family, start: float) -> float | None:
        """`None` if no number explains most of the error."""
        if not 0 < self._error < math.inf:
            return None
        number, distance = self._descend(family, start)
        if start and distance > _EXPLAINED * self._error:  # An epsilon may be orders away.
            far = {n: self._distance(self._play(family(n))) for n in (start / 1e6, start / 1e3)}
            if min(far.values()) < distance:
                number, distance = self._descend(family, min(far, key=far.__getitem__))
        return number if distance < _EXPLAINED * self._error else None

    @np.errstate(all="ignore")
    def _descend(self, family: Family, number: float) -> tuple[float, float]:
        """The best number near this one, by the secant method, and its distance."""
        values, idle = self._play(family(number)), 0
        # The first step must rise above rounding. It starts towards zero, away from limits.
        firsts = (63 / 64, 1 / 2, 32, 1e3, 1e6)
        for other in [number * by for by in firsts] if number else (1e-9, 1e-6, 1e-3, 1.0):
            others = self._play(family(other))
            if not np.linalg.norm(others - values) < self._error / 100:
                break
        for _ in range(_MOST_STEPS):
            slope = (others - values) / (other - number)
            if self._distance(others) < self._distance(values):
                (number, values), other = (other, others), number
            trial = number + float(np.vdot(slope, self._got - values) / np.vdot(slope, slope))
            if not math.isfinite(trial) or trial in (number, other) or idle == 2:
                break
            other, others = trial, self._play(family(trial))
            if self._distance(others) > 2 * self._distance(values):  # It overshot.
                other = number / 16 if trial * number < 0 else (number + trial) / 2
                others = self._play(family(other))
            idle = 0 if self._distance(others) < 0.9 * self._distance(values) else idle + 1
        return number, self._distance(values)

    def rounded(self, family: Family, number: float) -> Iterator[Fault]:
        """With the fewest digits that fit about as well."""
        noise = 1.2e-7 * float(np.linalg.norm(self._got))
        limit = 1.2 * self._distance(self._play(family(number))) + noise
        for short in (0.0, *(float(f"{number:.{n}g}") for n in range(1, _MOST_DIGITS + 1))):
            if self._distance(self._play(family(short))) <= limit:
                yield family(short)
                return

"""Which of two modules' parameters and buffers go together, and in which layouts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, chain, combinations, islice
from operator import mul

import numpy as np

from opspec_conformance._against import draws
from opspec_conformance._against.call import STATE, Call, Match, first_few, is_float
from opspec_conformance._against.callee import Responder, Response
from opspec_conformance._against.reference import Reference
from opspec_conformance._tolerances.formats import Values

Shape = tuple[int, ...]

_MOST_TRIED = 32
_NEAR = 1e-3  # No wrong layout comes this close to the reference.
_MOST_LISTED = 6


class UnmatchedParameter(ValueError):
    """The kernel lacks one of the reference's."""


class Matching:
    """Arrays go together by name, or else by order and shape.

    A port to another framework may also keep a weight transposed, or with its axes split. Where
    shapes leave that open, as a square's does, calls on the example decide.
    """

    def __init__(self, reference: Reference, kernel: Responder, example: Call) -> None:
        self._reference, self._kernel = reference, kernel
        self._ours, self._theirs = reference.callee.interface, kernel.interface
        self._is_port = self._ours.framework != self._theirs.framework
        self._parameters, self._example = reference.trainable(), example
        self._open: list[str] = []
        has_raised = False
        if self._is_port and self._ours.state:
            response = kernel.respond(example, {})
            self._theirs, has_raised = response.interface or self._theirs, bool(response.error)
        self.names = self._paired(exact_first=True)
        if self._theirs.state and not has_raised:  # If it has, the cases will say why.
            self._refuse_unmatched()
            self.names = self._nearest(list(self._candidates()))

    def notes(self) -> Iterator[str]:
        if transposed := [name for name, match in self.names.items() if match.is_transposed]:
            yield f"{self._theirs.name} was given {_listed(transposed)} transposed."

    def doubts(self) -> tuple[str, ...]:
        """What may explain wrong values on the example, other than the kernel's arithmetic."""
        if not self._theirs.state:
            remedy = "Make it a module, or write both as functions of their weights."
            return (f"It may lack the reference's weights. {remedy}",) * bool(self._parameters)
        doubts = []
        if pairs := [f"{n} as {m.name}" for n, m in self.names.items() if n != m.name]:
            doubts.append(f"By order, it got {_listed(pairs)}. If that is wrong, name them alike.")
        taken = {match.name for match in self.names.values()}
        if own := [name for name in self._theirs.state if name not in taken]:
            doubts.append(f"It kept its own {_listed(own)}, which the reference lacks.")
        if self._open:
            doubts.append(
                f"Shapes do not show whether it keeps {_listed(self._open)} transposed, and no "
                "layout that was tried gives the reference's results."
            )
        written = self._reference.try_forward(self._example).written
        if updated := [name for name in written if name in self.names and self._is_port]:
            doubts.append(
                f"The reference updates {_listed(updated)}, as in training. Put both in one mode: "
                "a Keras layer trains only with training=True."
            )
        return tuple(doubts)

    def _paired(self, exact_first: bool) -> dict[str, Match]:
        ours, theirs = self._ours.state, self._theirs.state
        moved = _renumbered(ours, theirs)
        names = {
            name: fits[0]
            for name in ours
            if name in theirs and not name.startswith(moved) and (fits := self._fits(name, name))
        }
        free = [own for own in theirs if own not in names]
        for is_exact in (True, False) if exact_first else (False,):
            for name in (name for name in ours if name not in names):
                owns = (own for own in free if not is_exact or theirs[own] == ours[name])
                if match := next((m for own in owns for m in self._fits(name, own)), None):
                    names[name] = match
                    free.remove(match.name)
        return {name: names[name] for name in ours if name in names}

    def _fits(self, name: str, own: str) -> list[Match]:
        """The layouts in which the kernel's `own` could hold the reference's `name`."""
        shape, own_shape = self._ours.state[name], self._theirs.state[own]
        if (name in self._ours.integers) != (own in self._theirs.integers):
            return []
        if not self._is_port or name not in self._parameters:
            return [Match(own)] * (shape == own_shape)
        has_order = sum(size > 1 for size in shape) > 1
        return [
            match
            for match in (Match(own), *[Match(own, is_transposed=True)] * has_order)
            if _splits_into(tuple(shape[axis] for axis in match.axes(len(shape))), own_shape)
        ]

    def _refuse_unmatched(self) -> None:
        taken = {match.name for match in self.names.values()}
        left = [f"{own} {shape}" for own, shape in self._theirs.state.items() if own not in taken]
        if name := next((name for name in self._parameters if name not in self.names), None):
            raise UnmatchedParameter(
                f"kernel: {self._theirs.name} has nothing to match the reference's parameter "
                f"{name.removeprefix(STATE)}, of shape {self._ours.state[name]}. "
                + f"It has left: {_listed(left)}. " * bool(left)
                + "Give it one of that shape, or write both as functions of their weights."
            )

    def _candidates(self) -> Iterator[dict[str, Match]]:
        in_order = self._paired(exact_first=False)
        is_other = in_order != self.names and in_order.keys() == self.names.keys()
        for names in (self.names, *[in_order] * is_other):
            self._open = [name for name, m in names.items() if len(self._fits(name, m.name)) > 1]
            groups = defaultdict(list)
            is_few = 2 ** len(self._open) <= _MOST_TRIED
            for name in self._open:
                groups[name if is_few else self._theirs.state[names[name].name]].append(name)
            counts = dict.fromkeys([0, len(groups), *range(len(groups))])
            subsets = chain.from_iterable(combinations(groups.values(), n) for n in counts)
            for subset in islice(subsets, _MOST_TRIED):
                yield names | {n: Match(names[n].name, is_transposed=True) for n in chain(*subset)}

    def _nearest(self, candidates: list[dict[str, Match]]) -> dict[str, Match]:
        """The first, unless another's results are clearly nearer to the reference's."""
        if len(candidates) == 1:
            return candidates[0]
        state = self._example.state
        blank = [name for name in self._parameters if draws.is_constant(state[name])]
        shaken = {name: draws.shaken(state[name], draws.generator(0, name)) for name in blank}
        call = replace(self._example, state=state | shaken)
        expected, errors = self._reference.respond(call).fresh, []
        for names in candidates:
            errors.append(_error(self._kernel.respond(call, names), expected))
            if not _NEAR < errors[-1] < math.inf:
                break
        best = int(np.argmin(errors))
        if errors[best] < errors[0] / 4 or errors[best] <= _NEAR:
            self._open = []
            return candidates[best]
        return candidates[0]


def _renumbered(ours: Iterable[str], theirs: Iterable[str]) -> tuple[str, ...]:
    """The lists of layers in which a number means another layer, as when activations are fused."""

    def numbered(names: Iterable[str]) -> set[tuple[str, str]]:
        return {(n[: m.start()], m[0]) for n in names for m in re.finditer(r"(?<=\.)\d+\.", n)}

    known = numbered(ours)
    lists = {prefix for prefix, _ in numbered(theirs) - known}
    return tuple(prefix + number for prefix, number in known if prefix in lists)


def _splits_into(shape: Shape, other: Shape) -> bool:
    """Whether `other` is `shape` with some axes split, as into heads, or axes of 1 added."""
    ends, other_ends = ({1, *accumulate(sizes, mul)} for sizes in (shape, other))
    return math.prod(shape) == math.prod(other) and ends <= other_ends


def _error(response: Response, expected: dict[str, Values]) -> float:
    """The largest relative one among the results."""
    errors = []
    for name, y in expected.items():
        if name not in response.fresh or response.fresh[name].shape != y.shape:
            return math.inf
        if is_float(y):
            got, y = (
                np.nan_to_num(x.astype(float), False, 0, 0, 0) for x in (response.fresh[name], y)
            )
            errors.append(float(np.linalg.norm(got - y) / (np.linalg.norm(y) or 1)))
    return max(errors, default=0.0)


def _listed(names: list[str]) -> str:
    return first_few(names, _MOST_LISTED).replace(STATE, "")

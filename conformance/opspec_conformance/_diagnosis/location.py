"""Where in an output the wrong elements lie, in words."""

from collections.abc import Iterator

import numpy as np

from opspec_conformance._tolerances.formats import Values

_FEWEST = 3  # One or two elements fit any pattern.
_DENSE = 0.5
_MOST = 0.5  # A longer run says little, unless it is all but the first tiles.
_TILE = 8


def location(wrong: Values) -> str | None:
    """As in "the last 2 rows (axis 0)", or `None` if they show no pattern."""
    count = np.count_nonzero(wrong)
    if count == 0 or wrong.ndim == 0 or count == wrong.size:
        return None
    places = []
    for axis in range(wrong.ndim):
        hit = np.flatnonzero(wrong.any(tuple(a for a in range(wrong.ndim) if a != axis)))
        is_at_end = len(hit) == wrong.shape[axis] - hit[0]
        if len(hit) < wrong.shape[axis] and (count >= _FEWEST or is_at_end):
            noun = _noun(axis, wrong.ndim)
            places += [f"{place} (axis {axis})" for place in _pattern(hit, wrong.shape[axis], noun)]
    return ", and ".join(places or _triangle(wrong)) or None


@np.errstate(all="ignore")
def patterns(got: Values, right: Values, wrong: Values) -> list[str]:
    """What the wrong elements are, and where they lie, worded to follow "they"."""
    values, factors, said = got[wrong], got[wrong] / right[wrong], []
    if len(values) >= _FEWEST:
        factor = float(np.median(factors))
        if np.isnan(values).all() or (values == values[0]).all():
            said.append(f"are all {float(values[0]) + 0.0:g}".replace("nan", "NaN"))
        elif np.all(abs(factors - factor) < abs(factor - 1) / 20):
            digits = 4 if abs(factor - 1) > 0.1 else 6
            said.append(f"are about {factor:.{digits}g} times the right ones")
    if place := location(wrong):
        said.append(f"lie in {place}")
    return said


def _noun(axis: int, rank: int) -> str:
    if rank == 1:
        return "element"
    if axis >= rank - 2:
        return "column" if axis == rank - 1 else "row"
    return "channel" if axis == 1 else "slice"


def _pattern(hit: Values, size: int, noun: str) -> Iterator[str]:
    first, last, count = int(hit[0]), int(hit[-1]), len(hit)
    some = noun if count == 1 else f"{count} {noun}s"
    period = int(np.gcd.reduce(np.diff(hit)))
    if count == last - first + 1:
        if count > _MOST * size:
            yield from [f"{noun}s from {first} on"] * (last == size - 1 and first % _TILE == 0)
        elif last == size - 1 or first == 0:
            yield f"the {'first' if first == 0 else 'last'} {some}"
        else:
            yield f"{noun} {first}" if count == 1 else f"{noun}s {first} to {last}"
    elif period > 1 and count >= _DENSE * (size // period) and (count > 2 or size <= 3 * period):
        yield f"every {_ordinal(period)} {noun}, from {first}"
    elif count > 4 * _FEWEST and first >= size / 4:
        yield f"{noun}s from {first} on"


def _triangle(wrong: Values) -> list[str]:
    if wrong.ndim < 2 or np.count_nonzero(wrong) < 4 * _FEWEST:
        return []
    *_, rows, columns = np.nonzero(wrong)
    sides = {"on": rows == columns, "above": rows < columns, "below": rows > columns}
    return [f"places {side} the diagonal" for side, holds in sides.items() if holds.all()]


def _ordinal(n: int) -> str:
    is_teen = n % 100 in (11, 12, 13)
    return f"{n}{'th' if is_teen else {1: 'st', 2: 'nd', 3: 'rd'}.get(n % 10, 'th')}"

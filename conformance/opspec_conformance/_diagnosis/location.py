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
def whereabouts(name: str, got: Values, right: Values, wrong: Values) -> str | None:
    """A clause on what the wrong elements are and where they lie, if there is anything to say."""
    if not wrong.any() or got.size == 1:
        return None
    values, said = got[wrong], []
    factor = float(np.median(values / right[wrong]))
    if np.isnan(values).all() or (len(values) >= _FEWEST and (values == values[0]).all()):
        said.append(f"are all {float(values[0]) + 0.0:g}")
    elif len(values) >= _FEWEST and np.all(
        abs(values / right[wrong] - factor) < abs(factor - 1) / 20
    ):
        said.append(
            f"are about {factor:.{3 if abs(factor - 1) > 0.1 else 5}g} times the right ones"
        )
    if place := location(wrong):
        said.append(f"lie in {place}")
    return f"the wrong elements of {name} {' and '.join(said)}" if said else None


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

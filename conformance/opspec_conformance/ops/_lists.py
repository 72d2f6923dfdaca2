"""The shapes of operators that take a list of tensors."""

from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, Factor, around, option, size

FACTORS: dict[str, Factor] = {
    "tensors": size(3, 1, 2, 7, alone=(70,), longest=2**8),
    "elements": size(37, 1, 2, 8, 17, 100, alone=(0, 3, *around(16, 64, 256, 1024))),
    "empty": option(None, "some"),
}
EDGES: list[Choice] = [{"tensors": 1}, {"tensors": 7}, {"elements": 0}, {"layout": "mixed"}]
LARGE: list[Choice] = [
    {"tensors": 3, "elements": 21851},  # The second tensor passes 2**16, between two smaller ones.
]
FULL: list[Choice] = [{"tensors": 7, "elements": 100_003}]


def shapes(c: Choice, draw: Draw) -> list[tuple[int, ...]]:
    """Every rank, an empty tensor and a square one. The first has `elements` in its last axis."""
    n = c["elements"]
    cycle = [(n,), (3, n), (4, 4), (), (0, 5), (2, 3, n), (n, 1)]
    shapes = [cycle[index % len(cycle)] for index in range(c["tensors"])]
    if c["empty"] is None:
        return shapes
    empty = draw.placed(draw.chance((len(shapes),), 0.3))
    return [(0,) if is_empty else shape for shape, is_empty in zip(shapes, empty, strict=True)]


def cost(c: Choice) -> int:
    return c["tensors"] * (2 * c["elements"] + 1500)

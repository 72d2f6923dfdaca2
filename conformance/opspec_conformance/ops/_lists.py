"""The shapes of operators that take a list of tensors."""

from opspec_conformance._cases.factors import Choice, Factor, around, size

FACTORS: dict[str, Factor] = {
    "tensors": size(3, 1, 2, 7, alone=(70,)),
    "elements": size(37, 1, 2, 8, 17, 100, alone=(0, 3, *around(16, 64, 256, 1024))),
}
EDGES: list[Choice] = [{"tensors": 1}, {"tensors": 7}, {"elements": 0}, {"layout": "mixed"}]
LARGE: list[Choice] = [
    {"tensors": 1, "elements": 70001},
    {"tensors": 3, "elements": 21851},  # The second tensor passes 2**16, between two smaller ones.
    {"tensors": 400, "elements": 3},
]
FULL: list[Choice] = [{"tensors": 7, "elements": 100_003}]


def shapes(c: Choice) -> list[tuple[int, ...]]:
    """Every rank, an empty tensor and a square one. The first has `elements` in its last axis."""
    n = c["elements"]
    cycle = [(n,), (3, n), (4, 4), (), (0, 5), (2, 3, n), (n, 1)]
    return [cycle[index % len(cycle)] for index in range(c["tensors"])]


def cost(c: Choice) -> int:
    return c["tensors"] * (2 * c["elements"] + 200)

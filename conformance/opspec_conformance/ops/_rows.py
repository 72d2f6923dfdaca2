"""The shapes of operators that work on rows, or on each element."""

import math

from opspec_conformance._cases.factors import Choice, Factor, around, size

_TILES = (16, 32, 64, 128, 256, 512, 1024)
FACTORS: dict[str, Factor] = {
    "rank": size(2, 1, 3, 4, alone=(5,), longest=0),
    "rows": size(5, 1, 2, 8, 17, alone=(0, 3, 64, 65, 257)),
    "width": size(
        *(37, 1, 2, 3, 7, 8, 16, 17, 64, 100, 129, 300),
        alone=(4, 5, 9, *around(*_TILES), 96, 768, 1280, 2049, 4096, 4099, 5120),
    ),
}
ELEMENTWISE = FACTORS | {"rank": size(2, 0, 1, 3, 4, alone=(5,), longest=0)}

# For a variant of another operator, whose own cases have the longest axes.
FEWER: dict[str, Factor] = {
    "rank": size(2, 1, 3, longest=0),
    "rows": size(5, 1, 2, 17, alone=(0, 64, 65), longest=2**10),
    "width": size(
        *(48, 1, 2, 3, 8, 18, 64, 96, 129, 300),
        alone=(*around(32, 128, 512), 2880, 4096),
        longest=2**14,
    ),
}

EDGES: list[Choice] = [
    {"rows": 0},
    {"width": 1},
    {"rank": 3, "layout": "transposed"},
    {"width": 1025},
]
FULL: list[Choice] = [{"width": 0}, {"rows": 1031, "width": 4096}]


def shape(c: Choice) -> tuple[int, ...]:
    return (2, 3, 2, c["rows"], c["width"])[5 - c["rank"] :]


def cost(c: Choice) -> int:
    return math.prod(shape(c))


def valid(c: Choice, lowest_rank: int = 1) -> bool:
    """NaN is tried in the forward pass alone: where it spreads in a gradient is not fixed."""
    return lowest_rank <= c["rank"] <= 5 and (
        c["values"] != "nan" or c.get("gradients", "off") == "off"
    )

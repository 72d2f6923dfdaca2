"""Rules for a contract's `validate`. Each takes the `Call`, and its error names the remedy.

Rules on sizes also work in a graph that does not know them yet, where a plain `if` would raise.
"""

from opspec._contracts.validation import (
    broadcasts,
    flag,
    floating,
    integer,
    integers,
    like_data,
    number,
    of_dtype,
    require,
    shape,
    word,
)

__all__ = [
    "broadcasts",
    "flag",
    "floating",
    "integer",
    "integers",
    "like_data",
    "number",
    "of_dtype",
    "require",
    "shape",
    "word",
]

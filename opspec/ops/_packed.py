"""What the operators on block-quantised arrays share."""

import math
from collections.abc import Sequence
from typing import Any

from opspec._base.formats import Format
from opspec._contracts import Array, Namespace

E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
"""The value of each code."""
E8M0 = (*(2.0 ** (byte - 127) for byte in range(255)), math.nan)
HOW_TO_PACK = "Pack two 4-bit codes to a byte along `in`, with the first in its low half."


def holder(format: Format) -> str:
    """The dtype of an array of `format`. Bytes stand in for those that some framework lacks."""
    return "uint8" if format.width == 4 or format.dtype == "float8_e8m0fnu" else format.dtype


def count(sizes: Sequence[Any]) -> Any:
    """Their product. A compiler cannot follow `math.prod` on symbolic sizes."""
    product = 1
    for size in sizes:
        product = product * size
    return product


def block_count(length: Any, block: int) -> Any:
    """The last block may be short."""
    return (length + block - 1) // block


def looked_up(xp: Namespace, table: Sequence[float], codes: Array, dtype: Any) -> Array:
    values, shape = xp.asarray(table, dtype=dtype, device=codes.device), xp.shape(codes)
    return xp.reshape(xp.take(values, xp.reshape(codes, (count(shape),)), axis=0), shape)


def unpacked(xp: Namespace, pairs: Array, axis: int) -> Array:
    """The 4-bit codes of a matrix of bytes, as int32. Each low half comes first along `axis`."""
    rows, columns = xp.shape(pairs)
    pairs = xp.astype(pairs, xp.int32)
    # On a DTensor, `>>` silently does nothing.
    halves = xp.stack([pairs & 15, pairs // 16], axis=axis + 1)
    return xp.reshape(halves, (rows, 2 * columns) if axis else (2 * rows, columns))


def spread(xp: Namespace, of_blocks: Array, block: int, like: Array, axis: int) -> Array:
    """Each block's value, for each of its places along that axis of `like`."""
    (rows, columns), length = xp.shape(of_blocks), xp.shape(like)[axis]
    block = min(block, max(length, 1))
    if axis:
        copies = xp.broadcast_to(of_blocks[:, :, None], (rows, columns, block))
        return xp.reshape(copies, (rows, columns * block))[:, :length]
    copies = xp.broadcast_to(of_blocks[:, None, :], (rows, block, columns))
    return xp.reshape(copies, (rows * block, columns))[:length, :]

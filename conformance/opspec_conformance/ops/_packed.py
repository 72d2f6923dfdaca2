"""What the cases and faults of the block-quantised operators share."""

from collections.abc import Callable, Iterator

import numpy as np

from opspec._base.trees import Arguments
from opspec_conformance._cases.factors import Choice, Factor, around, size
from opspec_conformance._test_kernels.kernel import Fault
from opspec_conformance._tolerances.formats import Values

PRODUCT_SIZES: dict[str, Factor] = {
    "rank": size(2, 1, 3, 4, longest=0),
    "rows": size(5, 1, 2, 16, 33, alone=(0, *around(64), 129), longest=2**8, typical=(1, 16)),
    "columns": size(24, 1, 2, 8, 65, alone=(0, *around(128)), longest=2**10, typical=[64]),
}


def leading_shape(c: Choice) -> tuple[int, ...]:
    return (2, 3, c["rows"])[4 - c["rank"] :]


def product_cost(c: Choice) -> int:
    rows = int(np.prod(leading_shape(c), dtype=object))
    return rows * (c["inner"] + c["columns"]) + c["inner"] * c["columns"]


def packed(codes: Values) -> Values:
    """Along the last axis."""
    return np.asarray(codes[..., 0::2] + 16 * codes[..., 1::2], np.uint8, order="C")


def unpacked(pairs: Values) -> Values:
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1)
    return codes.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def swapped(pairs: Values) -> Values:
    return (pairs >> 4) | (pairs & 15) << 4


def reordered(x: Values, order: Values) -> Values:
    """With each whole run of `len(order)` along the last axis in that order."""
    places = np.arange(x.shape[-1])
    runs = places[: len(places) - len(places) % len(order)].reshape(-1, len(order))
    runs[...] = runs[:, order]
    return x[..., places]


def split_halves(pairs: Values, block: int, is_read: bool) -> Values:
    """As ggml would write these codes, or would read these bytes."""
    order = np.arange(block).reshape(2, -1).T.ravel()
    return packed(reordered(unpacked(pairs), np.argsort(order) if is_read else order))


def tiled(scales: Values, is_read: bool) -> Values:
    """As Blackwell's matrix units have a matrix of scales, if its tiles need no padding."""
    if scales.ndim != 2 or scales.shape[0] % 128 or scales.shape[1] % 4 or not scales.size:
        return scales
    places = np.arange(scales.size).reshape(-1, 4, 32, scales.shape[1] // 4, 4)
    order = places.transpose(0, 3, 2, 1, 4).ravel()
    return scales.ravel()[np.argsort(order) if is_read else order].reshape(scales.shape)


def nibble_faults(
    make: Callable[[Callable[[Values, int], Values]], Arguments], is_read: bool
) -> Iterator[Fault]:
    """`make(change)` gives the fields of a fault that applies `change(pairs, block)`."""
    yield Fault(
        "nibble-order:swapped",
        "The first of two 4-bit codes is in a byte's high half. It belongs in the low half.",
        **make(lambda pairs, block: swapped(pairs)),
        is_convention=True,
    )
    yield Fault(
        "nibble-order:halves",
        "A byte holds elements half a block apart, as in ggml. It must hold two neighbours.",
        **make(lambda pairs, block: split_halves(pairs, block, is_read)),
        is_convention=True,
    )


def inverted_tensor_scale(a: Arguments) -> Arguments:
    scale = a["tensor_scale"]
    return a if scale is None else a | {"tensor_scale": 1 / np.float32(scale)}


TENSOR_SCALE_INVERTED = Fault(
    "tensor-scale-inverted",
    "`tensor_scale` is taken for its reciprocal, as in FlashInfer. It multiplies decoded values.",
    arguments=inverted_tensor_scale,
    is_convention=True,
)

"""`linear`, `quantized_linear` and `grouped_linear`."""

import itertools
import math
from collections.abc import Collection

import numpy as np

from opspec_cpu.arrays import Array
from opspec_cpu.host import Host, Tensor
from opspec_cpu.ops.products.kernel import product
from opspec_cpu.ops.products.operands import Operand, floats
from opspec_cpu.ops.products.plan import Block, cut
from opspec_cpu.ops.products.reuse import HISTORY


def linear(host: Host, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _mapped(host, x, floats(weight), weight.shape[1], bias)


def linear_backward(
    host: Host, dy: Array, y: None, x: Array, weight: Array, bias: Tensor, *, needs: Collection[str]
) -> dict[str, Array]:
    found = {"x": linear(host, dy, weight.T, None)} if "x" in needs else {}
    x, dy = _as_rows(x), _as_rows(dy)
    if "weight" in needs:
        found["weight"] = host.empty_like(weight)
        _sum_outer_products(host, found["weight"], x, dy)
    if "bias" in needs:
        found["bias"] = _sum_rows(host, bias, dy)
    return found


def quantized_linear(
    host: Host,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    *,
    bits: int,
    group_size: int,
) -> Tensor:
    weight = Operand(codes, _narrowed(scales), _narrowed(zeros), bits, group_size)
    return _mapped(host, x, weight, codes.shape[1], bias)


def quantized_linear_backward(
    host: Host,
    dy: Array,
    y: None,
    x: Array,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor,
    bias: Tensor,
    *,
    needs: Collection[str],
    bits: int,
    group_size: int,
) -> dict[str, Array]:
    dy, found = _as_rows(dy), {}
    if "x" in needs:
        found["x"] = host.empty(x, x.shape)
        weight = Operand(codes, _narrowed(scales), _narrowed(zeros), bits, group_size)
        product.run(host.threads, _as_rows(found["x"]).T, weight, floats(dy.T), None, None, HISTORY)
    if "bias" in needs:
        found["bias"] = _sum_rows(host, bias, dy)
    return found


def grouped_linear(
    host: Host, x: Tensor, weight: Tensor, group_sizes: Tensor, bias: Tensor | None
) -> Tensor:
    (rows, inner), columns, sizes = x.shape, weight.shape[2], group_sizes.tolist()
    if host.checks_values and (min(sizes) < 0 or sum(sizes) > rows):
        raise ValueError("group_sizes do not fit x")
    y, blocks = host.empty(x, (rows, columns)), []
    used = list(itertools.compress(itertools.count(), sizes))  # In decoding, most are empty.
    edges = _edges([sizes[group] for group in used], rows)
    for group, begin, end in zip(used, edges, edges[1:], strict=False):
        blocks += [Block(top, top, height, 0, inner, group) for top, height in cut(begin, end)]
    blocks += [Block(top, top, height, 0, 0, -1) for top, height in cut(edges[-1], rows)]
    product.run(host.threads, y, floats(x), floats(weight), bias, _table(blocks), HISTORY)
    return y


def grouped_linear_backward(
    host: Host,
    dy: Array,
    y: None,
    x: Array,
    weight: Array,
    group_sizes: Array,
    bias: Tensor,
    *,
    needs: Collection[str],
) -> dict[str, Array]:
    found = {"x": grouped_linear(host, dy, weight.mT, group_sizes, None)} if "x" in needs else {}
    edges = _edges(group_sizes.tolist(), len(x))
    if "weight" in needs:
        found["weight"] = host.empty_like(weight)
        _sum_outer_products(host, found["weight"], x, dy, edges)
    if "bias" in needs:
        found["bias"] = _sum_rows(host, bias, dy, edges)
    return found


def _mapped(
    host: Host, x: Tensor, weight: tuple[Tensor, ...], columns: int, bias: Tensor | None
) -> Tensor:
    shape = [*x.shape]
    shape[-1] = columns
    y = host.empty(x, tuple(shape))
    product.run(host.threads, y, floats(x), weight, bias, None, HISTORY)
    return y


def _narrowed(x: Tensor | None) -> Tensor | None:
    """Compiled code reads no float64. The catalogue sends such an array only as NumPy's."""
    return x.astype(np.float32) if isinstance(x, np.ndarray) and x.itemsize == 8 else x


def _table(blocks: list[Block]) -> Array:
    return np.fromiter(itertools.chain(*blocks), np.int64).reshape(-1, len(Block._fields))


def _as_rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _edges(sizes: list[int], rows: int) -> list[int]:
    """Return each group's first row and then the end of the last, whatever the sizes hold."""
    counts = (max(size, 0) for size in sizes)
    return [0, *(min(end, rows) for end in itertools.accumulate(counts))]


def _sum_outer_products(
    host: Host, target: Array, x: Array, dy: Array, edges: list[int] | None = None
) -> None:
    """Set `target` to `x.T @ dy`, or each of its matrices to that of the rows between two edges."""
    if target.shape[-2] > 1 and target.strides[-1] > target.strides[-2]:
        target, x, dy = target.mT, dy, x
    rows, width = x.shape
    edges, cuts = edges or [0, rows], cut(0, width)
    blocks = [
        Block(top, group * width + top, height, begin, end, 0)
        for group, (begin, end) in enumerate(itertools.pairwise(edges))
        for top, height in cuts
    ]
    product.run(host.threads, target, floats(x.T), floats(dy), None, _table(blocks), HISTORY)


def _sum_rows(host: Host, like: Array, dy: Array, edges: list[int] | None = None) -> Array:
    sums, ones = host.empty(like, like.shape), np.ones((len(dy), 1), np.float32)
    _sum_outer_products(host, sums[..., None, :], ones, dy, edges)
    return sums

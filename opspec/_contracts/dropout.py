"""The dropout bits of opspec's own kernels. Other kernels may draw their own.

They are a hash of the seed and the position, in wrapping 32-bit arithmetic, so that a backward
pass can draw any part of them again:

    key  = mix(low(seed) + mix(high(seed)))
    bits = mix(mix(row + key) + mix(column + mix(key ^ 0x5BD1E995)))
    kept = (bits >> 8) / 2**24 >= float32(rate)

`column` indexes the last axis and `row` all the others, in row-major order.
"""

import functools
from collections.abc import Callable
from typing import Any

from opspec._adapters.framework import Arrays, Framework
from opspec._base.call import ArrayInfo
from opspec._base.trees import Arguments, Array, arrays_of
from opspec._contracts.contract import Contract


def with_seed(contract: Contract, framework: Framework, arguments: Arguments) -> Arguments:
    """Draw the seed of a random call that has none."""
    if contract.seed and contract.is_random(arguments) and arguments[contract.seed] is None:
        first = next(iter(arrays_of(arguments).values()))
        return {**arguments, contract.seed: framework.draw_seed(first)}
    return arguments


def signed(seed: int | Array | None) -> int | Array | None:
    """A seed with the same bits that fits int64."""
    return seed - 2**64 if isinstance(seed, int) and seed >= 2**63 else seed


@functools.cache
def opaque_kept(framework: Any) -> Callable[[Arguments], Arrays]:
    """`kept` as one operation on "x", "rate" and "seed", for a compiler to leave whole.

    Inlined, the nested hashes take minutes to compile, into C++ whose integers need not wrap.
    """
    xp = framework.namespace()

    def run(arguments: Arguments) -> Arrays:
        x = arguments["x"]
        return (kept(xp, arguments["seed"], arguments["rate"], framework.shape(x), x.device),)

    def results(arguments: Arguments) -> list[ArrayInfo]:
        return [ArrayInfo(framework.shape(arguments["x"]), "bool")]

    return framework.opaque("dropout_kept", run, results)


def kept(xp: Any, seed: int | Array, rate: float, shape: tuple[Any, ...], device: Any) -> Array:
    """Which elements of an array of `shape` dropout keeps."""
    if isinstance(seed, int):
        seed = xp.asarray(signed(seed), dtype=xp.int64, device=device)
    seed = xp.reshape(xp.astype(seed, xp.int64, device=device), (1,))
    key = _mix(xp.astype(seed, xp.int32) + _mix(xp.astype(seed >> 32, xp.int32)))
    rows, columns = 1, shape[-1] if shape else 1
    for size in shape[:-1]:
        rows = rows * size
    row_keys = _mix(xp.arange(rows, dtype=xp.int32, device=device) + key)
    column_keys = _mix(xp.arange(columns, dtype=xp.int32, device=device) + _mix(key ^ 0x5BD1E995))
    bits = _shift_right(_mix(row_keys[:, None] + column_keys[None, :]), 8)
    return xp.reshape(xp.astype(bits, xp.float32) * 2.0**-24 >= rate, shape)


def _mix(bits: Array) -> Array:
    """Two rounds of shift, xor and multiply, with the constants of Chris Wellons's lowbias32."""
    bits = (bits ^ _shift_right(bits, 16)) * 0x7FEB352D
    bits = (bits ^ _shift_right(bits, 15)) * (0x846CA68B - 2**32)
    return bits ^ _shift_right(bits, 16)


def _shift_right(bits: Array, count: int) -> Array:
    """A logical shift of signed integers: not every framework has unsigned ones."""
    return (bits >> count) & (2 ** (32 - count) - 1)

"""The two correct kernels that any reference yields, and the orders in which kernels sum."""

from typing import Any

import numpy as np

from opspec_conformance._test_kernels.kernel import TestKernel
from opspec_conformance._tolerances.formats import Values


def in_order(terms: Values, axis: Any, keepdims: bool = False, dtype: str = "float32") -> Values:
    """Sum from first to last, in an accumulator of `dtype`."""
    axes = tuple(range(terms.ndim) if axis is None else np.atleast_1d(axis) % terms.ndim)
    kept = tuple(1 if a in axes else n for a, n in enumerate(terms.shape))
    rest = tuple(n for a, n in enumerate(terms.shape) if a not in axes)
    if terms.dtype.kind != "f":
        return terms.sum(axes, keepdims=keepdims)
    if terms.size == 0:
        return np.zeros(kept if keepdims else rest, np.float32)
    rows = np.moveaxis(terms, axes, range(len(axes))).reshape(-1, *rest).astype(dtype)
    total = np.add.accumulate(rows, axis=0)[-1]
    return np.asarray(total, np.float32).reshape(kept if keepdims else rest)


def blocked_matmul(a: Values, b: Values, block: int, dtype: str = "float32") -> Values:
    """Add up the products of slices of the inner axis, in an accumulator of `dtype`."""
    total = a[..., :0] @ b[..., :0, :]
    for start in range(0, a.shape[-1], block):
        part = a[..., start : start + block] @ b[..., start : start + block, :]
        total = np.asarray(total + part).astype(dtype).astype(np.float32)
    return total


ROUNDS_EVERY_STORE = TestKernel("rounds-every-store", xp={"stored": lambda xp, x: xp.narrow(x)})
PLAIN_LOOPS = TestKernel(
    "plain-loops",
    xp={
        "sum": lambda xp, x, axis=None, keepdims=False: in_order(x, axis, keepdims),
        "matmul": lambda xp, a, b: blocked_matmul(a, b, 4),
        "exp": lambda xp, x: np.exp2(x * np.float32(np.log2(np.e))),
    },
)

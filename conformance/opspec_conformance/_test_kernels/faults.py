"""Faulty kernels that any operator can have."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opspec import Contract
from opspec._base.trees import Arguments, arrays_of, map_arrays, root
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._test_kernels.correct import blocked_matmul, in_order
from opspec_conformance._test_kernels.kernel import Arrays, Fault
from opspec_conformance._tolerances.formats import Values


def _truncate(x: Values, dtype: str) -> Values:
    nearest = np.asarray(x).astype(dtype)
    if nearest.itemsize > 2 or nearest.dtype == np.bool_:
        return nearest
    too_far = np.abs(nearest.astype(np.float32)) > np.abs(x)
    return np.asarray(nearest.view(f"u{nearest.itemsize}") - too_far).view(dtype)


def _as_if_dense(trees: Arguments) -> Arguments:
    def misread(_: str, x: Values) -> Values:
        stays_inside = x.size and all(stride > 0 for stride in x.strides)
        return as_strided(x, x.shape, np.empty(x.shape, x.dtype).strides) if stays_inside else x

    return map_arrays(misread, trees)


def _made_dense(part: str, inputs: Inputs) -> Inputs | None:
    """`inputs` with dense cotangents, and dense arguments too if `part` says so."""
    parts = {name: getattr(inputs, name) for name in (part, "cotangents")}
    if all(x.flags.c_contiguous for x in arrays_of(parts[part]).values()):
        return None
    dense: Any = {
        n: map_arrays(lambda _, x: x.copy(order="C"), trees) for n, trees in parts.items()
    }
    return replace(inputs, **dense)


def _overwrite(trees: Arguments, path: str | None = None) -> Arguments:
    """Overwrite the array at `path`, or else the first, and return copies from before."""
    copies = map_arrays(lambda _, x: x.copy(), trees)
    arrays = arrays_of(trees)
    arrays[path or next(iter(arrays))][...] = 1
    return copies


def _wrap_offsets(trees: Arguments) -> Arguments:
    return map_arrays(lambda _, x: np.resize(x.ravel()[: 2**16], x.shape), trees)


def _refuse_empty(arguments: Arguments) -> Arguments:
    if any(x.size == 0 for x in arrays_of(arguments).values()):
        raise RuntimeError("invalid launch configuration")
    return arguments


def for_each_block(make: Callable[[int], Fault]) -> Fault:
    """A fault with blocks of 8, and for diagnosis the same fault with other common blocks."""
    return replace(make(8), siblings=tuple(map(make, (4, 16, 32, 64, 128, 256, 512, 1024))))


def _tail_skipped(block: int) -> Fault:
    def whole_blocks(x: Values, axis: int) -> Values:
        size = x.shape[axis]
        return np.take(x, np.arange(size - size % block or size), axis)

    def total(xp: Any, x: Values, axis: Any = None, keepdims: bool = False) -> Values:
        if axis is None:
            return xp.sum(whole_blocks(np.ravel(x), 0))
        x = whole_blocks(x, axis if isinstance(axis, int) else axis[-1])
        return xp.sum(x, axis=axis, keepdims=keepdims)

    return Fault(
        "block-tail-wrong:skipped",
        "The partial last block of a reduction is left out. Handle the tail with a masked load.",
        xp={"sum": total, "matmul": lambda xp, a, b: whole_blocks(a, -1) @ whole_blocks(b, -2)},
    )


def _tail_unwritten(block: int) -> Fault:
    def without_tail(_: str, x: Values) -> Values:
        if np.ndim(x) == 0:
            return x
        return np.where(np.arange(x.shape[-1]) < x.shape[-1] // block * block, x, 0)

    return Fault(
        "block-tail-wrong:unwritten",
        "The partial last block of each row is wrong or not written. Give the tail a masked store.",
        results=lambda results, _: map_arrays(without_tail, results),
        similarity="places",
    )


def _narrow_accumulator(block: int) -> Fault:
    def total(xp: Any, x: Values, axis: Any = None, keepdims: bool = False) -> Values:
        if block > 1 and isinstance(axis, int) and x.size:
            x = np.add.reduceat(x, np.arange(0, x.shape[axis], block), axis)
        return in_order(x, axis, keepdims, xp.dtype)

    return Fault(
        "narrow-accumulator",
        "A long sum is accumulated in 16 bits. Accumulate in float32, and round once.",
        xp={"sum": total, "matmul": lambda xp, a, b: blocked_matmul(a, b, max(block, 2), xp.dtype)},
    )


TRUNCATES = Fault(
    "truncation",
    "Results are truncated to their dtype. Round to nearest even.",
    rounding=_truncate,
)
STRIDE_IGNORED = Fault(
    "stride-ignored",
    "It fails on a view, and passes on a dense copy. Use each array's strides, or copy it first.",
    arguments=_as_if_dense,
    similarity="cure",
    workaround=partial(_made_dense, "arguments"),
)
INPUT_OVERWRITTEN = Fault(
    "input-overwritten",
    "An input is used as scratch space. Write to a new array.",
    arguments=_overwrite,
)
INDEX_OVERFLOW = Fault(
    "index-overflow",
    "An offset is held in too few bits, and wraps round. Use 64-bit offsets.",
    arguments=_wrap_offsets,
)
EMPTY_INPUT_FAILS = Fault(
    "empty-input-fails",
    "An input with no elements is not handled. Return before launching any work.",
    arguments=_refuse_empty,
)
NAN_SWALLOWED = Fault(
    "nan-swallowed",
    "A NaN input gives a finite result: a maximum, a clamp or nan_to_num discards it.",
    arguments=lambda a: map_arrays(lambda _, x: np.where(x != x, x.dtype.type(0), x), a),
    similarity="finite",
)
NARROW_ACCUMULATOR = replace(
    _narrow_accumulator(1), siblings=tuple(map(_narrow_accumulator, (8, 16, 32, 64, 128)))
)
TAIL_SKIPPED = for_each_block(_tail_skipped)
TAIL_UNWRITTEN = for_each_block(_tail_unwritten)
NAN_ZEROED = Fault(
    "nan-swallowed:zeros",
    "Where NaN is due the result is zero: nan_to_num or a test for empty rows discards it.",
    results=lambda r, _: map_arrays(lambda _, x: np.where(x != x, x.dtype.type(0), x), r),
)
REDUCTION_FAULTS = (NARROW_ACCUMULATOR, TAIL_SKIPPED)


DROPOUT_FAULTS = (
    Fault(
        "dropout-mask-repeats",
        "Dropout never advances its random state, so every call drops the same elements.",
        arguments=lambda a: a | {"seed": 1},
        changes_mask=True,
    ),
    Fault(
        "dropout-mask-differs",
        "The backward pass drops other elements than the forward pass did. Reuse its seed.",
        backward_arguments=lambda a: a | {"seed": (a["seed"] or 0) + 1},
        changes_mask=True,
    ),
    Fault(
        "dropout-rate-inverted",
        "Elements are kept with the probability with which they should be dropped.",
        xp={"kept": lambda xp, x, *how: ~xp.kept(x, *how)},
    ),
)


def general_faults(
    contract: Contract, options: Sequence[str] = (), scratch: str | None = None
) -> Iterator[Fault]:
    """The faults of memory and rounding, of each gradient, and of ignoring one of `options`.

    `scratch` is the path of an input to overwrite, if the first is updated in place anyway.
    """
    overwritten = replace(INPUT_OVERWRITTEN, arguments=partial(_overwrite, path=scratch))
    yield from (TRUNCATES, STRIDE_IGNORED, overwritten, INDEX_OVERFLOW, EMPTY_INPUT_FAILS)
    yield from (NAN_SWALLOWED, NAN_ZEROED, TAIL_UNWRITTEN)
    yield from (option_dropped(contract, name) for name in options)
    if contract.gradient is not None:
        yield from _backward_faults(contract)


def without(faults: Iterable[Fault], *names: str) -> list[Fault]:
    """Drop the named faults, which cannot affect some operator."""
    return [fault for fault in faults if fault.name not in names]


def option_dropped(contract: Contract, name: str, beside: str | None = None) -> Fault:
    def drop(arguments: Arguments) -> Arguments:
        if beside is not None and (arguments[beside] is None or arguments[beside] is False):
            return arguments
        return arguments | {name: contract.defaults[name]}

    if beside is None:
        fixed = {name: contract.defaults[name]}
        return Fault(f"option-dropped:{name}", f"`{name}` is ignored.", arguments=drop, fixed=fixed)
    mistake = f"`{name}` is ignored when `{beside}` is given. Apply both."
    return Fault(f"option-dropped:{name}-beside-{beside}", mistake, arguments=drop)


def dropped_in_backward(contract: Contract, name: str) -> Fault:
    return Fault(
        f"option-dropped:{name}-in-backward",
        f"The backward pass ignores `{name}`.",
        backward_arguments=lambda a: a | {name: contract.defaults[name]},
    )


def _backward_faults(contract: Contract) -> Iterator[Fault]:
    yield Fault(
        "upstream-gradient-wrong:ones",
        "The backward pass treats the upstream gradient as all ones. Multiply by its values.",
        cotangents=lambda c: map_arrays(lambda _, x: np.ones_like(x), c),
    )
    yield Fault(
        "upstream-gradient-wrong:scalar",
        "The backward pass reads only the first element of the upstream gradient.",
        cotangents=lambda c: map_arrays(lambda _, x: np.resize(x.ravel()[:1], x.shape), c),
    )
    yield Fault(
        "stride-ignored:upstream",
        "It fails when the upstream gradient is a view. Use its strides, or copy it first.",
        cotangents=_as_if_dense,
        similarity="cure",
        workaround=partial(_made_dense, "cotangents"),
    )
    yield Fault(
        "input-overwritten:upstream",
        "The upstream gradient is used as scratch space. Write to a new array.",
        cotangents=_overwrite,
    )
    for name in contract.differentiable:
        yield _scaled_gradient(name, 0, "missing", "is zero or missing")
        yield _scaled_gradient(name, 2, "doubled", "is twice too large: a term is counted twice")


def _scaled_gradient(name: str, factor: float, variety: str, what: str) -> Fault:
    def scale(gradients: Arrays, _: Arguments) -> Arrays:
        return {path: g * factor if root(path) == name else g for path, g in gradients.items()}

    mistake = f"The gradient of `{name}` {what}."
    return Fault(f"backward-term-wrong:{name}-{variety}", mistake, gradients=scale)

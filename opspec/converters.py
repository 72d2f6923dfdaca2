"""From the layouts of quantised checkpoints to the arguments of opspec's operators.

Each function takes NumPy arrays and returns keyword arguments. No weight changes its value.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

__all__ = ["from_awq", "from_gguf", "from_gptq"]

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
"""The column that each 4 bits of a word hold, from the lowest."""
_GGUF_BLOCK = 32
_GGUF_BYTES = {"Q4_0": 18, "Q8_0": 34, "MXFP4": 17}


def from_gptq(
    qweight: NDArray[Any],
    qzeros: NDArray[Any],
    scales: NDArray[Any],
    g_idx: NDArray[Any] | None = None,
    *,
    version: Literal[1, 2],
    group_size: int,
    bits: int = 4,
    order: NDArray[Any] | None = None,
) -> dict[str, Any]:
    """The arguments of `quantized_linear`, but for `x` and `bias`, from a GPTQ layer's.

    Args:
        qweight: int32, (in * bits / 32, out).
        qzeros: int32, (groups, out * bits / 32).
        scales: (groups, out).
        g_idx: Each row's group.
        version: 1 stores each zero less one, modulo 2**bits, and 2 stores it as it is. They are the
            checkpoint formats "gptq" and "gptq_v2".
        group_size: As in the checkpoint's configuration, where -1 means one group.
        bits: 4 or 8.
        order: For a `g_idx` that is not sorted, `np.argsort(g_idx)`. The rows are put in this
            order, so the operator must get `x[..., order]`.
    """
    if version not in (1, 2):
        raise ValueError(
            f'from_gptq: version must be 1 ("gptq") or 2 ("gptq_v2"), got {version!r}.'
        )
    if bits not in (4, 8):
        raise ValueError(f"from_gptq: bits must be 4 or 8, got {bits!r}. Repack the codes.")
    codes = _fields(_matrix("from_gptq", "qweight", qweight, "int32").T, bits).T
    zeros = _fields(_matrix("from_gptq", "qzeros", qzeros, "int32"), bits)
    if version == 1:
        zeros = (zeros + 1) & (2**bits - 1)
    rows = np.arange(len(codes))
    group_size = _group_size("from_gptq", group_size, len(rows))
    groups = rows if g_idx is None else np.asarray(g_idx)
    _check_shape("from_gptq", "g_idx", groups, rows.shape, "a group for each row")
    groups = rows // group_size if g_idx is None else groups
    if order is not None:
        if np.asarray(order).dtype.kind not in "iu" or not np.array_equal(np.sort(order), rows):
            raise ValueError(
                f"from_gptq: order must have each of the {len(rows)} rows once, as an integer; "
                f"got {order}. Pass np.argsort(g_idx)."
            )
        codes, groups = codes[order], groups[order]
    if not np.array_equal(np.sort(groups), rows // group_size):
        raise ValueError(
            f"from_gptq: g_idx must give each group {group_size} rows, got {g_idx}. "
            "Pass the checkpoint's group_size."
        )
    if not np.array_equal(groups, rows // group_size):
        raise ValueError(
            f"from_gptq: the rows' groups are out of order, {groups}. Pass "
            "order=np.argsort(g_idx), and then give the operator x[..., order]."
        )
    return _integer_arguments("from_gptq", codes, scales, zeros, bits, group_size)


def from_awq(
    qweight: NDArray[Any], qzeros: NDArray[Any], scales: NDArray[Any], *, group_size: int
) -> dict[str, Any]:
    """The arguments of `quantized_linear`, but for `x` and `bias`, from AWQ's "gemm" layout.

    Args:
        qweight: int32, (in, out / 8).
        qzeros: int32, (groups, out / 8).
        scales: (groups, out).
        group_size: As in the checkpoint's configuration, where -1 means one group.
    """

    def columns(name: str, words: NDArray[Any]) -> NDArray[Any]:
        fields = _fields(_matrix("from_awq", name, words, "int32"), 4)
        places = np.arange(fields.shape[1]).reshape(-1, 8)[:, np.argsort(_AWQ_ORDER)]
        return fields[:, places.ravel()]

    codes, zeros = columns("qweight", qweight), columns("qzeros", qzeros)
    if len(codes) % 2:
        raise ValueError(f"from_awq: qweight must have an even number of rows, got {len(codes)}.")
    group_size = _group_size("from_awq", group_size, len(codes))
    return _integer_arguments("from_awq", codes, scales, zeros, 4, group_size)


def from_gguf(data: NDArray[Any], kind: Literal["Q4_0", "Q8_0", "MXFP4"]) -> dict[str, Any]:
    """The weight's arguments of `quantized_linear`, or for "MXFP4" of `block_scaled_linear`.

    Args:
        data: uint8, (out, bytes of a row), as `gguf.GGUFReader` gives a tensor's `data`.
        kind: The name of its type.
    """
    if kind not in _GGUF_BYTES:
        raise ValueError(f'from_gguf: kind must be "Q4_0", "Q8_0" or "MXFP4", got {kind!r}.')
    data, size = _matrix("from_gguf", "data", data, "uint8"), _GGUF_BYTES[kind]
    if data.shape[1] % size:
        raise ValueError(
            f"from_gguf: each row of data must have whole blocks of {size} bytes for {kind}, got "
            f"shape {data.shape}. Pass the tensor's own type."
        )
    out, count = len(data), data.shape[1] // size
    heads, codes = np.split(data.reshape(out, count, size), [1 if kind == "MXFP4" else 2], axis=2)
    # Codes of 8 bits are signed. Of 4 bits, elements i and i + 16 share a byte.
    codes = codes ^ 128 if kind == "Q8_0" else np.concatenate([codes & 15, codes >> 4], axis=2)
    codes = codes.reshape(out, count * _GGUF_BLOCK).T
    if kind == "MXFP4":
        scales = heads[..., 0].T.copy()
        return {"weight": _paired(codes), "weight_scales": scales, "weight_format": "mxfp4"}
    scales = heads.copy().view("<f2")[..., 0].T.astype(np.float16)
    bits = 8 if kind == "Q8_0" else 4
    return _integer_arguments("from_gguf", codes, scales, None, bits, _GGUF_BLOCK)


def _group_size(caller: str, given: Any, rows: int) -> int:
    if not isinstance(given, int | np.integer) or (given < 1 and given != -1):
        raise ValueError(
            f"{caller}: group_size must be a positive integer, or -1 for one group; got {given!r}."
        )
    return max(rows, 1) if given == -1 else int(given)


def _integer_arguments(
    caller: str,
    codes: NDArray[Any],
    scales: NDArray[Any],
    zeros: NDArray[Any] | None,
    bits: int,
    group_size: int,
) -> dict[str, Any]:
    """From codes that are (in, out), one to a byte."""
    shape = (-(-len(codes) // group_size), codes.shape[1])
    because = f"for {len(codes)} inputs in groups of {group_size}"
    _check_shape(caller, "scales", scales, shape, because)
    if zeros is not None:
        _check_shape(caller, "qzeros, once unpacked,", zeros, shape, because)
    return {
        "codes": _paired(codes) if bits == 4 else np.ascontiguousarray(codes),
        "scales": np.array(scales, order="C"),
        "zeros": None if zeros is None else np.ascontiguousarray(zeros),
        "bits": bits,
        "group_size": group_size,
    }


def _fields(words: NDArray[Any], bits: int) -> NDArray[Any]:
    """Each row's fields of `bits`, one to a byte, from the lowest of its first word."""
    data = np.ascontiguousarray(words, "<i4").view(np.uint8)
    if bits == 8:
        return data.copy()
    return np.stack([data & 15, data >> 4], axis=2).reshape(len(data), 2 * data.shape[1])


def _paired(codes: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(codes[0::2] | codes[1::2] << 4)


def _matrix(caller: str, name: str, array: NDArray[Any], dtype: str) -> NDArray[Any]:
    array = np.asarray(array)
    if array.dtype.name != dtype:
        raise TypeError(
            f"{caller}: {name} must have dtype {dtype}, got {array.dtype}. Pass it as it is stored."
        )
    if array.ndim != 2:
        raise ValueError(
            f"{caller}: {name} must be a matrix, got shape {array.shape}. Convert one at a time."
        )
    return array


def _check_shape(
    caller: str, name: str, array: NDArray[Any], shape: tuple[int, ...], because: str
) -> None:
    if (got := tuple(np.shape(array))) != shape:
        raise ValueError(
            f"{caller}: {name} must have shape {shape}, {because}; got {got}. "
            "Check the checkpoint's method and configuration."
        )

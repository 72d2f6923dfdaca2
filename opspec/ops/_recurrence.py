"""What `selective_scan` and `gated_delta_rule` share: a state that decays, taken a chunk at a time.

For each head, with a (K, V) state:

    S = exp(log_decay) * S + outer(k, u)
    y = q @ S

Within a chunk that is a few matrix products, so only the step from chunk to chunk is a loop.
Chunked arrays are (chunks, batch, heads, size, width). No decay is a difference of two sums, or a
quotient of two factors, so strong ones cost no accuracy.
"""

from typing import Any

from opspec._adapters.symbolic_sizes import is_certain, is_unknown
from opspec._base.formats import computing_dtype
from opspec._contracts import Array, ArrayInfo, Call, Namespace, check

CHUNK = 64
_LONGEST_CHUNK = 256  # Of any kernel's.
_FORGETS = -1e4  # As good as -inf, which would make 0 * -inf.


def chunked(xp: Namespace, x: Array, most: int = CHUNK) -> Array:
    """From (batch, length, heads, width), padded with zeros to at least one whole chunk."""
    batch, length, heads, width = xp.shape(x)
    if is_unknown(length):
        size, count = most, length // most + 1
    else:
        size = max(min(length, most), 1)
        count = max(-(-length // size), 1)
    if not is_certain(count * size == length):
        shape = batch, count * size - length, heads, width
        x = xp.concat([x, xp.zeros(shape, dtype=x.dtype, device=x.device)], axis=1)
    return xp.permute_dims(xp.reshape(x, (batch, count, size, heads, width)), (1, 0, 3, 2, 4))


def joined(xp: Namespace, x: Array, length: Any) -> Array:
    """The inverse of `chunked`."""
    count, batch, heads, size, width = xp.shape(x)
    x = xp.reshape(xp.permute_dims(x, (1, 0, 3, 2, 4)), (batch, count * size, heads, width))
    if is_unknown(length):  # This way a graph still knows the other sizes.
        return xp.take(x, xp.arange(length, device=x.device), axis=1)
    return x[:, :length]


def for_each_head(xp: Namespace, x: Array, heads: int) -> Array:
    """(batch, length, groups, width), with each group repeated for its consecutive heads."""
    batch, length, groups, width = xp.shape(x)
    if is_certain(groups == heads):
        return x
    x = xp.broadcast_to(x[:, :, :, None], (batch, length, groups, heads // groups, width))
    return xp.reshape(x, (batch, length, heads, width))


def for_each_group(xp: Namespace, gradient: Array, groups: int) -> Array:
    """The gradient of `for_each_head`. A kernel may write each head's out before it adds them."""
    batch, length, heads, width = xp.shape(gradient)
    if is_certain(groups == heads):
        return gradient
    shape = batch, length, groups, heads // groups, width
    return xp.sum(xp.reshape(xp.stored(gradient), shape), axis=3)


def exponents(xp: Namespace, log_decay: Array) -> Array:
    return xp.exponents(xp.clip(log_decay, min=_FORGETS), 1, _LONGEST_CHUNK)


def or_zeros(xp: Namespace, state: Array | None, k: Array, u: Array) -> Array:
    """A state, or its cotangent, for these chunked keys and values."""
    if state is not None:
        return state
    _, batch, heads, _, depth = xp.shape(k)
    return xp.zeros((batch, heads, depth, xp.shape(u)[-1]), dtype=k.dtype, device=k.device)


class Chunks:
    """All that chunked `q`, `k` and `log_decay` decide. The last has a width of 1 or K."""

    def __init__(self, xp: Namespace, q: Array, k: Array, log_decay: Array) -> None:
        self.xp, self.q, self.k = xp, q, k
        self.is_single = is_certain(xp.shape(k)[0] == 1)
        index = xp.arange(k.shape[-2], device=k.device)
        self._so_far = xp.astype(index[:, None] >= index[None, :], k.dtype)
        later = xp.astype(index[:, None] < index[None, :], k.dtype)
        self.since_start = xp.exp(xp.matmul(self._so_far, log_decay))
        self._until_end = xp.exp(xp.matmul(later, log_decay))
        self.whole = self.since_start[..., -1:, :].mT
        """What a chunk multiplies each row of the state by."""
        pairs = _PairsOfHead if is_certain(log_decay.shape[-1] == 1) else _PairsOfRows
        self.pairs = pairs(xp, k, log_decay, index)
        self.scores = xp.stored(self.pairs.products(q))
        self.reading = xp.stored(q * self.since_start)
        self.writing = xp.stored(k * self._until_end)

    def results(self, before: Array, u: Array) -> tuple[Array, Array]:
        """`y` and the last state, from the state `before` each chunk."""
        xp = self.xp
        y = xp.matmul(self.reading, xp.stored(before)) + xp.matmul(self.scores, u)
        return y, self.whole[-1] * before[-1] + xp.matmul(self.writing[-1].mT, u[-1])

    def gradients(
        self, dy: Array, before: Array, dafter: Array, u: Array, more: Any = None
    ) -> tuple[Array, Array, Array]:
        """Those of `q`, `k` and `log_decay`, given that of the state after each chunk.

        `more` is a further gradient of `k`, in two parts: where it reads, and where it writes.
        """
        xp = self.xp
        before, dafter = xp.stored(before), xp.stored(dafter)
        dscores = xp.matmul(dy, u.mT)
        earlier = xp.matmul(dy, before.mT) * self.since_start
        onward = xp.matmul(u, dafter.mT) * self._until_end
        dq, dk = self.pairs.gradients(dscores, self.q)
        dq, dk = dq + earlier, dk + onward
        # A running sum of logarithms scales what reads up, and what writes down. A step's own pair
        # cancels in that, and its rounding would drown the gradient of a strong decay.
        reads, writes = self.pairs.gradients(xp.cleared(dscores, self._so_far.mT == 0), self.q)
        dsums = self.q * (reads + earlier) - self.k * (writes + onward)
        if more is not None:
            dk, dsums = dk + more[0] + more[1], dsums + self.k * (more[0] - more[1])
        dwhole = (self.whole * xp.sum(before * dafter, axis=-1, keepdims=True)).mT
        dwhole = dwhole + xp.sum(self.k * onward, axis=-2, keepdims=True)
        if isinstance(self.pairs, _PairsOfHead):
            dsums, dwhole = (xp.sum(x, axis=-1, keepdims=True) for x in (dsums, dwhole))
        return dq, dk, xp.matmul(self._so_far.mT, dsums) + dwhole


class _PairsOfHead:
    """dot(x[i], k[j]) times the decay from j to i, for j <= i, where a head has one decay."""

    def __init__(self, xp: Namespace, k: Array, log_decay: Array, index: Array) -> None:
        self.xp, self.k = xp, k
        so_far = xp.astype(index[:, None] >= index[None, :], k.dtype)
        after = xp.astype(index[:, None] > index[None, :], k.dtype)
        self.decays = xp.tril(xp.exp(xp.matmul(so_far, log_decay * after)))

    def products(self, x: Array) -> Array:
        # With shorter chunks a pair meets through the state, whose every element is rounded.
        keys = self.xp.stored(self.xp.slack(self.k, 1))
        return self.xp.matmul(x, keys.mT) * self.decays

    def gradients(self, dproducts: Array, x: Array) -> tuple[Array, Array]:
        xp = self.xp
        dplain = xp.stored(dproducts * self.decays)
        return xp.matmul(dplain, self.k), xp.matmul(dplain.mT, x)


class _PairsOfRows:
    """The same where each of the K rows has its own decay, without an array of (size, size, K).

    Halve the chunk again and again. At one level j and i fall on the two sides of a cut, and their
    decay is that from j to the cut times that from the cut to i. So a level is one matrix product.
    """

    def __init__(self, xp: Namespace, k: Array, log_decay: Array, index: Array) -> None:
        self.xp, self.k = xp, k
        self.diagonal = xp.astype(index[:, None] == index[None, :], k.dtype)
        self.levels = []
        for level in range((k.shape[-2] - 1).bit_length()):
            block = index // 2**level
            rows, columns = block[:, None], block[None, :]
            is_after_cut = rows % 2 == 1
            to_cut = (rows == columns) & ((index[:, None] < index[None, :]) ^ is_after_cut)
            decays = xp.exp(xp.matmul(xp.astype(to_cut, k.dtype), log_decay))
            across = (rows == columns + 1) & is_after_cut
            self.levels.append((across, decays, xp.stored(k * decays)))

    def products(self, x: Array) -> Array:
        xp = self.xp
        products = xp.sum(x * self.k, axis=-1, keepdims=True) * self.diagonal
        for across, decays, keys in self.levels:
            products = xp.where(across, xp.matmul(xp.stored(x * decays), keys.mT), products)
        return products

    def gradients(self, dproducts: Array, x: Array) -> tuple[Array, Array]:
        xp = self.xp
        dproducts = xp.stored(dproducts)
        ddiagonal = xp.sum(dproducts * self.diagonal, axis=-1, keepdims=True)
        dx, dk = ddiagonal * self.k, ddiagonal * x
        for across, decays, keys in self.levels:
            dlevel = xp.where(across, dproducts, 0.0)
            dx = dx + decays * xp.matmul(dlevel, keys)
            dk = dk + decays * xp.matmul(dlevel.mT, xp.stored(x * decays))
        return dx, dk


def validate_groups(call: Call, name: str, data: str, depth: str) -> None:
    """Check that each head of `name` serves a whole number of the heads of `data`."""
    (batch, length, heads, width), (*_, groups, size) = call[data].shape, call[name].shape
    check.shape(call, name, (batch, length, groups, size), f"with the batch and length of {data}")
    for path, axis, count in (
        *((data, "heads", heads), (data, "values a head", width)),
        *((name, "heads", groups), (name, depth, size)),
    ):
        if count == 0:
            check.refuse(call, f"{path} has 0 {axis}, in shape {call[path].shape}. Give it some.")
    if heads % groups != 0:
        check.refuse(
            call,
            f"{data} has {heads} heads, which is no multiple of the {groups} of {name}. "
            "The heads are the third axis, after the length.",
        )


def validate_state(call: Call, shape: tuple[Any, ...], axes: str) -> None:
    if call["state"] is not None:
        check.of_dtype(call, "state", (computing_dtype(call.dtype),), axes)
        check.shape(call, "state", shape, f"which is ({axes})")


def results(call: Call, data: str, state: tuple[Any, ...]) -> dict[str, ArrayInfo]:
    return {
        "y": ArrayInfo(call[data].shape, call.dtype),
        "state": ArrayInfo(state, computing_dtype(call.dtype)),
    }

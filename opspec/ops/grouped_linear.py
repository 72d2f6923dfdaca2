from typing import Any

from numpy.typing import NDArray

from opspec._adapters.symbolic_sizes import is_certain
from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops.linear import as_rows, linear


def grouped_linear(
    xp: Namespace, x: Array, weight: Array, group_sizes: Array, bias: Array | None = None
) -> Array:
    """Map each run of rows by a matrix of its own, as a layer of experts does.

        y[r] = x[r] @ weight[g] + bias[g]     where group g holds row r

    `x` is (rows, in), sorted by group. `weight` is (groups, in, out) and `bias` is (groups, out).
    `group_sizes` is (groups,), and has the number of rows in each, which may be 0. Pass weights
    that are stored as (groups, out, in) as their transposed view.

    Rows past the last group are padding, and give zeros. Padding rows, their cotangents, and an
    empty group's weight and bias may hold anything, even NaN, and affect nothing.

    A negative size, or sizes that add up to more than `rows`, raise `ValueError` in an eager call
    on the CPU. Elsewhere a negative size counts as 0, and the groups stop at the last row. A kernel
    may do either.

    Gradients: `x`, `weight` and `bias`. Those of a padding row and of an empty group are exactly
    zero. Dtypes, and what a kernel may round, are as in `linear`.

    Left open: a weight, bias, product or gradient that overflows when it is so rounded.
    """
    tiles = _Tiles(xp, group_sizes, xp.shape(x)[0])
    biases = None if bias is None else tiles.own(bias)[:, None]
    return tiles.joined(linear(xp, tiles.cut(x), tiles.own(weight), biases))


class _Tiles:
    """The rows in tiles of one height, each within one group, so that one batched product serves.

    A tile is about as high as the average group. So however the rows are shared out, there are
    fewer than twice as many tiles as groups, and they have about twice the rows at most.
    """

    def __init__(self, xp: Namespace, sizes: Array, rows: Any) -> None:
        self._xp, self._rows, self._groups = xp, rows, sizes.shape[0]
        self._height = height = rows // self._groups + 1
        self._count = (rows + self._groups * (height - 1)) // height
        # Each group's first row and first tile, and then the end of the last group.
        self._row_edges = xp.clip(self._edges(xp.astype(sizes, xp.int64)), None, rows)
        self._sizes = self._row_edges[1:] - self._row_edges[:-1]
        self._tile_edges = self._edges((self._sizes + (height - 1)) // height)
        self._owners = self._groups_of(self._range(self._count), self._tile_edges)

    def _edges(self, sizes: Array) -> Array:
        xp = self._xp
        ends = xp.cumulative_sum(xp.clip(sizes, 0, self._rows), axis=0)
        return xp.concat([xp.zeros_like(ends[:1]), ends])  # With `include_initial`, Dynamo warns.

    def _range(self, stop: Any) -> Array:
        return self._xp.arange(stop, device=self._row_edges.device)

    def _groups_of(self, places: Array, edges: Array) -> Array:
        """The last group stands in for what lies past it."""
        xp = self._xp
        return xp.sum(xp.astype(places[:, None] >= edges[1:-1], xp.int64), axis=1)

    def _moves(self) -> Array:
        """How far each group's rows move, from their places in `x` to those in the tiles."""
        return self._tile_edges[:-1] * self._height - self._row_edges[:-1]

    def own(self, per_group: Array) -> Array:
        """Each tile's group's item."""
        return self._xp.take(per_group, self._owners, axis=0)

    def cut(self, x: Array) -> Array:
        """(rows, width) as (tiles, height, width), with zeros in the spare places."""
        xp, shape = self._xp, (self._count, self._height)
        slots = xp.reshape(self._range(shape[0] * shape[1]), shape)
        rows = slots - self.own(self._moves())[:, None]
        is_used = rows < self.own(self._row_edges[1:])[:, None]
        flat = (shape[0] * shape[1],)
        found = _taken(xp, x, xp.reshape(rows, flat), xp.reshape(is_used, flat))
        return xp.reshape(found, (*shape, x.shape[1]))

    def joined(self, tiles: Array) -> Array:
        """The inverse of `cut`, with zeros in the padding rows."""
        xp, rows = self._xp, self._range(self._rows)
        moves = xp.take(self._moves(), self._groups_of(rows, self._row_edges), axis=0)
        return _taken(xp, as_rows(xp, tiles), rows + moves, rows < self._row_edges[-1:])

    def summed(self, per_tile: Array) -> Array:
        """The sum over each group's tiles. Each pass doubles how many a tile has gathered."""
        xp, tiles, step = self._xp, self._range(self._count), 1
        ends = self.own(self._tile_edges[1:])
        while step < self._groups:  # No group has more tiles than there are groups.
            per_tile = per_tile + _taken(xp, per_tile, tiles + step, tiles + step < ends)
            step *= 2
        sums = _taken(xp, per_tile, self._tile_edges[:-1], self._sizes > 0)
        # A kernel may add a group's rows one by one, which errs more than adding tiles.
        terms = xp.astype(xp.reshape(self._sizes, (-1,) + (1,) * (sums.ndim - 1)), sums.dtype)
        return xp.stored(xp.slack(sums, xp.maximum(xp.sqrt(terms / 3), terms / 10)))


def _taken(xp: Namespace, x: Array, indices: Array, is_used: Array) -> Array:
    """`x[indices]` where used, and elsewhere zeros, which no NaN reaches in either pass."""
    count, *rest = xp.shape(x)
    padded = xp.concat([x, xp.zeros((1, *rest), dtype=x.dtype, device=x.device)])
    return xp.take(padded, xp.where(is_used, indices, count), axis=0)


def gradient(
    xp: Namespace, dy: Array, x: Array, weight: Array, group_sizes: Array, bias: Array | None
) -> dict[str, Array]:
    tiles = _Tiles(xp, group_sizes, xp.shape(x)[0])
    dy = tiles.cut(dy)
    gradients = {
        "x": tiles.joined(xp.matmul(dy, xp.matrix_transpose(xp.stored(tiles.own(weight))))),
        "weight": tiles.summed(xp.matmul(xp.matrix_transpose(tiles.cut(x)), dy)),
    }
    if bias is not None:
        gradients["bias"] = tiles.summed(xp.sum(dy, axis=1))
    return gradients


def validate(call: Call) -> None:
    width = check.floating(call, "x", "rows, in").shape[1]
    groups, inner, columns = shape = check.parameter(call, "weight", "groups, in, out").shape

    def misfit() -> str:
        hint = " If it is stored as (groups, out, in), pass its transpose."
        return (
            f"weight must be (groups, in, out) with in = {width}, the width of x; "
            f"got shape {shape}.{hint if is_certain(columns == width) else ''}"
        )

    check.require(call, inner == width, misfit)
    if groups == 0:
        check.refuse(call, f"weight has no groups: its shape is {shape}. Pass at least one.")
    check.integers(call, "group_sizes")
    check.shape(call, "group_sizes", (groups,), "the number of rows for each matrix of weight")
    if call["bias"] is not None:
        check.parameter(call, "bias")
        check.shape(call, "bias", (groups, columns), "one value for each column of each group")


def sizes_fit(call: Call, sizes: NDArray[Any]) -> None:
    rows, counts = call["x"].shape[0], sizes.tolist()  # Python's integers cannot overflow.
    if min(counts) < 0:
        problem = f"group_sizes must not be negative, got {min(counts)}."
        check.refuse(call, f"{problem} An empty group has size 0.")
    if sum(counts) > rows:
        problem = f"group_sizes add up to {sum(counts)}, but x has only {rows} rows."
        check.refuse(call, f"{problem} Pass each group's size, and not where it ends.")


def results(call: Call) -> dict[str, ArrayInfo]:
    return {"y": ArrayInfo((call["x"].shape[0], call["weight"].shape[2]), call.dtype)}


CONTRACT = Contract(
    grouped_linear,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("x", "weight", "bias"),
    value_rules={"group_sizes": sizes_fit},
    autocast=("x", "weight", "bias"),
)

from collections.abc import Callable
from typing import Any

from opspec._adapters.symbolic_sizes import is_unknown
from opspec._contracts import Array, Call, Contract, Namespace, check
from opspec.ops import cross_entropy, linear
from opspec.ops.cross_entropy import Formula, Reduction

_TYPICAL_LENGTH = 256


def linear_cross_entropy(
    xp: Namespace,
    x: Array,
    weight: Array,
    labels: Array,
    *,
    bias: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Array:
    """A linear map and its cross entropy, without holding all the logits at once.

        loss = cross_entropy(linear(x, weight, bias), labels, ...)

    `x` is (..., width), `weight` is (width, classes) and `labels` is (...). The other arguments
    and what is left open are those of `linear` and `cross_entropy`. Under autocast the products
    and each row's loss are 16-bit, and the result is float32.

    Gradients: `x`, `weight` and `bias`. A kernel may round what those two operators allow, the
    logits and their gradient.
    """
    rows, targets = _flattened(xp, x, labels)
    formula, losses = Formula(label_smoothing, logit_scale, softcap, z_loss), []
    for part in _chunks(rows, weight):
        logits, chunk = _logits(xp, rows[part, :], weight, bias), targets[part]
        losses.append(cross_entropy.row_losses(xp, logits, chunk, ignore_index, formula))
    losses = xp.reshape(xp.concat(losses, axis=0), xp.shape(labels))
    return cross_entropy.reduce(xp, losses, labels, ignore_index, reduction)


def _flattened(xp: Namespace, x: Array, labels: Array) -> tuple[Array, Array]:
    rows = linear.as_rows(xp, x)
    return rows, xp.reshape(labels, xp.shape(rows)[:1])


def _logits(xp: Namespace, rows: Array, weight: Array, bias: Array | None) -> Array:
    return xp.stored(linear.linear(xp, rows, weight, bias))


def _chunks(rows: Array, weight: Array) -> list[slice]:
    """Only a few counts of chunks occur, so that one compiled graph serves many sizes."""
    length = rows.shape[0]
    count = chunk_count(length, weight.shape[1])
    return [slice(length * n // count, length * (n + 1) // count) for n in range(count)]


def chunk_count(length: int, classes: int) -> int:
    length = _TYPICAL_LENGTH if is_unknown(length) else length
    logits = length * classes
    return 32 if length >= 64 and logits > 2**22 else 4 if length >= 8 and logits > 2**16 else 1


def gradient(
    xp: Namespace,
    dloss: Array,
    x: Array,
    weight: Array,
    labels: Array,
    *,
    bias: Array | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: Reduction,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
) -> dict[str, Array]:
    rows, targets = _flattened(xp, x, labels)
    drows = cross_entropy.row_cotangents(xp, dloss, labels, ignore_index, reduction)
    drows = xp.reshape(drows, xp.shape(targets))
    formula, dx = Formula(label_smoothing, logit_scale, softcap, z_loss), []
    totals: dict[str, Array] = {}
    for part in _chunks(rows, weight):
        logits = _logits(xp, rows[part, :], weight, bias)
        dlogits = cross_entropy.logit_gradient(xp, drows[part], logits, targets[part], formula)
        found = linear.gradient(xp, xp.stored(dlogits), rows[part, :], weight, bias)
        dx.append(found.pop("x"))
        totals = {name: totals[name] + g if totals else g for name, g in found.items()}
    return {"x": xp.reshape(xp.concat(dx, axis=0), xp.shape(x)), **totals}


def validate(call: Call) -> None:
    width = check.floating(call, "x", "..., width").shape[-1]
    classes = linear.validate_map(call, "weight", "bias", width, "x")
    cross_entropy.validate_labels(call, "x", classes)


def under_autocast(
    xp: Namespace, operator: Callable[..., Array], reduction: Reduction, **rest: Any
) -> Array:
    """A 16-bit sum of the rows' losses would soon overflow."""
    losses = cross_entropy.widened(xp, operator(**rest, reduction="none"))
    if reduction != "mean":
        return losses if reduction == "none" else xp.sum(losses)
    labels = xp.astype(rest["labels"], xp.int64)
    count = xp.sum(xp.not_equal(labels, xp.full_like(labels, rest["ignore_index"])))
    return xp.divide(xp.sum(losses), xp.astype(xp.clip(count, 1, None), losses.dtype))


CONTRACT = Contract(
    linear_cross_entropy,
    validate=validate,
    results=cross_entropy.results,
    gradient=gradient,
    differentiable=("x", "weight", "bias"),
    autograd=False,
    autocast=("x", "weight", "bias"),
    multiplies_matrices=True,
    value_rules={"labels": cross_entropy.labels_in_range("weight")},
    under_autocast=under_autocast,
    later_options=cross_entropy.LATER_OPTIONS,
)

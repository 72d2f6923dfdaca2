import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops.softmax import lse_roundings

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def cross_entropy(
    xp: Namespace,
    logits: Array,
    labels: Array,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Array:
    """The negative log-likelihood of integer labels under a softmax.

        log_p = logits - log(sum(exp(logits)))
        loss = -(1 - label_smoothing) * log_p[label] - label_smoothing * mean(log_p)

    `logits` is (..., classes) and `labels` is (...). A row whose label is `ignore_index` has zero
    loss and zero gradient. "none" returns each row's loss, "sum" their sum, and "mean" their sum
    over the number of rows that are not ignored; a mean over no labels is zero. A logit may be
    -inf. A NaN in a row that counts makes its loss NaN.

    Any other label must be in [0, classes). One that is not raises `ValueError` in an eager call
    on the CPU, and elsewhere makes its row's loss NaN. A kernel may do either.

    Under autocast the loss is float32, as PyTorch's is.

    Gradients: `logits`. A kernel may work from a float32 log-sum-exp while the logits are below
    1e4 in magnitude, so a loss below 1e-7 may come out as 0. It may round each row's loss and
    cotangent to the dtype of `logits`.

    Left open: a NaN in an ignored row; a logit of +inf; a row of nothing but -inf; -inf with
    `label_smoothing`; the gradient when a label is out of range.
    """
    losses = row_losses(xp, logits, labels, ignore_index, label_smoothing)
    return reduce(xp, losses, labels, ignore_index, reduction)


def row_losses(
    xp: Namespace, logits: Array, labels: Array, ignore_index: int, smoothing: float
) -> Array:
    classes = logits.shape[-1]
    labels = xp.astype(labels, xp.int64)[..., None]
    shifted, _, total = _normalised(xp, logits)
    target = xp.take_along_axis(shifted, xp.clip(labels, 0, classes - 1), axis=-1)
    if smoothing > 0:
        average = xp.sum(shifted, axis=-1, keepdims=True) / classes
        target = target * (1 - smoothing) + average * smoothing
    losses = xp.where((labels < 0) | (labels >= classes), math.nan, xp.log(total) - target)
    return xp.stored(xp.where(labels == ignore_index, 0.0, losses)[..., 0])


def _normalised(xp: Namespace, logits: Array) -> tuple[Array, Array, Array]:
    """The shifted logits, their exponentials, and the sum of those."""
    shift = xp.shift(logits, -1)
    shifted = logits - shift
    powers = xp.exp(shifted)
    total = xp.slack(xp.sum(powers, axis=-1, keepdims=True), lse_roundings(xp, shift))
    return shifted, powers, total


def reduce(xp: Namespace, losses: Array, labels: Array, ignore_index: int, reduction: str) -> Array:
    if reduction == "none":
        return losses
    total = xp.sum(losses)
    return total / _count(xp, labels, ignore_index, losses) if reduction == "mean" else total


def _counts(xp: Namespace, labels: Array, ignore_index: int) -> Array:
    return xp.astype(labels, xp.int64) != ignore_index


def _count(xp: Namespace, labels: Array, ignore_index: int, like: Array) -> Array:
    count = xp.sum(xp.astype(_counts(xp, labels, ignore_index), xp.int64))
    return xp.astype(xp.clip(count, 1, None), like.dtype)


def row_cotangents(
    xp: Namespace, dloss: Array, labels: Array, ignore_index: int, reduction: str
) -> Array:
    if reduction == "mean":
        dloss = xp.stored(dloss / _count(xp, labels, ignore_index, dloss))
    return xp.where(_counts(xp, labels, ignore_index), dloss, 0.0)


def logit_gradient(
    xp: Namespace, drows: Array, logits: Array, labels: Array, smoothing: float
) -> Array:
    classes = logits.shape[-1]
    _, powers, total = _normalised(xp, logits)
    excess = powers / total - smoothing / classes
    is_label = xp.arange(classes, device=logits.device) == xp.astype(labels, xp.int64)[..., None]
    return xp.where(is_label, excess - (1 - smoothing), excess) * drows[..., None]


def gradient(
    xp: Namespace,
    dloss: Array,
    logits: Array,
    labels: Array,
    *,
    ignore_index: int,
    label_smoothing: float,
    reduction: Reduction,
) -> dict[str, Array]:
    drows = row_cotangents(xp, dloss, labels, ignore_index, reduction)
    return {"logits": logit_gradient(xp, drows, logits, labels, label_smoothing)}


def validate_labels(call: Call, source: str, classes: int) -> None:
    holder = "logits" if source == "logits" else "weight"
    check.require(
        call,
        classes != 0,
        lambda: (
            f"{holder} must have at least one class, got shape {call[holder].shape}. "
            "Classes are its last axis."
        ),
    )
    check.integers(call, "labels")
    rows = call[source].shape[:-1]
    check.shape(call, "labels", rows, f"one class index for each row of {source}")
    check.integer(call, "ignore_index", -(2**63), 2**63 - 1)
    check.number(call, "label_smoothing", 0, 1)
    check.word(call, "reduction", ("mean", "sum", "none"))


def validate(call: Call) -> None:
    validate_labels(call, "logits", check.floating(call, "logits", "..., classes").shape[-1])


def labels_in_range(source: str) -> Callable[[Call, NDArray[Any]], None]:
    """For labels that index the last axis of the argument `source`."""

    def inspect(call: Call, labels: NDArray[Any]) -> None:
        classes, labels = call[source].shape[-1], labels.astype("int64", copy=False)
        if labels.view("uint64").max(initial=0) < classes:  # The usual case, in one pass.
            return
        stray = labels[((labels < 0) | (labels >= classes)) & (labels != call["ignore_index"])]
        if stray.size:
            check.refuse(
                call,
                f"labels must be from 0 to {classes - 1}, or ignore_index={call['ignore_index']}; "
                f"got {stray[0]}. Classes are the last axis of {source}.",
            )

    return inspect


def results(call: Call) -> dict[str, ArrayInfo]:
    shape = call["labels"].shape if call["reduction"] == "none" else ()
    return {"loss": ArrayInfo(shape, call.dtype)}


def under_autocast(
    xp: Namespace, operator: Callable[..., Array], logits: Array, **rest: Any
) -> Array:
    return operator(widened(xp, logits), **rest)


def widened(xp: Namespace, x: Array) -> Array:
    return x if x.dtype == xp.float64 else xp.astype(x, xp.float32, copy=False)


CONTRACT = Contract(
    cross_entropy,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("logits",),
    value_rules={"labels": labels_in_range("logits")},
    under_autocast=under_autocast,
)

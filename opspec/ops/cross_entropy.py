import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from numpy.typing import NDArray

from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops.softmax import lse_roundings

Reduction: TypeAlias = Literal["mean", "sum", "none"]

LATER_OPTIONS = ("logit_scale", "softcap", "z_loss")


class Formula(NamedTuple):
    """The options that shape one row's loss."""

    smoothing: float
    logit_scale: float
    softcap: float | None
    z_loss: float


def cross_entropy(
    xp: Namespace,
    logits: Array,
    labels: Array,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Array:
    """The negative log-likelihood of integer labels under a softmax.

        z = logits * logit_scale
        z = softcap * tanh(z / softcap)     if softcap is given
        lse = log(sum(exp(z)))
        log_p = z - lse
        loss = -(1 - label_smoothing) * log_p[label] - label_smoothing * mean(log_p)
               + z_loss * lse**2

    `logits` is (..., classes) and `labels` is (...). A row whose label is `ignore_index` has zero
    loss and zero gradient. "none" returns each row's loss, "sum" their sum, and "mean" their sum
    over the number of rows that are not ignored; a mean over no labels is zero. A logit may be
    -inf, which `softcap` turns into -softcap. A NaN in a row that counts makes its loss NaN.
    `logit_scale` and `softcap` are positive, and `z_loss` is not negative.

    Any other label must be in [0, classes). One that is not raises `ValueError` in an eager call
    on the CPU, and elsewhere makes its row's loss NaN. A kernel may do either.

    Under autocast the loss is float32, as PyTorch's is.

    Gradients: `logits`. A kernel may work from a float32 log-sum-exp while the logits are below
    1e4 in magnitude, so a loss below 1e-7 may come out as 0. It may round each row's loss and
    cotangent to the dtype of `logits`.

    Left open: a NaN in an ignored row; a logit of +inf; a row of nothing but -inf; -inf with
    `label_smoothing`; the gradient when a label is out of range; a `z` or `lse**2` that overflows
    float32.
    """
    formula = Formula(label_smoothing, logit_scale, softcap, z_loss)
    losses = row_losses(xp, logits, labels, ignore_index, formula)
    return reduce(xp, losses, labels, ignore_index, reduction)


def row_losses(
    xp: Namespace, logits: Array, labels: Array, ignore_index: int, formula: Formula
) -> Array:
    classes, smoothing = logits.shape[-1], formula.smoothing
    labels = xp.astype(labels, xp.int64)[..., None]
    shift, shifted, _, total = _normalised(xp, adjusted(xp, logits, formula)[0])
    target = xp.take_along_axis(shifted, xp.clip(labels, 0, classes - 1), axis=-1)
    if smoothing > 0:
        average = xp.sum(shifted, axis=-1, keepdims=True) / classes
        target = target * (1 - smoothing) + average * smoothing
    log_total = xp.log(total)
    losses = log_total - target
    if formula.z_loss > 0:
        losses = losses + xp.square(log_total + shift) * formula.z_loss
    losses = xp.where((labels < 0) | (labels >= classes), math.nan, losses)
    return xp.stored(xp.where(labels == ignore_index, 0.0, losses)[..., 0])


def adjusted(xp: Namespace, logits: Array, formula: Formula) -> tuple[Array, Array | None]:
    """The logits once they are scaled and capped, and the cap's tanh."""
    if formula.logit_scale != 1:
        logits = logits * formula.logit_scale
    if formula.softcap is None:
        return logits, None
    capped = xp.tanh(logits / formula.softcap)
    return capped * formula.softcap, capped


def _normalised(xp: Namespace, logits: Array) -> tuple[Array, Array, Array, Array]:
    """The shift, the shifted logits, their exponentials, and the sum of those."""
    shift = xp.shift(logits, -1)
    shifted = logits - shift
    powers = xp.exp(shifted)
    total = xp.slack(xp.sum(powers, axis=-1, keepdims=True), lse_roundings(xp, shift))
    return shift, shifted, powers, total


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
    xp: Namespace, drows: Array, logits: Array, labels: Array, formula: Formula
) -> Array:
    classes, smoothing = logits.shape[-1], formula.smoothing
    logits, capped = adjusted(xp, logits, formula)
    shift, _, powers, total = _normalised(xp, logits)
    shares = powers / total
    if formula.z_loss > 0:
        shares = shares * (1 + (xp.log(total) + shift) * (2 * formula.z_loss))
    excess = shares - smoothing / classes
    is_label = xp.arange(classes, device=logits.device) == xp.astype(labels, xp.int64)[..., None]
    dlogits = xp.where(is_label, excess - (1 - smoothing), excess) * drows[..., None]
    if capped is not None:
        dlogits = dlogits * (1 - xp.square(capped))
    return dlogits if formula.logit_scale == 1 else dlogits * formula.logit_scale


def gradient(
    xp: Namespace,
    dloss: Array,
    logits: Array,
    labels: Array,
    *,
    ignore_index: int,
    label_smoothing: float,
    reduction: Reduction,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
) -> dict[str, Array]:
    drows = row_cotangents(xp, dloss, labels, ignore_index, reduction)
    formula = Formula(label_smoothing, logit_scale, softcap, z_loss)
    return {"logits": logit_gradient(xp, drows, logits, labels, formula)}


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
    check.number(call, "logit_scale", 1e-30)
    check.limit(call, "softcap")
    check.number(call, "z_loss", 0)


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
    later_options=LATER_OPTIONS,
)

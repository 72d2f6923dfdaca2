"""Composite operators, each as the least accurate algorithm that a correct kernel might use.

On a tape, the steps of an expansion make their own errors, so cancellation inside a softmax or a
norm needs no rule. Like PyTorch's kernels, they compute in float32.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])

EXPANSIONS: dict[str, Callable[..., Any]] = {}
"""By the operator's name and overload. One may return `NotImplemented`."""

_LARGEST_LOGIT = 4096.0  # Beyond it is a mask, which would absorb the logarithm of the sum.


def _expands(*operators: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        EXPANSIONS.update(dict.fromkeys(operators, function))
        return function

    return register


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _stored(y: Tensor, dtype: torch.dtype) -> Tensor:
    return y.to(dtype).contiguous()


def _saved(y: Tensor) -> Tensor:
    """A kernel may keep it in its inputs' dtype, though the reference has widened them."""
    return torch.alias_copy(y)


# A product may be stored before its bias is added.


@_expands("addmm.default", "baddbmm.default")
def _biased_product(c: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = a.mm(b) if a.ndim == 2 else a.bmm(b)
    product = product if alpha == 1 else product * alpha
    return product.add_(c, alpha=beta) if beta else product


@_expands("convolution.default")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    if bias is None:
        return NotImplemented
    return torch.convolution(x, weight, None, *options).add_(_per_channel(bias, x))


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


# A softmax may be exp(x - logsumexp(x)), as in a backward pass that saved only the latter.


def _log_probabilities(x: Tensor, axis: int) -> Tensor:
    x = _wide(x)
    largest = x.amax(axis, keepdim=True)
    moderate = largest.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
    x = x - (largest - moderate)
    return x - ((x - moderate).exp().sum(axis, keepdim=True).log() + moderate)


@_expands("_log_softmax.default")
def _log_softmax(x: Tensor, axis: int, stays_wide: bool) -> Tensor:
    return _stored(_log_probabilities(x, axis), torch.float32 if stays_wide else x.dtype)


@_expands("_softmax.default")
def _softmax(x: Tensor, axis: int, stays_wide: bool) -> Tensor:
    return _stored(_log_probabilities(x, axis).exp(), torch.float32 if stays_wide else x.dtype)


@_expands("_safe_softmax.default")
def _safe_softmax(x: Tensor, axis: int, dtype: torch.dtype | None = None) -> Tensor:
    is_hidden = x.isneginf().all(axis, keepdim=True)
    return _stored(_log_probabilities(x, axis).exp().masked_fill(is_hidden, 0), dtype or x.dtype)


@_expands("logsumexp.default")
def _logsumexp(x: Tensor, axes: Sequence[int], keepdim: bool = False) -> Any:
    if not (x.is_floating_point() and x.ndim):
        return NotImplemented
    largest = _wide(x).amax(list(axes), keepdim=True).nan_to_num(0, 0, 0)
    y = (x - largest).exp().sum(list(axes), keepdim=True).log() + largest
    return _stored(y if keepdim else y.squeeze(tuple(axes)), x.dtype)


@_expands("_softmax_backward_data.default")
def _softmax_backward(dy: Tensor, y: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    y = _saved(y)
    weighted = _wide(dy) * y
    # Flash attention takes this sum from its stored output, so it has that dtype's error.
    total = _saved(weighted.sum(axis, keepdim=True).to(y.dtype))
    return _stored(weighted - _wide(y) * total, dtype)


@_expands("_log_softmax_backward_data.default")
def _log_softmax_backward(dy: Tensor, y: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return _stored(dy - _wide(y).exp() * _wide(dy).sum(axis, keepdim=True), dtype)


# A variance takes two passes. The one-pass E[x²] - E[x]² loses everything to an offset.


def _moments(x: Tensor, axes: Sequence[int], correction: float = 0) -> tuple[Tensor, Tensor]:
    x = _wide(x)
    mean = x.mean(list(axes), keepdim=True)
    count = x.numel() // mean.numel()
    return (x - mean).square().sum(list(axes), keepdim=True) / max(count - correction, 0), mean


@_expands("var_mean.correction")
def _var_mean(
    x: Tensor, dim: Sequence[int] | None = None, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, ...]:
    axes = tuple(dim or range(x.ndim))
    moments = _moments(x, axes, 1 if correction is None else correction)
    return tuple(_stored(y if keepdim else y.squeeze(axes), x.dtype) for y in moments)


@_expands("var.correction")
def _var(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _var_mean(x, *args, **kwargs)[0]


@_expands("linalg_vector_norm.default")
def _vector_norm(
    x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if order not in (1, 2):
        return NotImplemented
    terms = _wide(x).abs() if order == 1 else _wide(x).square()
    total = terms.sum(dim, keepdim=keepdim)
    return _stored(total if order == 1 else total.sqrt(), dtype or x.dtype)


# A norm may fold its mean into a shift, and may save its statistics in the storage dtype.


def _standardised(x: Tensor, mean: Tensor, rstd: Tensor) -> Tensor:
    return _wide(x) * rstd - _wide(mean) * rstd


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _channel_affine(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _affine(y, *(None if p is None else _per_channel(p, y) for p in (weight, bias)))


def _standardising_backward(dy: Tensor, y: Tensor, rstd: Tensor, axes: list[int]) -> Tensor:
    return (dy - dy.mean(axes, keepdim=True) - y * (dy * y).mean(axes, keepdim=True)) * rstd


def _affine_backward(
    dy: Tensor, y: Tensor, axes: list[int], like: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    def summed(terms: Tensor) -> Tensor:
        return _stored(terms.sum(axes) if axes else terms.clone(), like.dtype)

    return summed(dy * y) if wanted[1] else None, summed(dy) if wanted[2] else None


def _beside_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


@_expands("native_layer_norm.default")
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    variance, mean = _moments(x, range(x.ndim - len(shape), x.ndim))
    rstd = (variance + eps).rsqrt()
    y = _affine(_standardised(x, mean, rstd), weight, bias)
    return tuple(_stored(result, x.dtype) for result in (y, mean, rstd))


@_expands("native_layer_norm_backward.default")
def _layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    dy, y, first = _wide(dy), _standardised(x, mean, rstd), x.ndim - len(shape)
    dx = _standardising_backward(_affine(dy, weight, None), y, rstd, list(range(first, x.ndim)))
    like = x if weight is None else weight
    return _stored(dx, x.dtype), *_affine_backward(dy, y, list(range(first)), like, wanted)


@_expands("native_group_norm.default")
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any
) -> tuple[Tensor, ...]:
    batch, _, _, groups, eps = options
    grouped = x.reshape(batch, groups, -1)
    variance, mean = _moments(grouped, [2])
    rstd = (variance + eps).rsqrt()
    y = _channel_affine(_standardised(grouped, mean, rstd).reshape(x.shape), weight, bias)
    return torch.empty_like(x).copy_(y), *(_stored(s.squeeze(2), x.dtype) for s in (mean, rstd))


@_expands("native_group_norm_backward.default")
def _group_norm_backward(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *options: Any
) -> tuple[Tensor | None, ...]:
    batch, _, _, groups, wanted = options
    dy, rstd = _wide(dy), rstd.unsqueeze(2)
    y = _standardised(x.reshape(batch, groups, -1), mean.unsqueeze(2), rstd)
    dx = _standardising_backward(_channel_affine(dy, weight, None).reshape(y.shape), y, rstd, [2])
    like = x if weight is None else weight
    parameters = _affine_backward(dy, y.reshape(x.shape), _beside_channels(x), like, wanted)
    return torch.empty_like(x).copy_(dx.reshape(x.shape)), *parameters


@_expands("native_batch_norm.default")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    is_training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if is_training:
        variance, mean = _moments(x, _beside_channels(x))
        count = x.numel() // mean.numel()
        unbiased = variance * (count / max(count - 1, 1))
        for running, now in ((running_mean, mean), (running_variance, unbiased)):
            if running is not None:
                running.copy_(running * (1 - momentum) + now.flatten() * momentum)
    else:
        variance, mean = (_wide(_per_channel(s, x)) for s in (running_variance, running_mean))
    rstd = (variance + eps).rsqrt()
    y = _channel_affine(_standardised(x, mean, rstd), weight, bias)
    return y.to(x.dtype), *(s.flatten().to(x.dtype, copy=True) for s in (mean, rstd))


@_expands("native_batch_norm_backward.default")
def _batch_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, *options: Any
) -> tuple[Tensor | None, ...]:
    _, _, mean, rstd, is_training, _, wanted = options
    dy, rstd, axes = _wide(dy), _per_channel(rstd, x), _beside_channels(x)
    y, scaled = _standardised(x, _per_channel(mean, x), rstd), _channel_affine(dy, weight, None)
    dx = _standardising_backward(scaled, y, rstd, axes) if is_training else scaled * rstd
    like = x if weight is None else weight
    return torch.empty_like(x).copy_(dx), *_affine_backward(dy, y, axes, like, wanted)

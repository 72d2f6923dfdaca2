"""Online softmax: a row's maximum and sum of exponentials, a block at a time."""

import triton
import triton.language as tl

HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def exp(x):
    """What a GPU makes of `tl.exp`, spelled out so that the interpreter rounds the product too."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def shift_for(top):
    return tl.where(top == HIDDEN, 0.0, top)


@triton.jit
def no_scores(plan):
    """The `top` and the `total` that `folded` starts from."""
    return tl.full((plan.ROWS, 1), HIDDEN, tl.float32), tl.zeros((plan.ROWS, 1), tl.float32)


@triton.jit
def folded(top, total, scores):
    """The rows' maximum and their sum of `exp(score - shift_for(top))`, after one more block.

    The maximum skips a NaN, but the sum keeps it. The block's own exponentials come third.
    """
    new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
    shift = shift_for(new_top)
    powers = exp(scores - shift)
    return new_top, total * exp(top - shift) + tl.sum(powers, 1, keep_dims=True), powers


@triton.jit
def inverse_of(total):
    """What turns a row's exponentials into weights. A hidden row's stay zero."""
    return tl.div_rn(1.0, tl.where(total == 0, 1.0, total))

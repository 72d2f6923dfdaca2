"""SwiGLU. The halves of one projection are read where they lie."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from opspec_torch.triton.binding import new_like, triton_kernel
from opspec_torch.triton.exponentials import exp
from opspec_torch.triton.tiles import load, own_tile, store
from opspec_torch.triton.tiling import Tiling, flattened


@triton.jit
def _sigmoid(x):
    small = exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1 + small)


@triton.jit
def _swiglu(plan, gate, up, y):
    tile = own_tile(plan)
    gates, ups = load(gate, tile), load(up, tile)
    store(y, tile, gates * _sigmoid(gates) * ups)


@triton.jit
def _swiglu_backward(plan, dy, gate, up, dgate, dup):
    tile = own_tile(plan)
    cotangents, gates = load(dy, tile), load(gate, tile)
    sigmoid = _sigmoid(gates)
    if dgate is not None:
        store(dgate, tile, cotangents * load(up, tile) * (sigmoid * (1 + gates * (1 - sigmoid))))
    if dup is not None:
        store(dup, tile, cotangents * (gates * sigmoid))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    y = new_like(gate)
    operands = flattened(gate, up, y)
    Tiling.elementwise(operands[0]).over_tiles(_swiglu, *operands)
    return y


def backward(
    cotangent: Tensor, gate: Tensor, up: Tensor, needs: Sequence[str], **_: Any
) -> dict[str, Tensor]:
    dgate, dup = new_like(gate, "gate" in needs), new_like(up, "up" in needs)
    operands = flattened(cotangent, gate, up, dgate, dup)
    Tiling.elementwise(operands[0]).over_tiles(_swiglu_backward, *operands)
    return {"gate": dgate, "up": dup}


KERNEL = triton_kernel("swiglu", swiglu, backward)

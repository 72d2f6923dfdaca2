"""Reported faults of `linear` and `fp8_linear`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on

ALL_DTYPES = ("float32", "bfloat16", "float16")
FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


def replaced(x: Tensor, values: Tensor) -> Tensor:
    """`values`, with their gradient passed on to `x`."""
    result: Tensor = _Replaced.apply(x, values.detach())  # type: ignore[no-untyped-call]
    return result


def read_memory(x: Tensor, offsets: Tensor, beyond: float = 0.0) -> Tensor:
    """What lies at `offsets` from the first element of `x`, or `beyond` past its storage."""
    size = x.untyped_storage().nbytes() // x.element_size() - int(x.storage_offset())
    memory = x.detach().as_strided((size,), (1,))
    return memory[offsets.clamp(max=size - 1)].masked_fill(offsets >= size, beyond)


def read_densely(x: Tensor, beyond: float = 0.0) -> Tensor:
    """`x` as a kernel sees it that ignores strides."""
    return read_memory(x, torch.arange(x.numel()).view(x.shape), beyond)


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = (as_rows(x).double() @ weight.double()).reshape(*x.shape[:-1], weight.shape[1])
    return y if bias is None else y + bias.double()


def scaled(x: Tensor, scale: float | Tensor) -> Tensor:
    """The float32 values that are cast to fp8."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return (x.detach().to(dtype) * torch.as_tensor(scale, dtype=dtype)).float()


def to_fp8(values: Tensor, format: str) -> Tensor:
    limit = torch.finfo(FP8_DTYPES[format]).max
    return values.clamp(-limit, limit).to(FP8_DTYPES[format])


@reported(
    "linear",
    "https://github.com/pytorch/pytorch/pull/51713",
    ["float32"],
    wrong_on("linear", lambda: {"x": torch.randn(3, 7) * 10, "weight": torch.randn(7, 50)}),
)
def weight_read_as_dense_out_by_in(faulty: bool) -> Function:
    """The product and the gradient of `x` take any weight to be stored densely as (out, in)."""

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if faulty and not weight.T.is_contiguous():
            weight = replaced(weight, read_densely(weight.T).T)
        return wide_linear(x, weight, bias).to(x.dtype)

    return linear


@reported(
    "linear",
    "https://github.com/tile-ai/tilelang-ascend/issues/1341",
    ["float16"],
    wrong_on(
        "linear", lambda: {"x": torch.randn(64, 200).half(), "weight": torch.randn(200, 128).half()}
    ),
)
def unaligned_last_of_several_inner_tiles(faulty: bool) -> Function:
    """A tenth of the outputs are wrong if the inner size is over 128 and no multiple of 16."""

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y, inner = wide_linear(x, weight, bias), x.shape[-1]
        if faulty and inner > 128 and inner % 16:
            # The report gives only the share of wrong outputs. Here they lose the unaligned end.
            aligned = inner - inner % 16
            short = wide_linear(x[..., :aligned], weight[:aligned], bias)
            is_hit = torch.arange(y.numel()).view(y.shape) % 10 == 9
            y = replaced(y, torch.where(is_hit, short, y))
        return y.to(x.dtype)

    return linear


@reported(
    "linear",
    "https://github.com/pytorch/pytorch/issues/189495",
    ["float32"],
    wrong_on(
        "linear",
        lambda: {
            "x": torch.randn(65537, 2, 4),
            "weight": torch.randn(4, 8),
            "bias": torch.randn(8),
        },
    ),
)
def batch_index_wraps_with_a_bias(faulty: bool) -> Function:
    """With a bias and a contiguous `x`, the output's index on axis -3 wraps at 2**16."""

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = wide_linear(x, weight, bias).to(x.dtype)
        is_fused = bias is not None and x.ndim > 2 and x.is_contiguous()
        if faulty and is_fused and x.shape[-3] > 2**16:
            written = torch.zeros_like(y)
            for part in torch.split(y.detach(), 2**16, -3):
                written[..., : part.shape[-3], :, :] = part
            y = replaced(y, written)
        return y

    return linear


class _Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scales: tuple[float, float, float],
        format: str,
        spoil: Callable[[Tensor, Tensor], Tensor] | None,
    ) -> Tensor:
        values = scaled(x, scales[0])
        x8 = to_fp8(values, "e4m3").double()
        weight8 = to_fp8(scaled(weight, scales[1]), "e4m3").double()
        ctx.save_for_backward(x8, weight8)
        ctx.scales, ctx.format, ctx.dtype = scales, format, x.dtype
        product = x8 @ weight8
        return (product if spoil is None else spoil(product, values)) / scales[0] / scales[1]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x8, weight8 = ctx.saved_tensors
        x_scale, weight_scale, gradient_scale = ctx.scales
        format = "e5m2" if ctx.format == "hybrid" else "e4m3"
        dy8 = to_fp8(scaled(dy.to(ctx.dtype), gradient_scale), format).double()
        dx = dy8 @ weight8.T / gradient_scale / weight_scale
        return dx, x8.T @ dy8 / gradient_scale / x_scale, None, None, None


def _fp8_linear(spoil: Callable[[Tensor, Tensor], Tensor] | None) -> Function:
    """`spoil` gets the forward product before it is unscaled, and the scaled rows of `x`."""

    def fp8_linear(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        x_scale: float | Tensor = 1.0,
        weight_scale: float | Tensor = 1.0,
        gradient_scale: float | Tensor = 1.0,
        format: str = "hybrid",
    ) -> Tensor:
        scales = (float(x_scale), float(weight_scale), float(gradient_scale))
        apply: Callable[..., Tensor] = _Fp8Product.apply
        y = apply(as_rows(x), weight, scales, format, spoil).reshape(*x.shape[:-1], weight.shape[1])
        return (y if bias is None else y + bias.double()).to(x.dtype)

    return fp8_linear


@reported(
    "fp8_linear",
    "https://github.com/llvm/torch-mlir/pull/4616",
    ALL_DTYPES,
    wrong_on(
        "fp8_linear",
        lambda: {
            "x": torch.randn(128, 128).bfloat16(),
            "weight": torch.randn(128, 128).bfloat16(),
            "x_scale": 64.0,
            "weight_scale": 64.0,
        },
    ),
)
def fp8_product_in_float16_before_unscaling(faulty: bool) -> Function:
    """The product of the fp8 operands is held in float16, and overflows before it is unscaled."""
    return _fp8_linear((lambda product, values: product.half().double()) if faulty else None)


@reported(
    "fp8_linear",
    "https://github.com/huggingface/transformers/pull/42775",
    ALL_DTYPES,
    wrong_on(
        "fp8_linear",
        lambda: {
            "x": torch.randn(16, 128).bfloat16(),
            "weight": torch.randn(128, 32).bfloat16(),
            "x_scale": 448 / 3,
        },
    ),
)
def fp8_activations_cast_without_a_clamp(faulty: bool) -> Function:
    """An activation that its scale takes beyond the range of e4m3 becomes NaN."""

    def spoil(product: Tensor, values: Tensor) -> Tensor:
        # Up to 464, a value still rounds to 448.
        return product.masked_fill((values.abs() > 464).any(-1, keepdim=True), math.nan)

    return _fp8_linear(spoil if faulty else None)

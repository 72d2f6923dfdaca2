"""ATen's operators, grouped by the errors that they make. Any that is not listed is measured."""

from enum import Enum, auto
from typing import Any

import torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Kind(Enum):
    EXACT = auto()
    """Selects, moves or compares values."""
    BASIC = auto()
    """Rounds once."""
    POINTWISE = auto()
    """Errs by a few roundings."""
    SUM = auto()
    """Adds terms, in any order."""
    OTHER = auto()


ALLOCATIONS = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
FILLS = _names(
    "fill zero full full_like zeros zeros_like ones ones_like new_zeros new_ones new_full eye "
    "scalar_tensor"
)
CASTS = _names("_to_copy copy")
STAIRCASES = _names("floor ceil round trunc sign sgn heaviside floor_divide")
RANKINGS = _names(
    "max min argmax argmin sort topk kthvalue median nanmedian mode cummax cummin "
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
)
_SELECTIONS = _names(
    "clone cat stack flip roll repeat index index_select gather scatter take masked_select "
    "embedding where masked_fill masked_scatter index_fill index_copy tril triu diag_embed "
    "select_scatter slice_scatter diagonal_scatter as_strided_scatter select_backward "
    "slice_backward diagonal_backward constant_pad_nd reflection_pad1d reflection_pad2d "
    "reflection_pad3d replication_pad1d replication_pad2d replication_pad3d pixel_shuffle "
    "pixel_unshuffle channel_shuffle im2col upsample_nearest1d upsample_nearest2d "
    "upsample_nearest3d neg abs relu threshold threshold_backward hardtanh hardtanh_backward "
    "hardshrink hardshrink_backward softshrink_backward clamp clamp_min clamp_max maximum minimum "
    "fmax fmin amax amin aminmax nan_to_num copysign complex alias_copy"
)
_EXACT = _SELECTIONS | RANKINGS | STAIRCASES | FILLS | ALLOCATIONS

ADDITIONS = _names("add sub rsub")
_BASIC = ADDITIONS | CASTS | _names("mul leaky_relu leaky_relu_backward")

PRODUCTS = _names("mm bmm mv dot convolution convolution_backward")
ROUND_OPERANDS = PRODUCTS | {"alias_copy"}
"""To the inputs' dtype. The expansions mark a value with the last."""
_SUMS = PRODUCTS | _names(
    "sum nansum mean cumsum trace index_put _index_put_impl _unsafe_index_put index_add "
    "scatter_add embedding_dense_backward nll_loss_forward nll_loss2d_forward col2im "
    "unfold_backward avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward "
    "_adaptive_avg_pool2d _adaptive_avg_pool3d _adaptive_avg_pool2d_backward "
    "_adaptive_avg_pool3d_backward max_pool2d_with_indices_backward "
    "max_pool3d_with_indices_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward"
)

# Fast formulas for these cancel, so their error is relative to 1, to x or to the cotangent.
ERRS_LIKE_ONE = _names(
    "tanh sigmoid erf erfc sin cos log log2 log10 log1p expm1 softplus elu celu hardsigmoid "
    "log_sigmoid_forward"
)
ERRS_LIKE_X = _names("gelu silu mish hardswish")
ERRS_LIKE_COTANGENT = _names(
    "tanh_backward sigmoid_backward softplus_backward elu_backward log_sigmoid_backward "
    "hardsigmoid_backward gelu_backward silu_backward mish_backward hardswish_backward"
)
EXPONENTIALS = _names("exp exp2 expm1 pow sigmoid silu mish softplus sinh cosh")
"""Computed as powers of two, whose exponent is rounded."""
_POINTWISE = ERRS_LIKE_ONE | ERRS_LIKE_X | ERRS_LIKE_COTANGENT | EXPONENTIALS
_POINTWISE |= _names("div reciprocal sqrt rsqrt arange linspace")

LISTED = _EXACT | _BASIC | _SUMS | _POINTWISE


def name_of(operator: Any) -> str:
    """The same for all its overloads, in place or not."""
    return operator.overloadpacket.__name__.removesuffix("_")


def kind_of(name: str) -> Kind:
    groups = {Kind.EXACT: _EXACT, Kind.BASIC: _BASIC, Kind.POINTWISE: _POINTWISE, Kind.SUM: _SUMS}
    return next((kind for kind, names in groups.items() if name in names), Kind.OTHER)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex

# Written by `make generated` from the contracts. Do not edit.

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

from opspec._base.trees import Array
from opspec._kernels.kernel import Precision
from opspec._weights import CompositionalWeights, MhaWeights
from opspec.ops.attention import Causal
from opspec.ops.block_scaled_linear import OperandFormat
from opspec.ops.compositional_attention import Scorer
from opspec.ops.cross_entropy import Reduction
from opspec.ops.glu import Activation
from opspec.ops.quantize_blocks import BlockFormatName, ScaleRounding
from opspec.ops.quantize_fp8 import Fp8Format

_Input = TypeVar("_Input")

class _Adamw(Protocol):
    def __call__(
        self,
        params: Sequence[Array],
        grads: Sequence[Array],
        exp_avgs: Sequence[Array],
        exp_avg_sqs: Sequence[Array],
        step: Array,
        *,
        lr: float | Array = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Sequence[float] = 0.01,
        master_params: Sequence[Array] | None = None,
        skip: Array | None = None,
    ) -> Any: ...

class _AddRmsNorm(Protocol):
    def __call__(
        self,
        x: _Input,
        residual: Array,
        weight: Array | None = None,
        *,
        eps: float = 1e-06,
        offset: float = 0.0,
    ) -> tuple[_Input, _Input]: ...

class _Attention(Protocol):
    @overload
    def __call__(
        self,
        q: _Input,
        k: Array,
        v: Array,
        *,
        mask: Array | None = None,
        bias: Array | None = None,
        causal: Causal = False,
        scale: float | None = None,
        dropout: float = 0.0,
        seed: int | Array | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        key_lengths: Array | None = None,
        segments: tuple[Array, Array] | None = None,
        sinks: Array | None = None,
        return_lse: Literal[False] = False,
    ) -> _Input: ...
    @overload
    def __call__(
        self,
        q: _Input,
        k: Array,
        v: Array,
        *,
        mask: Array | None = None,
        bias: Array | None = None,
        causal: Causal = False,
        scale: float | None = None,
        dropout: float = 0.0,
        seed: int | Array | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        key_lengths: Array | None = None,
        segments: tuple[Array, Array] | None = None,
        sinks: Array | None = None,
        return_lse: Literal[True],
    ) -> tuple[_Input, _Input]: ...
    @overload
    def __call__(
        self,
        q: _Input,
        k: Array,
        v: Array,
        *,
        mask: Array | None = None,
        bias: Array | None = None,
        causal: Causal = False,
        scale: float | None = None,
        dropout: float = 0.0,
        seed: int | Array | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        key_lengths: Array | None = None,
        segments: tuple[Array, Array] | None = None,
        sinks: Array | None = None,
        return_lse: bool,
    ) -> Any: ...

class _BlockScaledLinear(Protocol):
    def __call__(
        self,
        x: _Input,
        x_scales: Array | None,
        weight: Array,
        weight_scales: Array,
        bias: Array | None = None,
        *,
        x_format: OperandFormat | None,
        weight_format: OperandFormat,
        tensor_scale: float | Array = 1.0,
        dtype: Literal["float32", "bfloat16", "float16", "float64"],
    ) -> _Input: ...

class _CausalConv1D(Protocol):
    def __call__(
        self,
        x: _Input,
        weight: Array,
        bias: Array | None = None,
        *,
        state: Array | None = None,
        activation: Literal["silu"] | None = None,
    ) -> tuple[_Input, _Input]: ...

class _CompositionalAttention(Protocol):
    def __call__(
        self,
        query: _Input,
        key: Array,
        value: Array,
        weights: CompositionalWeights,
        *,
        heads: int,
        rules: int | None = None,
        scorer: Scorer = "linear",
        q_compose: bool = False,
        mask: Array | None = None,
        causal: Causal = False,
        dropout: float = 0.0,
        seed: int | Array | None = None,
    ) -> _Input: ...

class _CrossEntropy(Protocol):
    def __call__(
        self,
        logits: _Input,
        labels: Array,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
    ) -> _Input: ...

class _Dropout(Protocol):
    def __call__(self, x: _Input, *, rate: float, seed: int | Array | None = None) -> _Input: ...

class _FilterLogits(Protocol):
    def __call__(
        self,
        logits: _Input,
        *,
        temperature: float | Array = 1.0,
        top_k: int | Array | None = None,
        top_p: float | Array | None = None,
        min_p: float | Array | None = None,
    ) -> _Input: ...

class _Fp8Linear(Protocol):
    def __call__(
        self,
        x: _Input,
        weight: Array,
        bias: Array | None = None,
        *,
        x_scale: float | Array = 1.0,
        weight_scale: float | Array = 1.0,
        gradient_scale: float | Array = 1.0,
        format: Literal["hybrid", "e4m3"] = "hybrid",
    ) -> _Input: ...

class _GatedDeltaRule(Protocol):
    def __call__(
        self,
        q: _Input,
        k: Array,
        v: Array,
        log_decay: Array,
        beta: Array,
        *,
        state: Array | None = None,
        scale: float | None = None,
        normalize: bool = False,
    ) -> tuple[_Input, _Input]: ...

class _GatedRmsNorm(Protocol):
    def __call__(
        self,
        x: _Input,
        gate: Array,
        weight: Array | None = None,
        *,
        eps: float = 1e-06,
        group_size: int | None = None,
        gate_first: bool = False,
        activation: Literal["silu", "sigmoid"] = "silu",
    ) -> _Input: ...

class _Gelu(Protocol):
    def __call__(self, x: _Input, *, approximate: bool = False) -> _Input: ...

class _Glu(Protocol):
    def __call__(
        self,
        gate: _Input,
        up: Array,
        *,
        activation: Activation = "silu",
        alpha: float = 1.0,
        limit: float | None = None,
        up_offset: float = 0.0,
    ) -> _Input: ...

class _GroupedLinear(Protocol):
    def __call__(
        self, x: _Input, weight: Array, group_sizes: Array, bias: Array | None = None
    ) -> _Input: ...

class _LatentAttention(Protocol):
    @overload
    def __call__(
        self,
        q_latent: _Input,
        q_rotary: Array,
        latent_pages: Array,
        rotary_pages: Array,
        page_table: Array,
        key_lengths: Array,
        *,
        scale: float,
        query_starts: Array | None = None,
        causal: bool = True,
        return_lse: Literal[False] = False,
    ) -> _Input: ...
    @overload
    def __call__(
        self,
        q_latent: _Input,
        q_rotary: Array,
        latent_pages: Array,
        rotary_pages: Array,
        page_table: Array,
        key_lengths: Array,
        *,
        scale: float,
        query_starts: Array | None = None,
        causal: bool = True,
        return_lse: Literal[True],
    ) -> tuple[_Input, _Input]: ...
    @overload
    def __call__(
        self,
        q_latent: _Input,
        q_rotary: Array,
        latent_pages: Array,
        rotary_pages: Array,
        page_table: Array,
        key_lengths: Array,
        *,
        scale: float,
        query_starts: Array | None = None,
        causal: bool = True,
        return_lse: bool,
    ) -> Any: ...

class _LayerNorm(Protocol):
    def __call__(
        self,
        x: _Input,
        weight: Array | None = None,
        bias: Array | None = None,
        *,
        eps: float = 1e-05,
    ) -> _Input: ...

class _Linear(Protocol):
    def __call__(self, x: _Input, weight: Array, bias: Array | None = None) -> _Input: ...

class _LinearCrossEntropy(Protocol):
    def __call__(
        self,
        x: _Input,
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
    ) -> _Input: ...

class _MergeAttention(Protocol):
    def __call__(self, outputs: _Input, lses: Array) -> tuple[_Input, _Input]: ...

class _Mha(Protocol):
    @overload
    def __call__(
        self,
        x: _Input,
        weights: MhaWeights,
        *,
        heads: int,
        context: Array | None = None,
        mask: Array | None = None,
        bias: Array | None = None,
        causal: Causal = False,
        scale: float | None = None,
        dropout: float = 0.0,
        seed: int | Array | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        key_lengths: Array | None = None,
        segments: tuple[Array, Array] | None = None,
        sinks: Array | None = None,
        return_lse: Literal[False] = False,
    ) -> _Input: ...
    @overload
    def __call__(
        self,
        x: _Input,
        weights: MhaWeights,
        *,
        heads: int,
        context: Array | None = None,
        mask: Array | None = None,
        bias: Array | None = None,
        causal: Causal = False,
        scale: float | None = None,
        dropout: float = 0.0,
        seed: int | Array | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        key_lengths: Array | None = None,
        segments: tuple[Array, Array] | None = None,
        sinks: Array | None = None,
        return_lse: Literal[True],
    ) -> tuple[_Input, _Input]: ...
    @overload
    def __call__(
        self,
        x: _Input,
        weights: MhaWeights,
        *,
        heads: int,
        context: Array | None = None,
        mask: Array | None = None,
        bias: Array | None = None,
        causal: Causal = False,
        scale: float | None = None,
        dropout: float = 0.0,
        seed: int | Array | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        key_lengths: Array | None = None,
        segments: tuple[Array, Array] | None = None,
        sinks: Array | None = None,
        return_lse: bool,
    ) -> Any: ...

class _PagedAttention(Protocol):
    @overload
    def __call__(
        self,
        q: _Input,
        k_pages: Array,
        v_pages: Array,
        page_table: Array,
        key_lengths: Array,
        *,
        query_starts: Array | None = None,
        causal: bool = True,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        sinks: Array | None = None,
        k_scale: float | Array = 1.0,
        v_scale: float | Array = 1.0,
        return_lse: Literal[False] = False,
    ) -> _Input: ...
    @overload
    def __call__(
        self,
        q: _Input,
        k_pages: Array,
        v_pages: Array,
        page_table: Array,
        key_lengths: Array,
        *,
        query_starts: Array | None = None,
        causal: bool = True,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        sinks: Array | None = None,
        k_scale: float | Array = 1.0,
        v_scale: float | Array = 1.0,
        return_lse: Literal[True],
    ) -> tuple[_Input, _Input]: ...
    @overload
    def __call__(
        self,
        q: _Input,
        k_pages: Array,
        v_pages: Array,
        page_table: Array,
        key_lengths: Array,
        *,
        query_starts: Array | None = None,
        causal: bool = True,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        sinks: Array | None = None,
        k_scale: float | Array = 1.0,
        v_scale: float | Array = 1.0,
        return_lse: bool,
    ) -> Any: ...

class _QuantizeBlocks(Protocol):
    def __call__(
        self,
        x: _Input,
        *,
        format: BlockFormatName,
        rounding: ScaleRounding = "up",
        tensor_scale: float | Array | None = None,
    ) -> tuple[_Input, _Input]: ...

class _QuantizeFp8(Protocol):
    def __call__(
        self, x: _Input, scale: float | Array, *, format: Fp8Format = "e4m3"
    ) -> tuple[_Input, _Input]: ...

class _QuantizedLinear(Protocol):
    def __call__(
        self,
        x: _Input,
        codes: Array,
        scales: Array,
        zeros: Array | None = None,
        bias: Array | None = None,
        *,
        bits: int = 4,
        group_size: int,
    ) -> _Input: ...

class _RmsNorm(Protocol):
    def __call__(
        self, x: _Input, weight: Array | None = None, *, eps: float = 1e-06, offset: float = 0.0
    ) -> _Input: ...

class _Rotary(Protocol):
    def __call__(
        self, x: _Input, cos: Array, sin: Array, *, interleaved: bool = False
    ) -> _Input: ...

class _Route(Protocol):
    def __call__(
        self,
        logits: _Input,
        *,
        k: int,
        score: Literal["softmax", "sigmoid"] = "softmax",
        bias: Array | None = None,
        groups: int = 1,
        keep_groups: int = 1,
        normalize: bool = True,
        scale: float = 1.0,
    ) -> tuple[_Input, _Input]: ...

class _SelectiveScan(Protocol):
    def __call__(
        self,
        x: _Input,
        dt: Array,
        a: Array,
        b: Array,
        c: Array,
        *,
        d: Array | None = None,
        dt_bias: Array | None = None,
        softplus: bool = False,
        gate: Array | None = None,
        state: Array | None = None,
    ) -> tuple[_Input, _Input]: ...

class _Softmax(Protocol):
    def __call__(
        self,
        x: _Input,
        *,
        mask: Array | None = None,
        bias: Array | None = None,
        scale: float = 1.0,
        axis: int = -1,
    ) -> _Input: ...

class _Swiglu(Protocol):
    def __call__(self, gate: _Input, up: Array) -> _Input: ...

class _UnscaleGradients(Protocol):
    def __call__(
        self, grads: Sequence[_Input], scale: float | Array
    ) -> tuple[tuple[_Input, ...], _Input]: ...

class _UpdateFp8Scale(Protocol):
    def __call__(
        self,
        scale: _Input,
        history: Array,
        *,
        format: Fp8Format = "e4m3",
        margin: int = 0,
        algorithm: Literal["max", "most_recent"] = "max",
        power_of_two: bool = False,
        interval: int = 1,
        step: int | Array = 0,
    ) -> tuple[_Input, _Input]: ...

class _UpdateLossScale(Protocol):
    def __call__(
        self,
        scale: _Input,
        good_steps: Array,
        bad_steps: Array,
        found_inf: Array,
        *,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        backoff_interval: int = 1,
        min_scale: float = 0.0,
    ) -> tuple[_Input, _Input, _Input]: ...

@overload
def get(
    name: Literal["adamw"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Adamw: ...
@overload
def get(
    name: Literal["add_rms_norm"], *, backend: str | None = None, precision: Precision = "strict"
) -> _AddRmsNorm: ...
@overload
def get(
    name: Literal["attention"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Attention: ...
@overload
def get(
    name: Literal["block_scaled_linear"],
    *,
    backend: str | None = None,
    precision: Precision = "strict",
) -> _BlockScaledLinear: ...
@overload
def get(
    name: Literal["causal_conv1d"], *, backend: str | None = None, precision: Precision = "strict"
) -> _CausalConv1D: ...
@overload
def get(
    name: Literal["compositional_attention"],
    *,
    backend: str | None = None,
    precision: Precision = "strict",
) -> _CompositionalAttention: ...
@overload
def get(
    name: Literal["cross_entropy"], *, backend: str | None = None, precision: Precision = "strict"
) -> _CrossEntropy: ...
@overload
def get(
    name: Literal["dropout"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Dropout: ...
@overload
def get(
    name: Literal["filter_logits"], *, backend: str | None = None, precision: Precision = "strict"
) -> _FilterLogits: ...
@overload
def get(
    name: Literal["fp8_linear"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Fp8Linear: ...
@overload
def get(
    name: Literal["gated_delta_rule"],
    *,
    backend: str | None = None,
    precision: Precision = "strict",
) -> _GatedDeltaRule: ...
@overload
def get(
    name: Literal["gated_rms_norm"], *, backend: str | None = None, precision: Precision = "strict"
) -> _GatedRmsNorm: ...
@overload
def get(
    name: Literal["gelu"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Gelu: ...
@overload
def get(
    name: Literal["glu"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Glu: ...
@overload
def get(
    name: Literal["grouped_linear"], *, backend: str | None = None, precision: Precision = "strict"
) -> _GroupedLinear: ...
@overload
def get(
    name: Literal["latent_attention"],
    *,
    backend: str | None = None,
    precision: Precision = "strict",
) -> _LatentAttention: ...
@overload
def get(
    name: Literal["layer_norm"], *, backend: str | None = None, precision: Precision = "strict"
) -> _LayerNorm: ...
@overload
def get(
    name: Literal["linear"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Linear: ...
@overload
def get(
    name: Literal["linear_cross_entropy"],
    *,
    backend: str | None = None,
    precision: Precision = "strict",
) -> _LinearCrossEntropy: ...
@overload
def get(
    name: Literal["merge_attention"], *, backend: str | None = None, precision: Precision = "strict"
) -> _MergeAttention: ...
@overload
def get(
    name: Literal["mha"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Mha: ...
@overload
def get(
    name: Literal["paged_attention"], *, backend: str | None = None, precision: Precision = "strict"
) -> _PagedAttention: ...
@overload
def get(
    name: Literal["quantize_blocks"], *, backend: str | None = None, precision: Precision = "strict"
) -> _QuantizeBlocks: ...
@overload
def get(
    name: Literal["quantize_fp8"], *, backend: str | None = None, precision: Precision = "strict"
) -> _QuantizeFp8: ...
@overload
def get(
    name: Literal["quantized_linear"],
    *,
    backend: str | None = None,
    precision: Precision = "strict",
) -> _QuantizedLinear: ...
@overload
def get(
    name: Literal["rms_norm"], *, backend: str | None = None, precision: Precision = "strict"
) -> _RmsNorm: ...
@overload
def get(
    name: Literal["rotary"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Rotary: ...
@overload
def get(
    name: Literal["route"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Route: ...
@overload
def get(
    name: Literal["selective_scan"], *, backend: str | None = None, precision: Precision = "strict"
) -> _SelectiveScan: ...
@overload
def get(
    name: Literal["softmax"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Softmax: ...
@overload
def get(
    name: Literal["swiglu"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Swiglu: ...
@overload
def get(
    name: Literal["unscale_gradients"],
    *,
    backend: str | None = None,
    precision: Precision = "strict",
) -> _UnscaleGradients: ...
@overload
def get(
    name: Literal["update_fp8_scale"],
    *,
    backend: str | None = None,
    precision: Precision = "strict",
) -> _UpdateFp8Scale: ...
@overload
def get(
    name: Literal["update_loss_scale"],
    *,
    backend: str | None = None,
    precision: Precision = "strict",
) -> _UpdateLossScale: ...
@overload
def get(
    name: str, *, backend: str | None = None, precision: Precision = "strict"
) -> Callable[..., Any]: ...

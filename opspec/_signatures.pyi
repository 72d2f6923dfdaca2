# Written by `make generated` from the contracts. Do not edit.

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, overload

from opspec._kernel import Precision
from opspec._trees import Array
from opspec._weights import CompositionalWeights, MhaWeights
from opspec.ops.attention import Causal
from opspec.ops.compositional_attention import Scorer
from opspec.ops.cross_entropy import Reduction
from opspec.ops.quantize_fp8 import Fp8Format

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

class _Attention(Protocol):
    def __call__(
        self,
        q: Array,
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
        return_lse: bool = False,
    ) -> Any: ...

class _CompositionalAttention(Protocol):
    def __call__(
        self,
        query: Array,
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
    ) -> Any: ...

class _CrossEntropy(Protocol):
    def __call__(
        self,
        logits: Array,
        labels: Array,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
    ) -> Any: ...

class _Dropout(Protocol):
    def __call__(self, x: Array, *, rate: float, seed: int | Array | None = None) -> Any: ...

class _Fp8Linear(Protocol):
    def __call__(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        x_scale: float | Array = 1.0,
        weight_scale: float | Array = 1.0,
        gradient_scale: float | Array = 1.0,
        format: Literal["hybrid", "e4m3"] = "hybrid",
    ) -> Any: ...

class _Gelu(Protocol):
    def __call__(self, x: Array, *, approximate: bool = False) -> Any: ...

class _LayerNorm(Protocol):
    def __call__(
        self,
        x: Array,
        weight: Array | None = None,
        bias: Array | None = None,
        *,
        eps: float = 1e-05,
    ) -> Any: ...

class _Linear(Protocol):
    def __call__(self, x: Array, weight: Array, bias: Array | None = None) -> Any: ...

class _LinearCrossEntropy(Protocol):
    def __call__(
        self,
        x: Array,
        weight: Array,
        labels: Array,
        *,
        bias: Array | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
    ) -> Any: ...

class _Mha(Protocol):
    def __call__(
        self,
        x: Array,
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
        return_lse: bool = False,
    ) -> Any: ...

class _QuantizeFp8(Protocol):
    def __call__(self, x: Array, scale: float | Array, *, format: Fp8Format = "e4m3") -> Any: ...

class _RmsNorm(Protocol):
    def __call__(
        self, x: Array, weight: Array | None = None, *, eps: float = 1e-06, offset: float = 0.0
    ) -> Any: ...

class _Rotary(Protocol):
    def __call__(self, x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> Any: ...

class _Softmax(Protocol):
    def __call__(
        self,
        x: Array,
        *,
        mask: Array | None = None,
        bias: Array | None = None,
        scale: float = 1.0,
        axis: int = -1,
    ) -> Any: ...

class _Swiglu(Protocol):
    def __call__(self, gate: Array, up: Array) -> Any: ...

class _UnscaleGradients(Protocol):
    def __call__(self, grads: Sequence[Array], scale: float | Array) -> Any: ...

class _UpdateFp8Scale(Protocol):
    def __call__(
        self,
        scale: Array,
        history: Array,
        *,
        format: Fp8Format = "e4m3",
        margin: int = 0,
        algorithm: Literal["max", "most_recent"] = "max",
        power_of_two: bool = False,
        interval: int = 1,
        step: int | Array = 0,
    ) -> Any: ...

class _UpdateLossScale(Protocol):
    def __call__(
        self,
        scale: Array,
        good_steps: Array,
        bad_steps: Array,
        found_inf: Array,
        *,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        backoff_interval: int = 1,
        min_scale: float = 0.0,
    ) -> Any: ...

@overload
def get(
    name: Literal["adamw"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Adamw: ...
@overload
def get(
    name: Literal["attention"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Attention: ...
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
    name: Literal["fp8_linear"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Fp8Linear: ...
@overload
def get(
    name: Literal["gelu"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Gelu: ...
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
    name: Literal["mha"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Mha: ...
@overload
def get(
    name: Literal["quantize_fp8"], *, backend: str | None = None, precision: Precision = "strict"
) -> _QuantizeFp8: ...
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

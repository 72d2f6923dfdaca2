# Written by `make signatures` from the contracts. Do not edit.

from collections.abc import Callable
from typing import Any, Literal, Protocol, overload

from opspec._kernel import Precision
from opspec._trees import Array
from opspec.ops.attention import Causal, Window
from opspec.ops.mha import MhaWeights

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
        window: Window | None = None,
        softcap: float | None = None,
        key_lengths: Array | None = None,
        segments: tuple[Array, Array] | None = None,
        return_lse: bool = False,
    ) -> Any: ...

class _Linear(Protocol):
    def __call__(self, x: Array, weight: Array, bias: Array | None = None) -> Any: ...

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
        window: Window | None = None,
        softcap: float | None = None,
        key_lengths: Array | None = None,
        segments: tuple[Array, Array] | None = None,
        return_lse: bool = False,
    ) -> Any: ...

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

@overload
def get(
    name: Literal["attention"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Attention: ...
@overload
def get(
    name: Literal["linear"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Linear: ...
@overload
def get(
    name: Literal["mha"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Mha: ...
@overload
def get(
    name: Literal["softmax"], *, backend: str | None = None, precision: Precision = "strict"
) -> _Softmax: ...
@overload
def get(
    name: str, *, backend: str | None = None, precision: Precision = "strict"
) -> Callable[..., Any]: ...

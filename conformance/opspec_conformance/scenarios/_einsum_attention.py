"""The attention layer in float64, with delayed scaling. It uses none of the layer's code."""

from collections import deque
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opspec import DelayedScaling
from opspec._base.formats import FORMATS
from opspec._training.engine import Values


class _Quantizer:
    """One tensor's delayed scale."""

    def __init__(self, recipe: DelayedScaling, dtype: Any) -> None:
        self._recipe, self._dtype = recipe, dtype
        self._largest = np.float32(FORMATS[np.dtype(dtype).name].largest)
        self._pending: list[float] = []
        self._history: deque[float] = deque(maxlen=recipe.history)
        self.scale = np.float32(1)

    def __call__(self, x: NDArray[Any]) -> NDArray[Any]:
        """Round with the scale from earlier steps, and then update the scale."""
        scaled = np.clip(x.astype(np.float32) * self.scale, -self._largest, self._largest)
        rounded = scaled.astype(self._dtype).astype(np.float64) / self.scale
        self._pending.append(np.abs(x).max())
        if len(self._pending) == self._recipe.interval:
            self._history.append(max(self._pending))
            self._pending.clear()
            amax = max(self._history) if self._recipe.algorithm == "max" else self._history[-1]
            self.scale = self._largest / np.float32(amax) / 2**self._recipe.margin
        return rounded


class _Linear:
    def __init__(self, weight: NDArray[Any], bias: NDArray[Any], fp8: DelayedScaling | None):
        self._weight, self.bias = weight.astype(np.float64), bias
        self.quantizers = []
        if fp8 is not None:
            e4m3, e5m2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
            dtypes = e4m3, e4m3, e5m2 if fp8.format == "hybrid" else e4m3
            self.quantizers = [_Quantizer(fp8, dtype) for dtype in dtypes]

    def _rounded(self, index: int, x: NDArray[Any]) -> NDArray[Any]:
        return self.quantizers[index](x) if self.quantizers else x.astype(np.float64)

    def forward(self, x: NDArray[Any]) -> NDArray[Any]:
        self._operands = self._rounded(0, x), self._rounded(1, self._weight)
        return self._operands[0] @ self._operands[1]

    def backward(self, dy: NDArray[Any]) -> NDArray[Any]:
        (x, weight), rounded = self._operands, self._rounded(2, dy)
        self.gradients = {
            "weight": np.einsum("sbc,sbd->cd", x, rounded, optimize=True),
            "bias": dy.sum((0, 1), np.float64),
        }
        return rounded @ weight.T


class EinsumAttention:
    """Sequence-first, with the projections packed head by head and the output bias left apart."""

    def __init__(self, weights: Values, heads: int, fp8: DelayedScaling | None) -> None:
        names = [name.removesuffix("_weight") for name in weights if name.endswith("_weight")]
        self._maps = {n: _Linear(weights[f"{n}_weight"], weights[f"{n}_bias"], fp8) for n in names}
        self._heads = heads

    def call(self, inputs: Values, dy: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """What `Trainer.call` gives, and the scales after it."""
        sources = {"0.qkv": ("x", 3)}
        if "context" in inputs:
            sources = {"0.query": ("x", 1), "0.kv": ("context", 2)}
        parts: list[NDArray[Any]] = []
        for name, (source, count) in sources.items():
            packed = self._maps[name].forward(inputs[source]) + self._maps[name].bias
            packed = packed.reshape(*packed.shape[:2], self._heads, count, -1)
            parts += list(np.moveaxis(packed, 3, 0))
        q, k, v = parts
        scale, output = q.shape[-1] ** -0.5, self._maps["0.output"]

        scores = np.einsum("ibne,jbne->bnij", q, k, optimize=True) * scale
        scores = np.where(inputs.get("attention_mask", True), scores, -np.inf)
        p = np.exp(scores - scores.max(-1, keepdims=True))
        p /= p.sum(-1, keepdims=True)
        attended = np.einsum("bnij,jbne->ibne", p, v, optimize=True)
        y = output.forward(attended.reshape(*attended.shape[:2], -1))
        found = {"output": y, "output bias": output.bias}

        dattended = output.backward(dy).reshape(attended.shape)
        dp = np.einsum("ibne,jbne->bnij", dattended, v, optimize=True)
        dscores = p * (dp - (p * dp).sum(-1, keepdims=True)) * scale
        dparts = [
            np.einsum("bnij,jbne->ibne", dscores, k, optimize=True),
            np.einsum("bnij,ibne->jbne", dscores, q, optimize=True),
            np.einsum("bnij,ibne->jbne", p, dattended, optimize=True),
        ]
        for name, (source, count) in sources.items():
            dpacked, dparts = np.stack(dparts[:count], axis=3), dparts[count:]
            dpacked = dpacked.reshape(*dpacked.shape[:2], -1)
            found[f"d({source})"] = self._maps[name].backward(dpacked)
        for name, each in self._maps.items():
            found |= {f"d({name}_{kind})": values for kind, values in each.gradients.items()}
            if each.quantizers:
                found[f"{name}_fp8_scale"] = np.array([one.scale for one in each.quantizers])
        return found

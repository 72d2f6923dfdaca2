"""A correct attention kernel of another algorithm: blocks of keys, and a running softmax."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opspec.ops.softmax import LSE_LIMIT, sum_to_shape
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops._attending import visible

BLOCK = 48
LOG2_E = np.float32(np.log2(np.e))


def own_dropout(xp: Any, x: Values, rate: float, seed: Any) -> Values:
    """A dropout mask drawn in another way than the reference's."""
    return np.random.default_rng(int(seed)).random(x.shape) >= rate


class Flash:
    def __init__(self, xp: Any, q: Values, k: Values, v: Values, **options: Any) -> None:
        self.xp, self.options, self.q = xp, options, q
        self.group = q.shape[1] // k.shape[1]
        self.k, self.v = (np.repeat(x, self.group, axis=1) for x in (k, v))
        self.scale = np.float32(
            q.shape[3] ** -0.5 if options["scale"] is None else options["scale"]
        )
        self.visible = visible(options, (*q.shape[:3], k.shape[2]))
        rate = options["dropout"]
        kept = xp.kept(self.visible, rate, options["seed"]) if rate else np.ones_like(self.visible)
        self.dropout = kept * np.float32(1 / (1 - rate) if rate < 1 else 0)

        self.peak = np.full((*q.shape[:3], 1), -np.inf, np.float32)
        total = self.shift = np.zeros_like(self.peak)
        output = np.zeros((*q.shape[:3], v.shape[3]), np.float32)
        for keys, scores, _ in self.blocks():
            previous, self.peak = self.peak, np.maximum(self.peak, scores.max(-1, keepdims=True))
            self.shift = np.where(np.isneginf(self.peak), 0, self.peak)
            decay, powers = (np.exp2((x - self.shift) * LOG2_E) for x in (previous, scores))
            total = total * decay + powers.sum(-1, keepdims=True)
            output = (
                output * decay + xp.narrow(powers * self.dropout[..., keys]) @ self.v[:, :, keys]
            )
        if options["sinks"] is not None:  # Last, as a rescaling of what the keys gave.
            self.sinks = options["sinks"][:, None, None]
            previous, self.peak = self.peak, np.maximum(self.peak, self.sinks)
            self.shift = np.where(np.isneginf(self.peak), 0, self.peak)
            decay = np.exp(previous - self.shift)
            total, output = total * decay + np.exp(self.sinks - self.shift), output * decay
        self.total = np.where(total == 0, 1, total)
        self.output = output * (1 / self.total)
        self.lse = self.peak + np.log(self.total)

    def blocks(self) -> Iterator[tuple[slice, Values, Any]]:
        """Each block's keys, its scores, and the slope of their soft cap."""
        softcap = self.options["softcap"]
        for start in range(0, self.k.shape[2], BLOCK):
            keys = slice(start, start + BLOCK)
            scores, slope = (self.q * self.scale) @ self.k[:, :, keys].mT, 1
            if softcap is not None:
                capped = 1 - 2 / (np.exp(2 * scores / softcap) + 1)
                scores, slope = softcap * capped, 1 - capped**2
            for added in (self.options["mask"], self.options["bias"]):
                if added is not None and added.dtype != np.bool_:
                    scores = scores + np.broadcast_to(added, self.visible.shape)[..., keys]
            yield keys, np.where(self.visible[..., keys], scores, -np.inf), slope

    def gradients(self, do: Values, dlse: Values | None) -> dict[str, Values]:
        narrow = self.xp.narrow
        row_term = (do * narrow(self.output)).sum(-1, keepdims=True)
        if dlse is not None:
            row_term = row_term - dlse[..., None]
        trusts_lse = np.abs(self.lse) < LSE_LIMIT
        shift, total = (
            np.where(trusts_lse, self.lse, self.shift),
            np.where(trusts_lse, 1, self.total),
        )
        dq, dk, dv = map(np.zeros_like, (self.q, self.k, self.v))
        dscores = np.zeros(self.visible.shape, np.float32)
        for keys, scores, slope in self.blocks():
            weights, dropout = np.exp(scores - shift) / total, self.dropout[..., keys]
            dscores[..., keys] = weights * (do @ self.v[:, :, keys].mT * dropout - row_term)
            dproduct = narrow(dscores[..., keys] * slope)
            dq += dproduct @ self.k[:, :, keys]
            dk[:, :, keys] = dproduct.mT @ self.q
            dv[:, :, keys] = narrow(weights * dropout).mT @ do
        gradients = {"q": dq * self.scale, "k": self.folded(dk * self.scale), "v": self.folded(dv)}
        if self.options["bias"] is not None:
            gradients["bias"] = sum_to_shape(self.xp, dscores, self.options["bias"])
        if self.options["sinks"] is not None:
            gradients["sinks"] = -(np.exp(self.sinks - shift) / total * row_term).sum((0, 2, 3))
        return gradients

    def folded(self, x: Values) -> Values:
        batch, heads, *rest = x.shape
        return x.reshape(batch, heads // self.group, self.group, *rest).sum(2)


def forward(xp: Any, q: Values, k: Values, v: Values, **options: Any) -> Any:
    flash = Flash(xp, q, k, v, **options)
    return (flash.output, flash.lse[..., 0]) if options["return_lse"] else flash.output


def gradient(xp: Any, cotangent: Any, **arguments: Any) -> dict[str, Values]:
    do, dlse = cotangent if arguments["return_lse"] else (cotangent, None)
    return Flash(xp, **arguments).gradients(do, dlse)

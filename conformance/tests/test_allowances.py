"""Each rounding that a contract allows passes alone, in a kernel that is otherwise exact.

A kernel that makes all of them proves less: the errors of one can hide the bias of another.
"""

import math
import sys
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pytest

from opspec._adapters.numpy import NUMPY
from opspec._base.trees import arrays_of, map_arrays
from opspec._contracts.contract import name_results, pack_results
from opspec._contracts.primitives import ReferenceNamespace
from opspec._dispatch import registry
from opspec.ops import adamw, cross_entropy
from opspec.ops.softmax import sum_to_shape
from opspec_conformance import check
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.generation import generate
from opspec_conformance._oracles.inputs import gradient_name
from opspec_conformance._tolerances.formats import FLOAT_FORMATS
from opspec_conformance.ops._attending import visible


def widened(trees):
    return map_arrays(lambda _, x: x.astype(float) if x.dtype.name in FLOAT_FORMATS else x, trees)


class Exact(ReferenceNamespace):
    """Computes in float64, and takes only the allowances whose turns are in `chosen`."""

    def __init__(self, dtype, chosen=()):
        super().__init__(NUMPY)
        self.dtype, self.chosen = dtype, chosen
        self.marks = []
        self.mask = None

    def takes(self, x):
        caller = sys._getframe(2)
        place = f"{caller.f_code.co_name}:{caller.f_lineno}+{caller.f_lasti}"
        self.marks.append((place, hash(np.asarray(x).tobytes())))
        return len(self.marks) - 1 in self.chosen

    def stored(self, x):
        return np.asarray(x).astype(self.dtype).astype(float) if self.takes(x) else x

    def single(self, x):
        return np.asarray(x, np.float32).astype(float) if self.takes(x) else x

    def slack(self, x, roundings, terms=1):
        return x * (1 + roundings * max(terms**0.5 / 2, 1) * 2.0**-24) if self.takes(x) else x

    def kept(self, x, rate, seed):
        self.mask = np.random.default_rng(0).random(x.shape) >= rate
        return self.mask

    def fp8(self, x, scale, format):
        return super().fp8(x.astype(np.float32), np.float32(scale), format).astype(float)


@np.errstate(all="ignore")
def run(xp, inputs, kernel):
    arguments = widened(inputs.arguments)
    outputs = arrays_of(name_results(list(inputs.results), kernel.reference(xp, **arguments)))
    if inputs.needs:
        cotangents = pack_results(dict.fromkeys(inputs.results) | widened(inputs.cotangents))
        gradients = kernel.gradient(xp, cotangents, **arguments)
        outputs |= {gradient_name(path): gradients[path] for path in inputs.needs}
    return {name: np.asarray(outputs[name]).astype(x.dtype) for name, x in inputs.outputs.items()}


def choices(marks):
    """Each mark alone, with every other that has its place, and with those that have its value."""
    groups = defaultdict(list)
    for turn, (place, value) in enumerate(marks):
        for key in (("turn", turn), place, value):
            groups[key].append(turn)
    return dict.fromkeys(map(tuple, groups.values()))


def complaints(case, kernel):
    prepared, plain = case.prepared(), Exact(case.dtype)
    run(plain, prepared.inputs, kernel)
    oracle = prepared.oracle("strict", plain.mask)
    for chosen in [(), *choices(plain.marks)]:
        for name, got in run(Exact(case.dtype, chosen), prepared.inputs, kernel).items():
            outcome = oracle.compare(name, got)
            if complaint := outcome.finding or outcome.why_unjudged or outcome.gaps:
                yield case.id, [plain.marks[turn][0] for turn in chosen], name, complaint


# These kernels mark what the docstrings allow, whether or not the references do.


@dataclass
class Attention:
    sums_rounded_powers: bool
    row_term_from_output: bool

    def steps(self, xp, q, k, v, options):
        k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        slope = q.shape[3] ** -0.5 if options["scale"] is None else options["scale"]
        scores = q @ k.mT * slope
        if cap := options["softcap"]:
            scores, slope = cap * np.tanh(scores / cap), slope * (1 - np.tanh(scores / cap) ** 2)
        for added in (options["bias"], options["mask"]):
            if added is not None and added.dtype != bool:
                scores = scores + added
        scores = np.where(visible(options, scores.shape), scores, -np.inf)
        sink = -np.inf if options["sinks"] is None else options["sinks"][:, None, None]
        shift = xp.shift(np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink), -1)
        powers, spare = np.exp(scores - shift), np.exp(sink - shift)
        lse = shift + np.log(powers.sum(-1, keepdims=True) + spare)
        rounded = xp.stored(powers)
        total = (rounded if self.sums_rounded_powers else powers).sum(-1, keepdims=True)
        weights = rounded / np.maximum(total + spare, 1)
        rebuilt = np.where(abs(lse) < 1e4, np.exp(lse - xp.single(lse)), 1)
        factor = 1
        if rate := options["dropout"]:
            factor = xp.kept(weights, rate, None) / ((1 - rate) or 1)
        output = xp.stored(xp.stored(xp.stored(weights) * factor) @ v)
        return output, lse[..., 0], k, v, xp.stored(weights * rebuilt), factor, slope

    def reference(self, xp, q, k, v, **options):
        output, lse, *_ = self.steps(xp, q, k, v, options)
        return (output, lse) if options["return_lse"] else output

    def gradient(self, xp, cotangent, q, k, v, **options):
        do, dlse = cotangent if options["return_lse"] else (cotangent, None)
        output, lse, all_k, all_v, weights, factor, slope = self.steps(xp, q, k, v, options)
        dweights = do @ all_v.mT * factor
        terms = do * output if self.row_term_from_output else weights * dweights
        row_term = terms.sum(-1, keepdims=True) - (0 if dlse is None else dlse[..., None])
        dscores = xp.stored(weights * (dweights - row_term))
        dproduct = xp.stored(dscores * slope)

        def folded(x):
            return x.reshape(*k.shape[:2], q.shape[1] // k.shape[1], *x.shape[2:]).sum(2)

        sinks = np.full(q.shape[1], -np.inf) if options["sinks"] is None else options["sinks"]
        return {
            "sinks": -np.nansum(np.exp(sinks[:, None] - lse) * row_term[..., 0], (0, 2)),
            "q": dproduct @ all_k,
            "k": folded(dproduct.mT @ q),
            "v": folded(xp.stored(weights * factor).mT @ do),
            "bias": None if options["bias"] is None else sum_to_shape(xp, dscores, options["bias"]),
        }


@dataclass
class Norm:
    centres: bool

    def centred(self, x):
        return x - x.sum(-1, keepdims=True) / x.shape[-1] if self.centres else x

    def steps(self, xp, x, weight, eps, offset=0):
        x = self.centred(x)
        spread = np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps)
        return xp.stored(x / spread), spread, 1 if weight is None else xp.stored(weight + offset)

    def reference(self, xp, x, weight, bias=None, **options):
        normal, _, gain = self.steps(xp, x, weight, **options)
        return normal * gain + (0 if bias is None else xp.stored(bias))

    def gradient(self, xp, dy, x, weight, bias=None, **options):
        normal, spread, gain = self.steps(xp, x, weight, **options)
        dnormal, rows = xp.stored(dy * gain), tuple(range(x.ndim - 1))
        along = (dnormal * normal).sum(-1, keepdims=True) / x.shape[-1]
        return {
            "x": (self.centred(dnormal) - normal * along) / spread,
            "weight": xp.stored((dy * normal).sum(rows)),
            "bias": xp.stored(dy.sum(rows)),
        }


class CrossEntropy:
    def steps(self, xp, logits, logit_scale, softcap, z_loss):
        """The log-probabilities, the z-loss, its factor in the gradient, and the logits' slope."""
        logits, slope = logits * logit_scale, logit_scale
        if softcap is not None:
            logits, slope = (
                softcap * np.tanh(logits / softcap),
                slope / np.cosh(logits / softcap) ** 2,
            )
        shift = xp.shift(logits, -1)
        shifted = logits - shift
        logarithm = np.log(np.exp(shifted).sum(-1, keepdims=True))
        lse = xp.single(shift + logarithm)
        log_p = np.where(abs(shift) < 1e4, logits - lse, shifted - logarithm)
        return log_p, z_loss * lse[..., 0] ** 2, 1 + 2 * z_loss * lse, slope

    def targets(self, logits, labels, smoothing):
        classes = logits.shape[-1]
        return (np.arange(classes) == labels[..., None]) * (1 - smoothing) + smoothing / classes

    def reference(self, xp, logits, labels, ignore_index, label_smoothing, reduction, **more):
        targets = self.targets(logits, labels, label_smoothing)
        log_p, penalties, _, _ = self.steps(xp, logits, **more)
        losses = penalties - np.where(targets > 0, targets * log_p, 0).sum(-1)
        is_stray = (labels < 0) | (labels >= logits.shape[-1])
        losses = np.where(is_stray | np.isnan(logits).any(-1), np.nan, losses)
        losses = xp.stored(np.where(labels.astype(int) == ignore_index, 0, losses))
        return cross_entropy.reduce(xp, losses, labels, ignore_index, reduction)

    def gradient(self, xp, dloss, logits, labels, ignore_index, label_smoothing, reduction, **more):
        drows = cross_entropy.row_cotangents(xp, dloss, labels, ignore_index, reduction)
        log_p, _, growth, slope = self.steps(xp, logits, **more)
        excess = np.exp(log_p) * growth - self.targets(logits, labels, label_smoothing)
        return {"logits": excess * slope * drows[..., None]}


class AdamW:
    def reference(self, xp, *, lr, betas, eps, weight_decay, **state):
        decays = np.broadcast_to(weight_decay, len(state["params"]))
        rounded = {
            "lr": xp.single(lr),
            "betas": (float(xp.single(betas[0])), float(xp.single(betas[1]))),
            "eps": xp.single(eps),
            "weight_decay": list(xp.single(decays)),
        }
        return adamw.adamw(ReferenceNamespace(NUMPY), **state, **rounded)


BY_DOCSTRING = {
    "attention": [Attention(False, False), Attention(False, True), Attention(True, False)],
    "layer_norm": [Norm(centres=True)],
    "rms_norm": [Norm(centres=False)],
    "cross_entropy": [CrossEntropy()],
    "adamw": [AdamW()],
}

EQUAL_WEIGHTS = [f"length={length},values=zeros" for length in (15, 31, 47)]
DEGENERATE = {
    "attention": [
        *EQUAL_WEIGHTS,
        "values=constant_v",
        "values=zeros,dropout=0.9,seed=7",
        "batch=1,heads=1,length=1,keys=20001,depth=2,values=zeros",  # Subnormal in float16.
    ],
    "mha": ["length=15,values=zeros"],
}
# How many of the quick cases are tried, since a chain of operators has dozens of marks.
MOST = {"attention": 12, "mha": 2, "compositional_attention": 1}
HAVE_MARKS = [
    *BY_DOCSTRING,
    *("softmax", "linear", "linear_cross_entropy", "fp8_linear", "rotary", "swiglu", "dropout"),
    *("mha", "compositional_attention"),
]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("op", HAVE_MARKS)
def test_each_allowance_passes_alone(op, dtype):
    contract = registry.contract(op)
    cases = [case for case in generate(contract, dtype, "quick") if case.cost <= 30_000]
    cases = cases[:: math.ceil(len(cases) / MOST.get(op, 40))]
    cases += [Case.parse(f"{op}/{dtype}/{factors}") for factors in DEGENERATE.get(op, ())]
    for case in cases:
        for kernel in (contract, *BY_DOCSTRING.get(op, ())):
            assert list(complaints(case, kernel)) == []


def test_a_rounding_that_is_not_allowed_is_noticed():
    class RoundsItsMean(Norm):
        def steps(self, xp, x, weight, eps):
            x = x - xp.stored(x.mean(-1, keepdims=True))
            spread = np.sqrt((x * x).mean(-1, keepdims=True) + eps)
            return x / spread, spread, 1

    found = complaints(Case.parse("layer_norm/float16/values=offset"), RoundsItsMean(centres=True))
    assert {bool(marks) for _, marks, *_ in found} == {True}


def test_a_relaxed_kernel_may_be_off_by_one_subnormal():
    def softmax(x):
        powers = np.exp(x.astype(float) - x.max(-1, keepdims=True))
        return (powers / powers.sum(-1, keepdims=True)).astype(x.dtype)

    def backward(cotangent, result, x):
        product = result * cotangent
        total = product.astype(np.float32).sum(-1, keepdims=True).astype(x.dtype)
        return {"x": product - result * total}

    cases = [f"softmax/float16/rows=2,width=1100,values=rising@{seed}" for seed in range(4)]
    report = check("softmax", softmax, backward=backward, precision="relaxed", cases=cases)
    assert [result.status for result in report.results] == ["passed"] * 4


def test_a_relaxed_kernel_may_round_a_sum_with_zero():
    def spread(x, eps):
        return np.sqrt((x * x).mean(-1, keepdims=True) + x.dtype.type(eps))

    def rms_norm(x, eps):
        return x / spread(x, eps)

    def backward(cotangent, result, x, eps):
        along = (cotangent * result).mean(-1, keepdims=True)
        return {"x": (cotangent - result * along) / spread(x, eps)}

    cases = ["rms_norm/float16/values=zeros"]
    report = check("rms_norm", rms_norm, backward=backward, precision="relaxed", cases=cases)
    assert [result.status for result in report.results] == ["passed"]

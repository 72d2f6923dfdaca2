from collections.abc import Callable
from typing import Any

import numpy as np

from opspec._adapters.numpy import NUMPY
from opspec._base.trees import Arguments
from opspec._contracts.primitives import ReferenceNamespace
from opspec.ops.route import CONTRACT, best, merits, probabilities, ratings
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, around, option, size
from opspec_conformance._judge.prepared_case import InputKind, Outputs
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values

OPTIONS = ("k", "score", "groups", "keep_groups", "normalize", "scale")
PATTERNS = ("near", "zeros", "low", "huge", "-inf", "nan")
BIAS_MEANS = {"negative": -2, "far_below": -3e4, "far_above": 3e4}
"""The far ones pass a finite stand-in for an infinity."""
GROUPED = {"groups": 4, "keep_groups": 2}
DEEPSEEK = {"score": "sigmoid", "bias": "float32", "scale": 2.5}
_PLAIN = ReferenceNamespace(NUMPY)
_TINY_SUM = 1e-12  # Above this, 1e-20 more is lost in float32.


def valid(c: Choice) -> bool:
    width, rest = divmod(c["experts"], max(c["groups"], 1))
    fits = 1 <= c["keep_groups"] <= c["groups"] and 1 <= c["k"] <= width * c["keep_groups"]
    # A bias could choose only experts whose probability is 0.
    may_vanish = c["values"] in ("huge", "-inf") and c["bias"] is not None and c["normalize"]
    is_open = may_vanish or (c["values"] == "nan" and c["gradients"] != "off")
    return fits and rest == 0 and (c["groups"] == 1 or width >= 2) and not is_open


def build(c: Choice, draw: Draw) -> Arguments:
    shape = (c["tokens"], c["experts"])
    logits = draw.normal(shape, 1.5)
    is_spared = np.arange(shape[1]) == draw.rng.integers(shape[1], size=(shape[0], 1))
    match c["values"]:
        case "ties":
            logits = np.round(logits)
        case "near":
            logits = np.round(logits) + draw.rng.integers(3, size=shape) * 2.0**-23
        case "zeros":
            logits = logits * 0
        case "low":  # A sigmoid is about 1e-20.
            logits = logits - 48
        case "huge":
            logits = np.where(is_spared, abs(logits), logits) * 200
        case "-inf":
            logits = np.where(draw.placed(draw.chance(shape, 0.6)) & ~is_spared, -np.inf, logits)
        case "nan":
            logits = draw.inject(logits, np.nan)
    usual = 0.3 if c["score"] == "sigmoid" else 1 / shape[1]
    bias = draw.normal(shape[1:], usual, BIAS_MEANS.get(c["bias"], 0))
    if c["values"] in ("ties", "near"):
        bias = np.round(bias / usual) * usual
    stored = draw.stored(bias, None if c["bias"] == "normal" else "float32")
    options = {name: c[name] for name in OPTIONS}
    return {"logits": draw.stored(logits), "bias": c["bias"] and stored, **options}


# The kernel's choices


def choices(a: Arguments, got: Outputs) -> Outputs:
    experts = got["experts"].clip(0, a["logits"].shape[1] - 1)
    if a["keep_groups"] == a["groups"]:
        return {"experts": experts}
    return {"experts": experts, "groups": likeliest_groups(a, experts)}


def likeliest_groups(a: Arguments, experts: Values) -> Values:
    """The kept groups under which `experts` is nearest to right. A kernel does not report them.

    Those that it took an expert from are among them. Another would do harm if its best expert beat
    a chosen one, so each bound on that harm is tried, with the best rated groups within it.
    """
    bias = None if a["bias"] is None else a["bias"].astype(np.float64)
    p = probabilities(_PLAIN, a["logits"].astype(np.float64), a["score"])
    c, groups, keep = merits(_PLAIN, p, bias).clip(None, 1e300), a["groups"], a["keep_groups"]
    runs = c.reshape(len(c), groups, c.shape[1] // groups)
    rating = ratings(_PLAIN, runs)[:, None]
    is_used = (experts[..., None] // runs.shape[2] == np.arange(groups)).any(1)
    weakest = np.take_along_axis(c, experts, 1).min(1, keepdims=True)
    harm = np.where(is_used, 0, (runs.max(2) - weakest).clip(0))
    # From here on the axes are the token, the bound, and the group.
    tier = np.where(is_used[:, None], 0, np.where(harm[:, None] <= harm[..., None], 1, 2))
    order = np.lexsort((np.broadcast_to(-rating, tier.shape), tier))
    rated, harms = (np.take_along_axis(each, order, 2) for each in (rating, harm[:, None]))
    overtaken = rated[..., keep:].max(2) - rated[..., :keep].min(2)
    least = np.maximum(overtaken / 2, harms[..., :keep].max(2)).argmin(1)
    return order[np.arange(len(c)), least, :keep]


def has_tiny_sum(inputs: Inputs) -> bool:
    a = inputs.arguments
    wide = {name: x.astype(np.float64) for name, x in a.items() if isinstance(x, np.ndarray)}
    with np.errstate(all="ignore"):
        weights, _ = CONTRACT.reference(_PLAIN, **a | wide | {"normalize": False, "scale": 1})
    return a["normalize"] and bool(np.any(weights.sum(1) < _TINY_SUM))


# Correct kernels


def by_rounds(values: Values, count: int) -> Values:
    """Takes a maximum `count` times, the last of equal ones first. The result is in index order."""
    is_free = np.ones(values.shape, bool)
    for _ in range(count):
        peak = np.max(values, 1, keepdims=True, initial=-np.inf, where=is_free)
        is_peak = is_free & ((values == peak) | np.isnan(values))
        is_free[np.arange(len(values)), -1 - is_peak[:, ::-1].argmax(1)] = False
    return np.nonzero(~is_free)[1].reshape(len(values), count)


def in_logarithms(
    xp: Any,
    logits: Values,
    k: int,
    score: str,
    bias: Any,
    groups: int,
    keep_groups: int,
    **how: Any,
) -> tuple[Values, Values]:
    """It ranks the logits themselves where it can, and normalises only the chosen ones."""
    logs = logits - logits.max(1, keepdims=True)
    logs = logs - np.log(np.exp(logs).sum(1, keepdims=True))
    logs = -np.logaddexp(0, -logits) if score == "sigmoid" else logs
    c = logits if bias is None and groups == 1 else np.exp(logs) + (0 if bias is None else bias)
    if groups > 1:
        runs = c.reshape(len(c), groups, c.shape[1] // groups)
        kept = by_rounds(np.partition(runs, -2)[..., -2:].sum(2), keep_groups)
        is_kept = (kept[..., None] == np.arange(c.shape[1]) // runs.shape[2]).any(1)
        c = np.where(is_kept, c, -np.inf)
    experts = by_rounds(c, k)
    chosen = np.take_along_axis(logs, experts, 1)
    if not how["normalize"]:
        return np.exp(chosen) * how["scale"], experts
    powers = np.exp(chosen - chosen.max(1, keepdims=True))
    return powers * (how["scale"] / powers.sum(1, keepdims=True)), experts


def from_weights(xp: Any, cotangents: Any, logits: Values, **a: Any) -> Arguments:
    """With `normalize`, an expert that is not chosen gets exactly zero."""
    unscaled: Arguments = a | {"scale": 1}
    weights, experts = in_logarithms(xp, logits, **unscaled)
    dlogs = cotangents[0] * a["scale"] * weights
    total, dlogits = dlogs.sum(1, keepdims=True), np.zeros_like(logits)
    np.put_along_axis(dlogits, experts, dlogs - weights * total * a["normalize"], 1)
    if a["score"] == "sigmoid":
        return {"logits": dlogits / (1 + np.exp(logits))}
    return {"logits": dlogits - (not a["normalize"]) * total * probabilities(xp, logits, "softmax")}


# Faults


def variant(
    rate: Callable[[Values], Values] = lambda runs: ratings(_PLAIN, runs),
    excluded: float = -np.inf,
    weigh: Callable[[Values, Any], Values] = lambda p, bias: p,
    extra: float = 0.0,
) -> Any:
    """The reference with other steps. `extra` is added to the divisor."""

    def forward(xp: Any, logits: Values, bias: Any, groups: int, **a: Any) -> tuple[Values, Values]:
        p = probabilities(xp, logits, a["score"])
        c = merits(xp, p, bias)
        if groups > 1:
            runs = c.reshape(len(c), groups, c.shape[1] // groups)
            kept = best(xp, "groups", rate(runs), a["keep_groups"])
            is_kept = (kept[..., None] == np.arange(groups)).any(1)
            c = np.where(is_kept[..., None], runs, excluded).reshape(c.shape)
        experts = best(xp, "experts", c, a["k"])
        weights = np.take_along_axis(weigh(p, bias), experts, 1)
        total = weights.sum(1, keepdims=True) + extra if a["normalize"] else 1
        return weights / total * a["scale"], experts

    return forward


def bias_on_logits(xp: Any, logits: Values, bias: Any, **options: Any) -> Any:
    return CONTRACT.reference(xp, logits if bias is None else logits + bias, **options)


def first_of_equals(xp: Any, x: Values, descending: bool) -> Values:
    """It sorts the values, and then looks up where each one is."""
    order = xp.argsort(x, descending=descending)
    ranked, places = np.take_along_axis(x, order, -1), np.arange(x.shape[-1])
    firsts = np.maximum.accumulate(places * (ranked != np.roll(ranked, 1, -1)), -1)
    return np.take_along_axis(order, firsts, -1)


def with_fixed_divisor(xp: Any, cotangents: Any, logits: Values, **a: Any) -> Arguments:
    assert CONTRACT.gradient is not None
    plain = a | {"normalize": False}
    total = CONTRACT.reference(xp, logits, **plain | {"scale": 1})[0].sum(1, keepdims=True)
    dweights = cotangents[0] / total if a["normalize"] else cotangents[0]
    return CONTRACT.gradient(xp, (dweights, None), logits, **plain)


CORRECT = [
    ROUNDS_EVERY_STORE,
    PLAIN_LOOPS,
    TestKernel("in-logarithms", forward=in_logarithms, gradient=from_weights),
]
INPUT_KINDS = (
    InputKind(
        "tiny-sums",
        f"A token whose chosen probabilities sum to less than {_TINY_SUM}, with `normalize`.",
        occurs=has_tiny_sum,
    ),
)
FAULTS = [
    *faults.general_faults(CONTRACT, ["score", "bias", "normalize"]),
    *faults.REDUCTION_FAULTS,
    faults.dropped_in_backward(CONTRACT, "scale"),
    Fault(
        "option-dropped:groups",
        "`groups` is ignored: the experts come from all of them.",
        arguments=lambda a: a | {"keep_groups": a["groups"]},
        fixed={"groups": 1},
    ),
    Fault(
        "scale-misplaced:caller",
        "`scale` is not applied, as where a later step of the layer does that.",
        arguments=lambda a: a | {"scale": 1.0},
        fixed={"scale": 1.0},
        is_convention=True,
    ),
    Fault(
        "scale-misplaced:before-normalize",
        "`scale` has no effect beside `normalize`. It applies after the division.",
        arguments=lambda a: a | {"scale": 1.0} if a["normalize"] else a,
        is_convention=True,
    ),
    Fault(
        "group-rating:largest",
        "A group is rated by its largest member, as in DeepSeek-V2. Sum its two largest.",
        forward=variant(rate=lambda runs: runs.max(2)),
        is_convention=True,
    ),
    Fault(
        "group-rating:sum",
        "A group is rated by all its members. Sum its two largest.",
        forward=variant(rate=lambda runs: runs.sum(2)),
    ),
    Fault(
        "excluded-score-zero",
        "An excluded group's experts score 0, and so beat those with a negative bias. Use -inf.",
        forward=variant(excluded=0.0),
        is_convention=True,
    ),
    Fault(
        "divisor-guarded",
        "1e-20 is added to the divisor, as in DeepSeek-V3. If that is meant, leave tiny-sums open.",
        forward=variant(extra=1e-20),
        is_convention=True,
    ),
    Fault(
        "bias-misplaced:weights",
        "The weights include `bias`. It serves only the choice.",
        forward=variant(weigh=lambda p, bias: p if bias is None else p + bias),
    ),
    Fault(
        "bias-misplaced:logits",
        "`bias` is added to the logits. Add it to the probabilities, for the choice alone.",
        forward=bias_on_logits,
    ),
    Fault(
        "expert-repeated",
        "Where scores tie, one expert is chosen twice. Strike out each index once it is taken.",
        xp={"argsort": first_of_equals},
    ),
    Fault(
        "backward-term-wrong:divisor",
        "The backward pass takes the sum that `normalize` divides by for a constant.",
        gradient=with_fixed_divisor,
    ),
]
CASES = Cases(
    {
        "tokens": size(9, 1, 2, 33, alone=(0, 64, 65), longest=2**12),
        "experts": size(
            *(16, 2, 3, 8, 12, 60, 128), alone=(1, *around(32, 64), 160, 384, 512), longest=2**10
        ),
        "k": size(2, 1, 3, 8, alone=(4, 6, 10, 16), longest=0),
        "values": option("normal", "ties", alone=PATTERNS),
        "score": option("softmax", "sigmoid"),
        "bias": option(
            None,
            "normal",
            "float32",
            alone=[*BIAS_MEANS],
            crossed=("normal", "float32", "negative"),
        ),
        # The numbers of experts that are crossed with options are seldom multiples of it.
        "groups": option(1, 4, alone=(2, 8), crossed=()),
        "keep_groups": option(1, 2, alone=(3, 4), needs="groups", crossed=()),
        "normalize": option(True, False),
        "scale": option(1.0, 2.5, alone=(0.3, 16)),
    },
    build,
    cost=lambda c: c["tokens"] * (c["experts"] * (2 + c["k"] // 2) + c["groups"] ** 2),
    valid=valid,
    edges=[
        {"tokens": 0},
        GROUPED | {"tokens": 0},
        {"experts": 8, "k": 8},
        {"experts": 128, "k": 8, "normalize": False, "scale": 2.5},
        {"values": "ties"},
        *({"values": values} for values in PATTERNS),
        *(DEEPSEEK | GROUPED | {"values": values} for values in ("normal", "ties", "near", "nan")),
        GROUPED | {"values": "ties", "k": 1, "tokens": 33},
        GROUPED | {"bias": "negative"},
        GROUPED | {"bias": "negative", "score": "sigmoid", "k": 3},
        {"values": "low", "score": "sigmoid"},
        {"values": "low", "score": "sigmoid", "k": 3},
    ],
    large=[
        DEEPSEEK | {"tokens": 33, "experts": 256, "k": 8, "groups": 8, "keep_groups": 4},
        DEEPSEEK | {"tokens": 1, "experts": 256, "k": 8, "groups": 8, "keep_groups": 4},
        DEEPSEEK | GROUPED | {"tokens": 4099, "experts": 16, "k": 1},
        *(GROUPED | {"values": values, "k": 8} for values in ("zeros", "huge", "-inf")),
        *({"values": values, "score": "sigmoid"} for values in ("huge", "-inf")),
        {"experts": 512, "k": 10, "normalize": False},
        GROUPED | {"bias": "far_below", "score": "sigmoid"},
        {"bias": "far_above", "score": "sigmoid", "values": "nan", "gradients": "off"},
    ],
    shrinkable=("tokens",),
    faults=FAULTS,
    choices=choices,
)

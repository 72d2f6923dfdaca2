"""Attention's sinks: their cases, and their faults."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opspec import Contract
from opspec._base.trees import Arguments
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import option
from opspec_conformance._test_kernels.kernel import Fault
from opspec_conformance._tolerances.formats import Values

FACTOR = option(
    None, "normal", alone=("float32", "zeros", "high", "low", "-inf"), crossed=["normal"]
)


def drawn(kind: str | None, draw: Draw, heads: int, keys: int) -> Values | None:
    if kind is None:  # Cases from before there were sinks keep their data.
        return None
    # About as heavy as all the keys together, so that neither hides a mistake in the other.
    sinks = draw.normal((heads,), mean=math.log(keys + 1))
    every_other = np.arange(heads) % 2 == 0
    match kind:
        case "zeros":
            sinks = sinks * 0
        case "high" | "low" | "-inf":  # Each is beyond the range of exp.
            far = {"high": 120, "low": -120, "-inf": -math.inf}[kind]
            sinks = np.where(every_other, sinks + far, sinks)
    return draw.stored(sinks, "float32" if kind == "float32" else None)


def _sinks_as(change: Callable[[Values, Arguments], Any]) -> Callable[[Arguments], Arguments]:
    def changed(a: Arguments) -> Arguments:
        if a["sinks"] is None:
            return a
        return a | {"sinks": np.asarray(change(a["sinks"].astype(np.float32), a), np.float32)}

    return changed


def _scale(a: Arguments) -> float:
    depth = a["q"].shape[-1] if "q" in a else a["weights"].query.shape[1] // a["heads"]
    return float(depth**-0.5 if a["scale"] is None else a["scale"])


def _capped(sinks: Values, a: Arguments) -> Values:
    return sinks if a["softcap"] is None else a["softcap"] * np.tanh(sinks / a["softcap"])


def _of_key_head(sinks: Values, a: Arguments) -> Values:
    if "weights" in a:
        group = a["weights"].query.shape[1] // a["weights"].key.shape[1]
    else:
        group = len(sinks) // (a["k"].shape[1] if "k" in a else a["k_pages"].shape[2])
    return sinks[np.arange(len(sinks)) // group]


def faults(contract: Contract) -> Iterator[Fault]:
    def lse_without_sinks(xp: Any, **a: Any) -> Any:
        results = contract.reference(xp, **a)
        if a["sinks"] is None or not a["return_lse"]:
            return results
        return results[0], contract.reference(xp, **a | {"sinks": None})[1]

    yield Fault(
        "lse-without-sink",
        "`lse` leaves the sink out. It must be log(exp(sink) + sum(exp(s))).",
        forward=lse_without_sinks,
        is_convention=True,
    )
    yield Fault(
        "sink-zero",
        "Every sink is taken as 0, as in the off-by-one softmax. Use the values of `sinks`.",
        arguments=_sinks_as(lambda sinks, _: np.zeros_like(sinks)),
        is_convention=True,
    )
    yield Fault(
        "sink-scaled",
        "The sink is multiplied by `scale`, as the scores are. It must be used as it is.",
        arguments=_sinks_as(lambda sinks, a: sinks * _scale(a)),
    )
    yield Fault(
        "sink-capped",
        "The soft cap is applied to the sink too. It must be used as it is.",
        arguments=_sinks_as(_capped),
    )
    yield Fault(
        "sink-base-two",
        "The sink enters exp2 without the factor log2(e) that the scores have.",
        arguments=_sinks_as(lambda sinks, _: sinks * math.log(2)),
    )
    yield Fault(
        "sink-counted-twice",
        "The sink is counted twice, as when each split of the keys adds it. Add it to one only.",
        arguments=_sinks_as(lambda sinks, _: sinks + math.log(2)),
    )
    yield Fault(
        "sink-of-key-head",
        "`sinks` is indexed by the key head. There is one for each query head.",
        arguments=_sinks_as(_of_key_head),
    )


MISSED_IN_BACKWARD = Fault(
    "option-dropped:sinks-in-backward",
    "The backward pass rebuilds the weights without the sink. Save an `lse` that includes it.",
    backward_arguments=lambda a: a | {"sinks": None},
)

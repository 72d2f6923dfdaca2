"""Running mutants on cases: through the suite, and beside the original."""

import math
import random
import resource
import signal
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from mutants import Mutant

from opspec import Contract
from opspec._base.trees import map_arrays
from opspec._contracts.contract import pack_results
from opspec._contracts.primitives import ReferenceNamespace
from opspec._dispatch import registry
from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.generation import generate
from opspec_conformance._judge.judge import judge
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._test_kernels.kernel import TestKernel
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, TESTED_DTYPES, Values

CRASHES = ("raised", "type", "shape", "dtype")
LARGEST_COMPARED = 200_000
CASES_FOR_HARMLESS = 200
"""A mutant whose verdict says that no case can reject it gets only so many."""
MOST_BYTES = 4 * 2**30


class Kill(NamedTuple):
    case: str
    by_value: bool
    """False if it raised, did not end, or returned the wrong shape: any test would see that."""


class Difference(NamedTuple):
    size: float
    """The largest in any output, over that output's largest magnitude if it passes 1."""
    case: str


def kills(
    contract: Contract, mutants: Sequence[Mutant], harmless: Collection[Mutant] = ()
) -> dict[Mutant, Kill]:
    """The first case of the default level that each mutant fails."""
    found: dict[Mutant, Kill] = {}
    spared: set[Mutant] = set()
    for count, case in enumerate(_cheap_first(contract, "standard", seed=0)):
        if count == CASES_FOR_HARMLESS:
            spared.update(harmless)
        if not (alive := [m for m in mutants if m not in found and m not in spared]):
            break
        prepared = case.prepared()
        for mutant, size in _differing(case, prepared.inputs, alive, "float32"):
            if size is None and mutant in harmless:  # Wasteful, as with huge tiles, but right.
                spared.add(mutant)
            elif size is None:
                found[mutant] = Kill(case.id, by_value=False)
            elif findings := judge(_kernel(case, mutant), prepared, only_once=True).findings:
                found[mutant] = Kill(case.id, findings[0].rule not in CRASHES)
    return found


def differences(
    contract: Contract, mutants: Sequence[Mutant], most_cases: int
) -> dict[Mutant, Difference]:
    """How far each mutant strays in float64, on other cases and data. No tolerance takes part."""
    found: dict[Mutant, Difference] = {}
    for case in _cheap_first(contract, "full", seed=1)[:most_cases] if mutants else ():
        if case.dtype == "float32" and case.cost <= LARGEST_COMPARED and not case.is_huge:
            for mutant, size in _differing(case, case.build(), mutants, "float64"):
                if size is None:
                    mutants = [other for other in mutants if other is not mutant]
                elif mutant not in found or size > found[mutant].size:
                    found[mutant] = Difference(size, case.id)
    return found


def _cheap_first(contract: Contract, level: str, seed: int) -> list[Case]:
    """Otherwise shuffled, since neighbouring cases kill the same mutants."""
    cases = [case for dtype in TESTED_DTYPES for case in generate(contract, dtype, level, seed)]
    random.Random(0).shuffle(cases)
    return sorted(cases, key=lambda case: (case.cost > 20_000, case.dtype != "float32"))


@contextmanager
def _running(mutant: Mutant, case: Case) -> Iterator[None]:
    """It raises if the mutant takes far more time or memory than any reference would."""

    def stop(*_: Any) -> None:
        raise TimeoutError("the mutant does not end")

    signal.signal(signal.SIGPROF, stop)
    with _limited_memory(), mutant.applied():
        signal.setitimer(signal.ITIMER_PROF, 1 + case.cost / 20_000)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


@contextmanager
def _limited_memory() -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux" and before[0] == resource.RLIM_INFINITY:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + MOST_BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def _kernel(case: Case, mutant: Mutant) -> BoundKernel:
    def mutated(function: Callable[..., Any]) -> Callable[..., Any]:
        return _running(mutant, case)(function)

    contract = case.contract
    gradient = contract.gradient and mutated(contract.gradient)
    mutant_kernel = TestKernel("mutant", forward=mutated(contract.reference), gradient=gradient)
    return registry.bind(mutant_kernel.kernel(contract), "mutation")


def _differing(
    case: Case, inputs: Inputs, mutants: Sequence[Mutant], dtype: str
) -> Iterator[tuple[Mutant, float | None]]:
    """The mutants whose outputs are not the original's, bit for bit. Only they need judging.

    Each comes with its distance, or with `None` if it ran out of time or memory.
    """
    run = _runner(inputs, dtype)
    original, lines = _traced(run)
    for mutant in mutants:
        if mutant.lines and mutant.lines.isdisjoint(lines):
            continue
        try:
            with _running(mutant, case):
                pairs = list(zip(run(), original, strict=True))
            sizes = [_distance(got, wanted) for got, wanted in pairs if not _same(got, wanted)]
        except (MemoryError, TimeoutError):
            yield mutant, None
            continue
        except Exception:
            sizes = [math.inf]
        if sizes:
            yield mutant, max(sizes)


def _runner(inputs: Inputs, dtype: str) -> Callable[[], list[Values]]:
    def widen(_: str, x: Values) -> Values:
        return x.astype(dtype) if x.dtype.name in FLOAT_FORMATS else x

    contract, xp = inputs.contract, ReferenceNamespace(registry.framework("numpy"))
    arguments = map_arrays(widen, inputs.arguments)
    if contract.is_random(arguments) and arguments["seed"] is None:
        arguments["seed"] = 0
    cotangent = pack_results(dict.fromkeys(inputs.results) | map_arrays(widen, inputs.cotangents))

    @np.errstate(all="ignore")
    def run() -> list[Values]:
        outputs = [contract.reference(xp, **arguments)]
        if contract.gradient and inputs.needs:
            gradients = contract.gradient(xp, cotangent, **arguments)
            outputs += [gradients[path] for path in inputs.needs]
        return _flattened(outputs)

    return run


def _flattened(tree: Any) -> list[Values]:
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in _flattened(branch)]
    return [np.asarray(tree)]


def _traced(run: Callable[[], list[Values]]) -> tuple[list[Values], set[tuple[str, int]]]:
    """What `run` returns, and the lines of opspec that it executes."""
    lines = set()

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return trace if frame.f_globals.get("__name__", "").startswith("opspec.") else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return run(), lines
    finally:
        sys.settrace(previous)


def _same(got: Values, wanted: Values) -> bool:
    return got.shape == wanted.shape and got.tobytes() == wanted.tobytes()


@np.errstate(all="ignore")
def _distance(got: Values, wanted: Values) -> float:
    if got.shape != wanted.shape:
        return math.inf
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    agrees = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)  # A true zero may hold only noise.
    gap = np.where(agrees, 0, np.abs(got - wanted)).max(initial=0)
    return math.inf if np.isnan(gap) else float(gap / scale)

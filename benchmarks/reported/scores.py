"""Running the suite on each reported fault, or on its twin."""

import importlib
import multiprocessing
import pkgutil
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from opspec._dispatch import registry
from opspec_conformance import Report, _declared, check
from opspec_conformance._declaration import Declaration

from .fault import Reported

SEEDS = range(5)
_AT_ONCE = 25


@cache
def collected() -> dict[str, Reported]:
    """By batch and name."""
    found: dict[str, Reported] = {}
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        batch = module.name.split(".")[2]
        if batch not in ("__main__", "fault", "scores"):
            own = vars(importlib.import_module(module.name)).values()
            found |= {f"{batch}/{each.name}": each for each in own if isinstance(each, Reported)}
    return found


def case_ids(fault: Reported, seed: int) -> list[str]:
    """The default level's, with the dtypes taking turns."""
    kernel = _declared.as_kernel(fault.build(True), Declaration(op=fault.op, framework="torch"))
    bound = registry.bind(kernel, "reported")
    every = _declared.cases_for(bound, fault.dtypes, "standard", seed)
    lists = ([case for case in every if case.dtype == dtype] for dtype in fault.dtypes)
    return [id for _, id in sorted((n, case.id) for cases in lists for n, case in enumerate(cases))]


def checked(fault: Reported, faulty: bool, **how: Any) -> Report:
    return check(fault.op, fault.build(faulty), framework="torch", dtypes=fault.dtypes, **how)


def tells_apart(fault: Reported, report: Report) -> bool:
    """A failure counts only if the twin passes that case."""
    failures = (result.case for result in report.failures)
    return any(not checked(fault, False, cases=[case]).failures for case in failures)


def is_caught(fault: Reported, seed: int) -> bool:
    """A few cases at a time, to stop soon after the first failure."""
    ids = case_ids(fault, seed)
    parts = (ids[start : start + _AT_ONCE] for start in range(0, len(ids), _AT_ONCE))
    return any(tells_apart(fault, checked(fault, True, cases=part)) for part in parts)


def missed_seeds(fault: Reported) -> list[int]:
    return [seed for seed in SEEDS if not is_caught(fault, seed)]


def problem(mode: str, name: str) -> str | None:
    torch.set_num_threads(1)
    fault = collected()[name]
    if mode == "shows":
        is_shown = fault.shows(fault.build(True)) and not fault.shows(fault.build(False))
        return None if is_shown else "its own input does not tell the two apart"
    if mode == "twins":
        seed = SEEDS[list(collected()).index(name) % len(SEEDS)]
        report = checked(fault, False, seed=seed)
        return None if report.ok else f"{report.summary()} {report.failures[0].case}"
    missed = missed_seeds(fault)
    if mode == "search":  # Once, since each takes a minute.
        plain = [f"{fault.op}/{dtype}/plain" for dtype in fault.dtypes]
        searched = partial(checked, fault, True, cases=plain, search=60)
        missed = [seed for seed in missed[:1] if not tells_apart(fault, searched(seed=seed))]
    return f"missed on seeds {missed}" if missed else None


def lines(mode: str, names: list[str], jobs: int) -> Iterator[str]:
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        right = 0
        for name, found in zip(names, pool.map(partial(problem, mode), names), strict=True):
            right += found is None
            yield from [f"{name}: {found}"] if found else []
    yield f"{right} of {len(names)} come out rightly."

"""The timing loop of all the benchmarks."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

_Name = TypeVar("_Name")


class Ratio(NamedTuple):
    """Quartiles, over the rounds, of a peer's time over ours."""

    low: float
    median: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f} | {self.low:.2f} to {self.high:.2f}"


def seconds(step: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    step()
    return clock() - start


def time_rounds(
    implementations: Mapping[_Name, Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[_Name, list[float]]:
    """Each implementation's milliseconds in each round.

    All run in every round and take turns at going first, so a change in load falls on them alike.
    """
    names = list(implementations)
    times: dict[_Name, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(1e3 * seconds(implementations[name], clock))
    return times


def ratio(ours: Sequence[float], *peers: Sequence[float]) -> Ratio:
    """The ratio to the peer with the lowest median time."""
    peer = min(peers, key=statistics.median)
    ratios = [theirs / own for theirs, own in zip(peer, ours, strict=True)]
    return Ratio(*statistics.quantiles(ratios, n=4, method="inclusive"))

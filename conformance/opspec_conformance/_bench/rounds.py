"""The timing loop that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class Ratio(NamedTuple):
    """Quartiles, over the rounds, of a peer's time over ours."""

    low: float
    median: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f} | {self.low:.2f} to {self.high:.2f}"


def time_rounds(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Each contender's milliseconds in each round.

    All run in every round and take turns at going first, so a change in load falls on them alike.
    """
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            start = clock()
            contenders[name]()
            times[name].append(1e3 * (clock() - start))
    return times


def ratio(ours: Sequence[float], *peers: Sequence[float]) -> Ratio:
    """Against the peer with the best median."""
    peer = min(peers, key=statistics.median)
    ratios = [theirs / own for theirs, own in zip(peer, ours, strict=True)]
    return Ratio(*statistics.quantiles(ratios, n=4, method="inclusive"))

"""The fallback of attention on a paged cache, where long sequences lie beside short ones."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opspec._base.trees import Arguments
from opspec._contracts.contract import EveryOption
from opspec._contracts.reference import Reference
from opspec._kernels.kernel import Kernel

QUERIES = {
    "opspec.ops.paged_attention": ("q",),
    "opspec.ops.latent_attention": ("q_latent", "q_rotary"),
}
"""The arrays that have a row for each token, by the module of the reference."""

_FEW_SLOTS = 2**13  # So little padding costs less than another call.


def with_little_padding(kernel: Kernel, reference: Reference) -> Kernel:
    """`kernel`, which takes the sequences in runs of like length wherever it can read them.

    The reference pads each sequence to the longest, so one long one would multiply its memory.
    """
    contract, framework = reference.contract, reference.framework
    queries = QUERIES[contract.reference.__module__]

    def forward(*args: Any, **kwargs: EveryOption) -> Any:
        if framework.in_graph():
            return reference.forward(*args, **kwargs)
        a = contract.bind(args, kwargs)
        lengths, given = framework.peek(a["key_lengths"]), a["query_starts"]
        starts = None if given is None else framework.peek(given)
        if lengths is None or (starts is None and given is not None):
            return reference.forward(**a)
        starts = np.arange(len(lengths) + 1) if starts is None else starts.astype(np.int64)

        def part(first: int, end: int) -> Arguments:
            own = {name: a[name][int(starts[first]) : int(starts[end])] for name in queries}
            own |= {name: a[name][first:end] for name in ("page_table", "key_lengths")}
            own["query_starts"] = framework.from_numpy(starts[first : end + 1] - starts[first])
            return a | own

        runs = list(_runs(lengths, np.diff(starts), a.get("window")))
        if len(runs) < 2:
            return reference.forward(**a)
        found, xp = [reference.forward(**part(*run)) for run in runs], framework.namespace()
        if a["return_lse"]:
            return tuple(xp.concat(list(each), axis=0) for each in zip(*found, strict=True))
        return xp.concat(found, axis=0)

    return replace(kernel, function=forward)


def _runs(
    lengths: NDArray[Any], counts: NDArray[Any], window: tuple[int, int] | None
) -> Iterator[tuple[int, int]]:
    """Consecutive sequences, whose keys and scores padding at most doubles. Each has a query."""
    first = longest = members = keys = tokens = scores = 0
    for index, (length, count) in enumerate(zip(lengths.tolist(), counts.tolist(), strict=True)):
        if count == 0:  # It reads no key.
            continue
        reach = length if window is None else min(length, window[0] + count)
        members, tokens, longest = members + 1, tokens + count, max(longest, reach)
        keys, scores = keys + reach, scores + count * reach
        is_wasteful = members * longest > 2 * keys or tokens * longest > 2 * scores
        if is_wasteful and tokens * longest > _FEW_SLOTS:
            yield first, index
            first, longest, members, keys = index, reach, 1, reach
            tokens, scores = count, count * reach
    yield first, len(lengths)

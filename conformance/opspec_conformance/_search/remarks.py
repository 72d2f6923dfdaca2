"""What a report says of a search."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from opspec_conformance._diagnosis.causes import Cause
from opspec_conformance._search.search import Search
from opspec_conformance._search.shrinking import Shrunk
from opspec_conformance._search.terrain import Point

_MOST_REMARKS = 2


def summary(searches: Sequence[Search[Point]], seconds: float) -> str:
    judged, refused = (sum(getattr(s, name) for s in searches) for name in ("judged", "refused"))
    said = f"The search judged {judged:,} more cases, with {seconds:g} s to do so."
    said += f" It could not make or judge {refused:,} others." if refused else ""
    if any(search.has_left_out for search in searches):
        said += " It left out those that have all that a known failure needs."
    closest = filter(None, (search.closest for search in searches))
    if result := max(closest, key=lambda result: result.share or 0, default=None):
        said += f" The closest pass used {result.share:.0%} of its tolerance: {result.case}"
    return said


def with_remarks(causes: Iterable[Cause], search: Search[Point]) -> list[Cause]:
    """Each with where its failures begin, and their smallest case."""

    def remarked(cause: Cause) -> Cause:
        own = [_remark(shrunk) for shrunk in search.found if shrunk.point.id in cause.cases]
        return replace(cause, remarks=(*own[:_MOST_REMARKS], *cause.remarks))

    return list(map(remarked, causes))


def _remark(shrunk: Shrunk[Point]) -> str:
    if not shrunk.is_finished:
        return f"Time ran out while the search was shrinking this, at {shrunk.point.id}"
    edges = " and ".join(map(str, shrunk.edges))
    lead = f"It fails {edges}. The" if edges else "The"
    return f"{lead} search shrank it to {shrunk.point.id}"

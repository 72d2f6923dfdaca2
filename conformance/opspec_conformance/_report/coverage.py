"""Whether a run judged enough of each kernel for the absence of failures to mean anything."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from opspec_conformance._results import AGAINST, Result, by_subject


class Promise(NamedTuple):
    """What a kernel's own `declare` spells out. It may not decline all the cases of any of it."""

    dtypes: Sequence[str] = ()
    gradients: bool = False


Promises = Mapping[tuple[str, str, str, str], Promise]


def any_judged(results: Sequence[Result]) -> bool:
    """A trivial pass counts only if it is all that was asked for, as in a replay."""
    judged = [result for result in results if result.status not in ("declined", "unjudged")]
    return any(not result.is_trivial for result in judged) or 0 < len(judged) == len(results)


def shortfalls(results: Sequence[Result], promises: Promises) -> Iterator[str]:
    """A sentence for each thing that had to be judged, and was not. These fail the run."""
    for subject, own in by_subject(results).items():
        first, promise = own[0], promises.get(subject, Promise())
        # Dispatch has others to turn to, so an installed kernel may decline every case.
        is_named = first.case.startswith(AGAINST) or ".py:" in first.backend
        if not any_judged(own):
            if is_named or any(result.status == "unjudged" for result in own):
                yield f"No value of {first.kernel} was judged{_reason(own)}"
            continue
        for dtype, alike in _unjudged_dtypes(own).items():
            if dtype in promise.dtypes:
                yield f"{first.kernel} declares {dtype}, and none was judged{_reason(alike)}"
        partial = [result for result in own if result.is_partial]
        if promise.gradients and partial and not any(result.gradients for result in own):
            yield f"{first.kernel} declares gradients, and none was judged{_reason(partial)}"


def declined_dtypes(results: Sequence[Result], promises: Promises) -> Iterator[str]:
    """For the kernels that a user has named, each dtype that is excused by declining it."""
    for subject, own in by_subject(results).items():
        for dtype, alike in _unjudged_dtypes(own).items() if subject in promises else ():
            if any_judged(own) and dtype not in promises[subject].dtypes:
                yield f"{own[0].kernel} in {dtype}{_reason(alike)}"


def _unjudged_dtypes(results: Sequence[Result]) -> dict[str, list[Result]]:
    by_dtype = defaultdict(list)
    for result in results:
        by_dtype[result.dtype].append(result)
    return {dtype: own for dtype, own in by_dtype.items() if not any_judged(own)}


def _reason(results: Sequence[Result]) -> str:
    notes = Counter(result.note for result in results if result.note)
    return f": {notes.most_common(1)[0][0].rstrip('.')}." if notes else "."

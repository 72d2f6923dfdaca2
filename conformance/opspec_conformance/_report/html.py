"""The compact data from which the script of an HTML report draws the results."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from opspec_conformance._diagnosis.causes import Cause, causes_by_failure
from opspec_conformance._report import text
from opspec_conformance._results import Result


def page_data(
    results: Sequence[Result], causes: Sequence[Cause], replay: Callable[[Result], str]
) -> dict[str, Any]:
    subjects: dict[tuple[str, ...], int] = {}
    cause_of = causes_by_failure(causes)

    def row(result: Result) -> list[Any]:
        subject = subjects.setdefault(result.subject, len(subjects))
        share = None if result.share is None else float(f"{min(result.share, 1e9):.2g}")
        fields = [subject, result.dtype, result.case, result.status, share]
        if not result.findings:
            return [*fields, text.printable(result.note or "")]
        own = cause_of.get((result.subject, result.case), [])
        return [*fields, _evidence(result), text.printable(replay(result)), own]

    return {
        "rows": [row(result) for result in results],  # This also numbers the subjects.
        "subjects": [list(map(text.printable, subject)) for subject in subjects],
        "causes": [
            {
                "title": text.title(cause),
                "diagnosis": list(map(text.printable, text.diagnosis(cause))),
                "smallest": cause.smallest.case,
                "evidence": _evidence(cause.smallest),
                "worst": cause.worst and [cause.worst.case, _evidence(cause.worst)],
                "replay": text.printable(replay(cause.smallest)),
                "heat": cause.heat and asdict(cause.heat),
            }
            for cause in causes
        ],
    }


def _evidence(result: Result) -> str:
    lines = "\n".join(text.evidence(result)).split("\n")
    return "\n".join(line.removeprefix("    ") for line in lines)

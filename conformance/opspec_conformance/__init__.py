"""The conformance suite: does a kernel compute what its contract, or its reference, says?"""

from opspec_conformance._against.check import check_against
from opspec_conformance._check import assert_conforms, check
from opspec_conformance._declaration import declare
from opspec_conformance._inspection import CaseData, load_case
from opspec_conformance._report.report import Report
from opspec_conformance._results import Result
from opspec_conformance._runs.comparison import Comparison, compare_runs
from opspec_conformance._runs.record import Run

__all__ = [
    "CaseData",
    "Comparison",
    "Report",
    "Result",
    "Run",
    "assert_conforms",
    "check",
    "check_against",
    "compare_runs",
    "declare",
    "load_case",
]

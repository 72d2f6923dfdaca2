"""The conformance suite: does a kernel compute what its operator's contract says?"""

from opspec_conformance._check import assert_conforms, check
from opspec_conformance._report import Report
from opspec_conformance._results import Result

__all__ = ["Report", "Result", "assert_conforms", "check"]

"""Conformance cases for an operator of your own.

Give the `Contract` a `Cases` as `cases`, or the name of a module whose `CASES` is one.
"""

from opspec_conformance._cases.cases import Cases, fault
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import option, size
from opspec_conformance._judge.prepared_case import Violation
from opspec_conformance._tolerances.mask_statistics import Mask

__all__ = ["Cases", "Draw", "Mask", "Violation", "fault", "option", "size"]

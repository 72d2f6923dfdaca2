"""Conformance cases for an operator of your own.

Give the `Contract` the name of a module as `cases`, and set that module's `CASES` to a `Cases`.
"""

from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import option, size
from opspec_conformance._cases.suite import Cases

__all__ = ["Cases", "Draw", "option", "size"]

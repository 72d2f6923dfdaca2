"""Conformance cases for an operator of your own.

Give the `Contract` the name of a module as `cases`, and set that module's `CASES` to a `Cases`.
"""

from opspec_conformance._draw import Draw
from opspec_conformance._outside import Cases
from opspec_conformance._space import option, size

__all__ = ["Cases", "Draw", "option", "size"]

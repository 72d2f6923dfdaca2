"""What a contract is written with. The contracts themselves are in `opspec.ops`."""

from opspec._base.call import ArrayInfo, Call
from opspec._base.trees import Array
from opspec._contracts import validation as check
from opspec._contracts.contract import Contract, like_input
from opspec._contracts.primitives import Namespace

__all__ = ["Array", "ArrayInfo", "Call", "Contract", "Namespace", "check", "like_input"]

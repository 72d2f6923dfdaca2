"""`docs/reference/contracts.md`: every contract."""

import textwrap

from opspec._dispatch import registry
from opspec_conformance._report.text import signature

HEADER = """\
# Operator reference

Written by `make generated` from the contracts. `opspec show OP` prints the same, with the factors
of the operator's cases. [Using the operators](../guides/operators.md) has the
conventions that they share.
"""


def page() -> str:
    contracts = [c for c in registry.contracts().values() if c.cases is None]
    links = " · ".join(f"[{contract.name}](#{contract.name})" for contract in contracts)
    sections = (
        f"## {contract.name}\n\n```\n{signature(contract)}\n```\n\n{contract.doc}\n"
        for contract in contracts
    )
    return "\n".join([HEADER, textwrap.fill(links, 100) + "\n", *sections])

"""The references against libraries that the tests do not install."""

from typing import Any


def relative_error(got: Any, expected: Any) -> str:
    """As a share of the largest value."""
    return f"{float(abs(got - expected).max() / abs(expected).max()):.1e}"

"""Validation of the options that layers and recipes are made from."""

from collections.abc import Iterable, Mapping
from typing import Any

from opspec._base.call import Call
from opspec._base.suggestions import nearest


def as_call(owner: str, options: Any) -> Call:
    """A dataclass's fields, in the form that `opspec._checks` takes."""
    return Call(owner, vars(options))


def check_keys(owner: str, given: Mapping[str, Any], known: Iterable[str]) -> None:
    known = list(known)
    for key in given:
        if key not in known:
            raise TypeError(f"{owner}: {nearest('option', key, known)}")

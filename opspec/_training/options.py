"""Validation of the options that layers are made from."""

from collections.abc import Iterable, Mapping
from typing import Any

from opspec._base.suggestions import nearest


def check_keys(owner: str, given: Mapping[str, Any], known: Iterable[str]) -> None:
    known = list(known)
    for key in given:
        if key not in known:
            raise TypeError(f"{owner}: {nearest('option', key, known)}")

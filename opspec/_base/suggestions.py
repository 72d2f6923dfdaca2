"""Messages about names that match nothing."""

from collections.abc import Iterable


def nearest(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that no `kind` is called `name`, and which ones are."""
    import difflib  # Only an error pays for it.

    choices = sorted(known)
    close = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"unknown {kind} {name!r}.{guess} Choose from: {', '.join(choices)}."

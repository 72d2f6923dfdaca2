"""Write the files that are derived from the code. With --check, fail if one is out of date."""

import difflib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import signatures
import surface
import tables

ROOT = Path(__file__).parent.parent
FILES: dict[Path, Callable[[], str]] = {
    signatures.STUB: signatures.stub,
    **{page: partial(tables.filled, page) for page in tables.pages()},
    ROOT / "tests/public_api.txt": surface.listing,
}


def main(check: bool) -> None:
    for path, make in FILES.items():
        text = make()
        if not check:
            path.write_text(text, encoding="utf-8")
        elif (stored := path.read_text(encoding="utf-8")) != text:
            changes = difflib.unified_diff(stored.splitlines(), text.splitlines(), n=0, lineterm="")
            sys.exit(
                "\n".join(
                    [*changes, f"If this change to {path.name} is meant, run `make generated`."]
                )
            )


if __name__ == "__main__":
    main("--check" in sys.argv)

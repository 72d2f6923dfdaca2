"""Only the conformance suite imports this."""

from typing import Any

from opspec_conformance.cases import Cases, Draw, option, size


def build(choice: dict[str, Any], draw: Draw) -> dict[str, Any]:
    x = draw.normal((choice["rows"], choice["width"]), spread=choice["spread"])
    return {"x": draw.stored(x), "beta": choice["beta"]}


CASES = Cases(
    {
        "rows": size(5, 0, 1),
        "width": size(37, 1, 15, 16, 17, 129),
        "spread": option(1.0, 0.0, 20.0, 1000.0),
        # A factor that is named after an option starts with that option's default.
        "beta": option(1.0, 0.3, 10.0),
    },
    build,
    edges=[{"spread": 1000.0}, {"beta": 0.3}],
)

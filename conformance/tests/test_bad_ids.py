"""Any text is a case that can be built, or gets a short refusal that names the factor."""

import random

import pytest

from opspec._dispatch import registry
from opspec_conformance import check
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.suite import suite_for

ODD_VALUES = [
    *("0", "-1", "7", "1.5", "1e300", "1e999", "nan", "-inf", "", "none", "true", "\u0663", "é"),
    *("1..2", "1.5..2", "-1..0", "1..2..3", "..", "1..1e999", f"1..{10**30}"),
    *map(str, (10**10, -(10**10), 2**63, 10**30, 10**400)),
]


@pytest.mark.parametrize("op", registry.contracts())
def test_odd_values_are_built_or_refused(op):
    rng, names = random.Random(op), list(suite_for(registry.contract(op)).space.factors)
    for _ in range(150):
        given = {name: rng.choice(ODD_VALUES) for name in rng.sample(names, rng.choice([1, 1, 2]))}
        factors = ",".join(f"{name}={value}" for name, value in given.items())
        try:
            Case.parse(f"{op}/float32/{factors}").build()
        except ValueError as error:
            message = str(error)
        else:
            continue
        assert any(name in message for name in given), factors
        assert "Use " in message or "Change " in message, factors
        assert len(message) < 600, factors


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer_norm/float32/rows=0,width=10000000000", "width cannot be 10000000000 .* smaller"),
        ("linear/float32/rows=60000000,inner=0,columns=0", "smaller sizes than rows=60000000"),
        ("compositional_attention/float32/depth=60000000", "smaller sizes than depth=60000000"),
        ("attention/float32/window=1.5..2", r"window cannot be \(1.5, 2\) .* an integer for each"),
        ("attention/float32/kv_heads=0", "Change kv_heads=0"),
        ("softmax/float32/rank=99,width=3", "Change rank=99[.]"),
        ("softmax/float32/scale=1e999", "scale cannot be inf .* finite"),
        ("softmax/float32/width=3,width=4", "width is given twice"),
        ("softmax/float32/plain@-1", "with a seed"),
        pytest.param("softmax/float32/plain@" + "9" * 5000, "5,022 characters", id="long"),
    ],
)
def test_a_refusal_names_the_factor_and_the_remedy(text, message):
    with pytest.raises(ValueError, match=message):
        Case.parse(text).build()


@pytest.mark.parametrize("sizes", [{"width": 10**5000}, {"rows": 0, "width": 60_000_000}])
def test_the_same_limits_hold_for_check(sizes):
    with pytest.raises(ValueError, match="Use smaller sizes"):
        check("layer_norm", lambda x: x, framework="numpy", sizes=sizes)

"""The default level's coverage, as properties of every operator's cases."""

import itertools
from functools import cache

import numpy as np
import pytest

from opspec import ArrayInfo, Contract
from opspec._base.trees import arrays_of
from opspec._dispatch import registry
from opspec_conformance import check, load_case
from opspec_conformance._cases.generation import generate
from opspec_conformance._cases.layouts import LAYOUTS
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._tolerances.formats import TESTED_DTYPES
from opspec_conformance.cases import Cases, option, size

CLASSES = [2**8, 2**10, 2**12, 2**14, 2**15, 2**16]
POSITIONS = {"first", "last", "leading", "trailing"}
LAYERS = ("mha", "compositional_attention")
# Self-attention makes the scores square, and the suite finds a dropout mask a few keys at a time.
TOO_DEAR = [("causal", True), ("context", None), ("dropout", 0.3), ("rules", 2), ("rules", 5)]
# The first two each need two other options. Nothing that is updated in place is a broadcast.
IMPOSSIBLE = {
    "dropout": [("values", "nan")],
    "mha": [("values", "hidden_huge")],
    "adamw": [("layout", "broadcast"), ("layout", "expanded")],
}


def own_contract(reference, factors, build, **more):
    def results(call):
        return {"y": ArrayInfo(call["x"].shape, call.dtype)}

    cases = Cases(factors, build, **more.pop("cases", {}))
    return Contract(
        reference, **{"validate": lambda call: None} | more, results=results, cases=cases
    )


def centre(xp, x, weight=None, *, twice=False):
    y = (x - xp.mean(x, axis=-1, keepdims=True)) * (2.0 if twice else 1.0)
    return y if weight is None else y * weight


def build_centre(c, draw):
    x = draw.normal((c["rows"], c["width"]))
    weight = c["weight"] and draw.stored(draw.normal((c["width"],)))
    x = draw.sparse(x) if c["values"] == "sparse" else x
    return {"x": draw.stored(x), "weight": weight, "twice": c["twice"]}


CENTRE = own_contract(
    centre,
    {
        "rows": size(3, 1, 2),
        "width": size(8, 1, 5),
        "values": option("normal", alone=["sparse"]),
        "weight": option(None, "normal"),
        "twice": option(False, True),
    },
    build_centre,
    cases={"shrinkable": ["rows"]},
)
each_contract = pytest.mark.parametrize(
    "contract", [*registry.contracts().values(), CENTRE], ids=lambda contract: contract.name
)


@cache
def choices(contract, dtype):
    space = suite_for(contract).space
    return [space.resolved(case.choice) for case in generate(contract, dtype, "standard")]


def axes(contract):
    factors = suite_for(contract).space.factors
    return {name: f.longest for name, f in factors.items() if f.is_size and f.longest}


def past(contract, axis, edge, dtypes=TESTED_DTYPES):
    every = (choice for dtype in dtypes for choice in choices(contract, dtype))
    return [choice for choice in every if edge < choice[axis] < 2 * edge]


def missing(contract, found, values_of):
    excused = TOO_DEAR + IMPOSSIBLE.get(contract.name, [])
    factors = suite_for(contract).space.factors
    wanted = [(n, value) for n, f in factors.items() if f.crossed for value in values_of(f)]
    return [(n, v) for n, v in wanted if (n, v) not in excused and all(c[n] != v for c in found)]


def mixed(factor):
    """With the baseline, which is an optional argument's absence."""
    return [value for value in (factor.baseline, *factor.crossed) if value in factor.mixed]


@each_contract
def test_each_size_class_of_each_axis_meets_each_option(contract):
    for axis, longest in axes(contract).items():
        classes = [edge for edge in CLASSES if edge <= longest]
        if contract.name in LAYERS:  # A layer costs several times as much, so it stops earlier.
            classes = classes[: 4 if axis in ("length", "keys") else 3 * (axis != "heads")]
        for edge in classes:
            assert not missing(contract, past(contract, axis, edge), mixed), (axis, edge)


@each_contract
def test_the_longest_axes_meet_each_option_in_every_dtype(contract):
    dtypes = set(suite_for(contract).cases.dtypes) & set(TESTED_DTYPES)
    for (axis, longest), dtype in itertools.product(axes(contract).items(), dtypes):
        if contract.name not in LAYERS and longest == CLASSES[-1]:
            found = past(contract, axis, longest, [dtype])
            assert not missing(contract, found, mixed), (axis, dtype)


@each_contract
def test_each_size_class_meets_each_pattern_and_layout(contract):
    """A batch does so up to 2**12 and a layer up to 2**10. A list's tensors are too dear."""
    space = suite_for(contract).space
    for axis, longest in axes(contract).items():
        reach = 2**12 if axis in space.shrinkable else 2**15 if axis == "length" else longest
        if contract.name in LAYERS:
            reach = 2**10 if axis in ("length", "keys") else 0
        for edge in (edge for edge in CLASSES if edge <= min(reach, longest) > 2**8):
            found = past(contract, axis, edge)
            assert not missing(contract, found, lambda factor: factor.crossed), (axis, edge)


@each_contract
def test_a_long_axis_makes_the_arrays_long(contract):
    cases = generate(contract, "float32", "standard")
    space = suite_for(contract).space
    for axis, case in itertools.product(axes(contract), cases):
        if 256 < space.resolved(case.choice)[axis] < 512 and case.choice.get("empty") != "some":
            arrays = arrays_of(case.build().arguments).values()
            assert max(len(arrays), *(x.size for x in arrays)) > 256, case.id


@pytest.mark.parametrize("op", ["attention", "mha", "paged_attention"])
def test_a_group_of_heads_passes_each_tile_edge(op):
    found = (c for dtype in TESTED_DTYPES for c in choices(registry.contract(op), dtype))
    groups = {c["heads"] // c["kv_heads"] for c in found if c["kv_heads"] > 1}
    assert all(any(n > tile and n % tile for n in groups) for tile in (4, 8, 16, 32, 64))


@pytest.mark.parametrize("op", ["linear", "softmax", "layer_norm", "cross_entropy"])
def test_the_rows_outnumber_what_one_launch_takes(op):
    assert max(c["rows"] for c in choices(registry.contract(op), "float32")) > 65535 * 16


@each_contract
def test_an_axis_of_one_meets_every_layout(contract):
    dtypes = TESTED_DTYPES if contract.name in LAYERS else ["float32"]
    found = [choice for dtype in dtypes for choice in choices(contract, dtype)]
    factors = suite_for(contract).space.factors
    for axis in (axis for axis in axes(contract) if 1 in factors[axis].values):
        layouts = {choice["layout"] for choice in found if choice[axis] == 1}
        assert layouts >= set(LAYOUTS) - {"broadcast"}, axis


@pytest.mark.parametrize(
    ("contract", "axis", "special"),
    [
        (CENTRE, "width", ("values", "sparse")),
        ("softmax", "width", ("values", "-inf")),
        ("layer_norm", "width", ("values", "nan")),
        ("cross_entropy", "rows", ("labels", "ignored")),
        ("attention", "batch", ("key_lengths", "zero")),
        ("adamw", "tensors", ("empty", "some")),
    ],
)
def test_special_values_come_at_every_position_of_a_long_axis(contract, axis, special):
    contract = registry.contract(contract) if isinstance(contract, str) else contract
    found = [choice for choice in past(contract, axis, 256) if special in choice.items()]
    assert {choice["position"] for choice in found} >= POSITIONS


@pytest.mark.parametrize(
    ("position", "columns"),
    [("first", [0]), ("last", [63]), ("leading", range(60)), ("trailing", range(4, 64))],
)
def test_a_position_is_where_it_says(position, columns):
    x = load_case(f"softmax/float32/width=64,values=-inf,position={position}").arguments["x"]
    assert (np.isinf(x) == np.isin(np.arange(64), columns)).all()


def test_one_argument_alone_can_have_a_layout():
    arguments = load_case("attention/float32/layout=stepped,only=k").arguments
    assert [n for n, x in arrays_of(arguments).items() if not x.flags.c_contiguous] == ["k"]


def test_a_transposed_row_has_the_strides_of_a_transpose():
    x = load_case("softmax/float32/rank=2,rows=1,layout=transposed").arguments["x"]
    assert x.strides == (4, 4)


def build_rows(c, draw):
    return {"x": draw.stored(draw.normal((c["length"], 2)))}


def pairwise(xp, x):
    return xp.matmul(xp.matmul(x, xp.matrix_transpose(x)), x)


def running(xp, x):
    rows = [x[0, :]]
    for index in range(1, x.shape[0]):
        rows.append(rows[-1] * 0.5 + x[index, :])
    return xp.stack(rows)


@pytest.mark.parametrize("reference", [pairwise, running])
def test_a_square_or_a_loop_that_no_cost_mentions_limits_the_sizes(reference):
    contract = own_contract(reference, {"length": size(5, 1, 8)}, build_rows)
    longest = max(choice["length"] for choice in choices(contract, "float32"))
    assert 256 < longest < 2048


def test_sizes_that_a_contract_refuses_or_its_author_never_lists_are_not_tried():
    def doubled(xp, x):
        return x * 2.0

    def validate(call):
        if call["x"].shape[0] % 7 == 2 and call["x"].shape[0] > 100:
            raise ValueError("not this length")

    contract = own_contract(doubled, {"length": size(8, 24)}, build_rows, validate=validate)
    lengths = {choice["length"] for choice in choices(contract, "float32")}
    assert max(lengths) > 2**16
    assert all(n % 8 == 0 for n in lengths)
    assert check(contract, lambda x: x * 2, dtypes=["float32"]).ok


def test_an_operator_keeps_its_own_factor_of_a_name_that_the_suite_has_too():
    def shifted(xp, x, *, position=0):
        return x + float(position)

    def build(c, draw):
        x = draw.sparse(draw.normal((c["length"], 2)))
        return {"x": draw.stored(x), "position": c["position"]}

    factors = {"length": size(5, longest=0), "position": option(0, 3)}
    contract = own_contract(shifted, factors, build)
    assert check(contract, lambda x, position=0: x + position, dtypes=["float32"]).ok


def halved(xp, x):
    return x * 0.5


def test_a_size_that_is_an_exponent_or_an_index_stays_small():
    def build(c, draw):
        return {"x": draw.stored(draw.normal((c["side"],) * c["dims"]))}

    contract = own_contract(halved, {"side": size(3, 5), "dims": size(2, 1, 3)}, build)
    assert all(c["side"] ** c["dims"] < 2**21 for c in choices(contract, "float32"))
    cases = {"cost": lambda c: [0, 10, 20, 30][c["length"]]}
    contract = own_contract(halved, {"length": size(2, 1, 3)}, build_rows, cases=cases)
    assert check(contract, lambda x: x / 2, dtypes=["float32"], search=0.1).ok


def test_powers_of_two_stay_so():
    contract = own_contract(halved, {"length": size(8, 2, 64)}, build_rows)
    lengths = {choice["length"] for choice in choices(contract, "float32")}
    assert max(lengths) > 2**15
    assert all(n.bit_count() == 1 for n in lengths)


def test_a_kernel_of_one_dtype_gets_the_shares_of_the_others():
    contract = registry.contract("cross_entropy")
    cases = generate(contract, "bfloat16", "standard", beside=["bfloat16"])
    for edge in CLASSES:
        found = [case.choice for case in cases if edge < case.choice["classes"] < 2 * edge]
        assert not missing(contract, found, lambda factor: factor.crossed), edge

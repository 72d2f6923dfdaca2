"""An operator of one's own, through public names alone."""

import json

import numpy as np
import pytest
import torch

from opspec import ArrayInfo, Contract, validation
from opspec_conformance import assert_conforms, check
from opspec_conformance.cases import Cases, Violation, fault, option, size

QUICK = {"level": "quick", "dtypes": ["float32"]}
RAMP = np.linspace(-4, 4, 17)


def normal(choice, draw):
    return {"x": draw.stored(draw.normal((3, choice["width"])))}


def ramp(choice, draw):
    return {"x": draw.stored(np.resize(RAMP, (3, choice["width"])))}


def contract(reference, build=normal, gradient=None, dtype=None, declared=None, **cases):
    return Contract(
        reference,
        validate=lambda call: validation.floating(call, "x"),
        results=lambda call: {"y": ArrayInfo(call["x"].shape, dtype or call.dtype)},
        gradient=gradient,
        differentiable=["x"] if gradient else [],
        cases=Cases({"width": size(17, 0, 1, 200), **cases.pop("factors", {})}, build, **cases),
        **declared or {},
    )


def in_float32(function):
    return lambda x: function(x.astype(np.float32)).astype(x.dtype)


def words(report):
    return " ".join(str(report).split())


def cube(xp, x):
    return x**3


def cube_gradient(xp, dy, x):
    return {"x": 3 * x**2 * dy}


# Without packaging


def test_check_takes_a_contract_and_replays_its_cases():
    cubes = contract(cube, declared={"version": 3})
    assert check(cubes, in_float32(lambda x: x * x * x), level="quick").ok
    report = check(cubes, lambda x: abs(x) ** 3, **QUICK)
    case = report.causes[0].smallest.case
    assert not check(cubes, lambda x: abs(x) ** 3, cases=[case]).ok
    assert json.loads(report.to_json())["versions"]["contracts"] == {"cube": 3}
    assert case in report.to_html()
    assert "opspec show" not in words(report)


def test_a_contract_with_a_built_in_name_has_its_own_cases_or_none():
    def softmax(xp, x):
        return x * 2

    assert check(contract(softmax), lambda x: x + x, **QUICK).ok
    bare = Contract(softmax, validate=print, results=lambda call: {"y": call["x"]})
    with pytest.raises(ValueError, match="softmax has no cases"):
        check(bare)


def test_assert_conforms_takes_a_contract_that_has_no_cases():
    bare = Contract(cube, validate=lambda call: None, results=lambda call: {"y": call["x"]})
    x = RAMP.astype(np.float32)
    assert_conforms(bare, lambda x: x * x * x, x)
    with pytest.raises(AssertionError, match="does not conform to cube"):
        assert_conforms(bare, lambda x: x * x, x)


# Mistakes in a contract


def assigns(xp, x):
    x[0] = 0
    return x


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda xp, x: xp.sort(x), r"`.*xp.sort\(x\).*cannot use xp.sort.*Build it from: abs"),
        (lambda xp, x: x - x.max(), r"cannot use x.max. Call xp.max\(x, ...\)"),
        (lambda xp, x: x / x.size, "cannot use x.size. Arrays have only shape"),
        (lambda xp, x: np.exp(x), "cannot call NumPy. Use the functions of xp"),
        (lambda xp, x: np.where(x > 0, x, 0), "cannot hand an array to another library"),
        (lambda xp, x: x % 2, r"cannot use % on floats. Write x - xp.floor"),
        (lambda xp, x: x * float(x[0, 0]), "cannot take a Python value"),
        (lambda xp, x: xp.sum(x, dim=0), r"xp.sum\(\) got an unexpected keyword argument 'dim'"),
        (lambda xp, x: xp.where(x, x, 0.0), "needs a boolean condition"),
        (lambda xp, x: xp.sum(x, axis=0), r"gives shape \(17,\) for y, which has \(3, 17\)"),
        (lambda xp, x: None, "gives no array for y"),
        (assigns, r"assigns \(test_own_operators.py:\d+\).*cannot assign to an array"),
    ],
)
def test_what_a_reference_cannot_do_is_named(reference, message):
    with pytest.raises(ValueError, match=f"is at fault: .*{message}"):
        check(contract(reference), **QUICK)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Cases({"width": [1, 2]}, normal), r"width is \[1, 2\]. Write size"),
        (lambda: Cases({}, normal, dtypes=["int7"]), "dtypes: unknown dtype 'int7'"),
        (lambda: Cases({}, normal, faults=[cube]), "Wrap it in fault"),
        (lambda: fault("nothing", "Nothing."), "Give it `forward` or `gradient`"),
        (lambda: check(contract(cube), cases=Cases({}, normal)), r"as Contract\(cases=...\)"),
        (lambda: check(contract(cube, factors={"layout": option(1)})), "its own factor layout"),
        (lambda: check(contract(cube, factors={"repeats": size(0)})), "its own factor repeats"),
        (lambda: check(contract(cube, gradient=lambda xp, dy, x: dy)), "a dict with 'x'"),
        (lambda: check(contract(cube, dtype="complex64")), r"Cases\(is_exact=True\)"),
        (lambda: contract(cube, declared={"dtype_from": "w"}), "unknown parameter 'w'"),
        (lambda: check(Contract(cube, validate=id, results=id, cases=[1])), r"cases is \[1\]"),
    ],
)
def test_a_bad_declaration_is_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


# Thresholds. On the ramp, x * 0.1 meets 0.3 to within a rounding.


def above(xp, x):
    return xp.where(x * 0.1 > 0.3, x, 0.0)


def above_or_hidden(xp, x):
    scores = xp.where(x * 0.1 > 0.3, x, -xp.inf)
    return xp.exp(scores) + xp.tanh(scores * 2) + xp.clip(scores, min=-1.0)


def hidden(xp, x):
    return xp.where(x * 0.1 > 0.3, x, -xp.inf)


def gated(xp, x):
    return x * xp.astype(~(x * 0.1 <= 0.3) & (x < 9), x.dtype)


def flags(xp, x):
    return x * 0.1 > 0.3


def ranks(xp, x):
    return xp.cumulative_sum(xp.astype(x * 0.1 > 0.3, xp.int32), axis=-1)


@pytest.mark.parametrize(
    ("reference", "dtype"),
    [
        *((reference, None) for reference in (above, above_or_hidden, hidden, gated)),
        (flags, "bool"),
        (ranks, "int64"),
    ],
)
def test_a_threshold_may_be_met_on_either_side_but_not_moved(reference, dtype):
    operator = contract(reference, ramp, dtype=dtype)
    assert check(operator, level="quick").ok

    def kernel(shift):
        def function(x):
            wide = x.astype(np.float32)
            nudged = np.where(wide == 3, wide + shift, wide)
            return np.asarray(reference(np, nudged), dtype or x.dtype)

        return function

    for shift in (-3e-7, 3e-7):  # One unit in the last place.
        assert check(operator, kernel(np.float32(shift)), level="quick").ok

    def moved(x):  # As if the threshold were 0.24.
        return np.asarray(reference(np, np.where(x == 2.5, x + 0.6, x)), dtype or x.dtype)

    assert not check(operator, moved, **QUICK).ok


def test_a_threshold_that_is_slightly_wrong_fails():
    def dense(choice, draw):
        return {"x": draw.stored(np.linspace(2.999, 3.001, 3 * choice["width"]))}

    operator = contract(above, dense)
    assert check(operator, lambda x: np.where(x > 3, x, 0), **QUICK).ok
    assert not check(operator, lambda x: np.where(x > 3.0001, x, 0), **QUICK).ok


def test_a_comparison_of_inputs_is_exact_and_so_is_one_marked_exact():
    def plain(xp, x):
        return xp.where(x > 1, x, 0.0)

    def marked(xp, x):
        return xp.where(xp.exact(x * 2) > 2, x, 0.0)

    def unmarked(xp, x):
        return xp.where(x * 2 > 2, x, 0.0)

    def passes(reference):
        return check(contract(reference, ramp), lambda x: np.where(x >= 1, x, 0), **QUICK).ok

    assert [passes(reference) for reference in (plain, marked, unmarked)] == [False, False, True]


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_quantiser_may_round_a_near_tie_either_way(dtype):
    def quantise(xp, x):
        return xp.round(x / 0.2)

    operator, wanted = contract(quantise, ramp, dtype=dtype), dtype or "float32"
    assert check(operator, lambda x: np.floor(x * 5 + 0.5).astype(wanted), **QUICK).ok
    operator = contract(quantise, dtype=dtype)
    assert not check(operator, lambda x: np.floor(x * 5 + 0.55).astype(wanted), **QUICK).ok


def test_an_index_that_a_rounding_decides_is_left_unjudged():
    def pick(xp, x):
        return xp.take_along_axis(x, xp.astype(x * 0.1 > 0.3, xp.int64), axis=0)

    report = check(contract(pick, ramp), cases=["pick/float32/plain"])
    assert (report.ok, report.results[0].status) == (False, "unjudged")
    assert "left unjudged: a rounding decides an index" in words(report)


# Gradients


def wrong_below_zero(xp, dy, x):
    return {"x": xp.where(x < -1.5, 2 * x**2, 3 * x**2) * dy}


@pytest.mark.parametrize(
    "gradient",
    [wrong_below_zero, lambda xp, dy, x: {"x": 3.0001 * x**2 * dy}, lambda xp, dy, x: {"x": dy}],
)
def test_a_wrong_gradient_is_blamed_on_the_contract(gradient):
    operator = contract(cube, gradient=gradient)
    report = check(operator, lambda x: x * x * x, framework="torch", **QUICK)
    assert [cause.suggestion.fault for cause in report.causes] == ["contract-at-fault"]
    assert report.summary().startswith("The contract is at fault")
    assert "finite differences of its reference give" in words(report)
    # No kernel disagrees here, since the reference's backward pass is that very gradient.
    report = check(operator, **QUICK)
    assert (report.ok, report.failures) == (False, ())
    assert "the contract is at fault" in words(report)
    x = torch.tensor(RAMP, dtype=torch.float32, requires_grad=True)
    with pytest.raises(AssertionError, match="cannot be judged by cube"):
        assert_conforms(operator, lambda x: x * x * x, x)


def test_a_wrong_backward_is_still_blamed_on_the_kernel():
    def backward(dy, y, x):
        return {"x": 6 * x * x * dy}

    report = check(contract(cube, gradient=cube_gradient), cube_of, backward=backward, **QUICK)
    assert [cause.suggestion.fault for cause in report.causes] == ["backward-term-wrong"]
    assert "contract" not in words(report)


def cube_of(x):
    return x * x * x


@pytest.mark.parametrize("at_kink", [0.0, 0.3, 1.0])
def test_any_slope_at_a_kink_or_a_jump_is_accepted_but_no_wrong_one_beside_it(at_kink):
    def kinked(xp, x):
        return xp.maximum(x, 0.0) + xp.floor(x)

    def gradient(slope):
        return lambda xp, dy, x: {"x": xp.where(x == 0, at_kink * dy, (x > 0) * slope * dy)}

    assert check(contract(kinked, ramp, gradient(1.0)), **QUICK).ok
    assert check(contract(kinked, ramp, gradient(1.01)), **QUICK).errors


def test_a_surrogate_gradient_is_taken_on_trust():
    def rounded(xp, x):
        return xp.round(x)

    def straight_through(xp, dy, x):
        return {"x": dy}

    assert not check(contract(rounded, gradient=straight_through), **QUICK).ok
    assert check(contract(rounded, gradient=straight_through, surrogate_gradient=True), **QUICK).ok


def test_the_command_blames_a_plugins_contract_too(installation):
    (installation.folder / "cube_cases.py").write_text(
        "from opspec_conformance.cases import Cases, size\n"
        "build = lambda c, draw: {'x': draw.stored(draw.normal((c['n'],)))}\n"
        "CASES = Cases({'n': size(9, 64)}, build)"
    )
    installation.add(
        "cubes",
        """
        def cube(xp, x):
            return x**3

        def ordered(xp, x):
            return xp.sort(x)

        @hookimpl
        def opspec_contracts():
            rules = {"validate": lambda call: None, "results": lambda call: {"y": call["x"]}}
            wrong = {"gradient": lambda xp, dy, x: {"x": x**2 * dy}, "differentiable": ["x"]}
            rules["cases"] = "cube_cases"
            return [opspec.Contract(cube, **rules, **wrong), opspec.Contract(ordered, **rules)]

        where = {"framework": "numpy", "devices": None, "dtypes": ["float32"]}
        backward = lambda dy, y, x: {"x": 3 * x * x * dy}
        kernels = [
            opspec.Kernel("cube", lambda x: x * x * x, **where, backward=backward),
            opspec.Kernel("ordered", lambda x: np.sort(x), **where),
        ]
        """,
    )
    status, output = installation.run("conform", "cubes", "--level", "quick", "--jobs", "1")
    assert status == 1
    assert "Likely mistake (contract-at-fault)" in output
    assert "The contract of ordered is at fault" in output


# The powers of `Cases`


def test_an_invariant_fails_a_kernel_that_is_within_tolerance():
    def squash(xp, x):
        return xp.tanh(x * 100)

    def at_most_one(arguments, got, expected):
        assert arguments["x"].shape == expected["y"].shape
        if np.any(got["y"] > 1):
            yield Violation("y", "it is above 1")

    def kernel(x):
        return np.nextafter(np.tanh(x * 100), np.float32(2))

    assert check(contract(squash), kernel, **QUICK).ok
    assert "y: it is above 1" in words(
        check(contract(squash, invariants=at_most_one), kernel, **QUICK)
    )


def test_a_fault_names_the_mistake_and_is_reported_if_no_case_shows_it():
    faults = [
        fault("sign-lost", "The sign is lost. Keep it.", forward=lambda xp, x: abs(x) ** 3),
        fault("saturates", "It saturates.", forward=lambda xp, x: xp.clip(x, max=50.0) ** 3),
    ]
    operator = contract(cube, faults=faults)
    report = check(operator, lambda x: abs(x * x * x), **QUICK)
    assert "Likely mistake (sign-lost): The sign is lost. Keep it." in words(report)
    assert check(operator, **QUICK).untested == (
        "the fault saturates passes every case. Add a case that shows it.",
    )


def test_exact_results_are_judged_bit_for_bit_and_their_gradients_are_not():
    def scale(xp, x):
        return x * 0.1

    def gradient(xp, dy, x):
        return {"x": dy * 0.1}

    def backward(dy, y, x):
        return {"x": dy / 10}

    operator = contract(scale, gradient=gradient, is_exact=True, dtypes=["float32"])
    report = check(operator, lambda x: x * 0.1, backward=backward, level="quick")
    assert report.ok
    assert {result.dtype for result in report.results} == {"float32"}
    assert check(operator, lambda x: x / 10, **QUICK).failures[0].rules == {"bits"}


def test_an_exact_update_in_place():
    def double(xp, x):
        return x * 2

    def kernel(x):
        x *= 2

    cases = Cases({"width": size(5)}, normal, is_exact=True)
    results = lambda call: {"x": call["x"]}  # noqa: E731
    operator = Contract(double, validate=id, results=results, in_place=True, cases=cases)
    assert check(operator, kernel, cases=["double/float32/plain"]).ok
    assert not check(operator, lambda x: None, cases=["double/float32/plain"]).ok


def test_may_raise_excuses_only_the_inputs_that_it_names():
    def kernel(x):
        if x.size in (0, 3):
            raise ValueError("too small")
        return x * x * x

    operator = contract(cube, may_raise=lambda arguments: arguments["x"].size == 0)
    assert check(operator, kernel, cases=["cube/float32/width=0"]).ok
    assert not check(operator, kernel, cases=["cube/float32/width=1"]).ok


def test_a_probe_finds_a_kernels_own_dropout_mask():
    def drop(xp, x, *, p=0.25, key=None):
        return xp.where(xp.kept(x, p, key), x * x / (1 - p), 0.0)

    def gradient(xp, dy, x, *, p, key):
        return {"x": xp.where(xp.kept(x, p, key), 2 * x * dy / (1 - p), 0.0)}

    def build(choice, draw):
        return normal(choice, draw) | {"key": 7}

    def probe(run, arguments):
        return run(arguments | {"x": np.ones_like(arguments["x"])}) != 0

    def kernel(share):
        def function(x, p, key):
            return x * x * (np.random.default_rng(key).random(x.shape) > p * share) / (1 - p)

        return function

    declared = {"seed": "key", "dropout_rate": "p"}
    operator = contract(drop, build, gradient, declared=declared, dropout_mask=probe)
    assert check(operator, **QUICK).ok
    assert check(operator, kernel(1), **QUICK).ok
    assert "dropout rate" in check(operator, kernel(3), **QUICK).failures[0].rules
    with pytest.raises(ValueError, match="Give its Cases `dropout_mask`"):
        check(contract(drop, build, declared=declared), **QUICK)


# Integers


def embed(xp, ids, table):
    return xp.take(table, ids, axis=0) * 1.5, ids > 2


def embedding(**declared):
    def gradient(xp, cotangents, ids, table):
        chosen = xp.arange(table.shape[0], device=ids.device)[:, None] == ids
        return {"table": xp.astype(chosen, table.dtype) @ cotangents[0] * 1.5}

    def build(choice, draw):
        return {"ids": draw.rng.integers(5, size=9), "table": draw.stored(draw.normal((5, 4)))}

    def results(call):
        return {"y": ArrayInfo((9, 4), call.dtype), "is_late": ArrayInfo((9,), "bool")}

    return Contract(
        embed,
        validate=lambda call: validation.integers(call, "ids", "length"),
        results=results,
        gradient=gradient,
        differentiable=["table"],
        cases=Cases({}, build),
        **declared,
    )


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_the_first_array_may_hold_integers(framework):
    with pytest.raises(ValueError, match=r"ids, is int64.*dtype_from"):
        check(embedding(), framework=framework)
    operator = embedding(dtype_from="table")
    report = check(operator, framework=framework, level="quick")
    assert report.ok, report
    assert any(result.gradients for result in report.results)
    assert not check(
        operator, lambda ids, table: (table[ids], ids > 2), framework=framework, **QUICK
    )

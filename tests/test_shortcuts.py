"""A shortcut serves a family of sizes, and does for each what validation and dispatch would."""

import itertools
import math
import random

import numpy as np
import pytest

import opspec
from opspec._dispatch import operators
from opspec._dispatch.guards import Guarded, Guards
from opspec._dispatch.shortcuts import MISSED

RULES = [
    lambda a, b: a * b > 12 and (a + 1) % 2 == 0,
    lambda a, b: max(a, 3) // min(b + 1, 2) - 1 <= -b + 6,
    lambda a, b: isinstance(a, int) and a in {2, 3},
    lambda a, b: (a, b) == (b, 3) or not b,
    lambda a, b: math.sqrt(a) < 2 or f"{b}" == "4",
    lambda a, b: len([0] * a) + len(range(b)) > 5,
    lambda a, b: bool(np.prod([a, b]) & 1) or np.int64(3) < a,
]


@pytest.mark.parametrize("rule", RULES)
def test_sizes_that_meet_the_guards_get_the_same_answer(rule):
    pairs = [(a, b) for a in range(7) for b in range(7)]
    for a, b in pairs:
        guards = Guards()
        answer = rule(Guarded(guards, "a", a), Guarded(guards, "b", b))
        holds = eval(f"lambda a, b: {' and '.join(guards.conditions)}", guards.constants)
        assert holds(a, b)
        assert {bool(rule(*pair)) for pair in pairs if holds(*pair)} == {bool(answer)}


@pytest.fixture
def validations(monkeypatch, empty_dispatch_caches):
    """The calls that were validated in full, from an empty cache on."""
    seen, prepare = [], operators.prepare
    monkeypatch.setattr(operators, "prepare", lambda *call: seen.append(call) or prepare(*call))
    return seen


def ones(*shape):
    return np.ones(shape, np.float32)


def test_a_growing_cache_and_a_changing_scale_are_validated_once(validations):
    for keys in range(2, 300):
        k = ones(1, 2, keys, 16)
        output = opspec.get("attention")(ones(1, 4, 1, 16), k, k * keys, scale=1 / keys)
        np.testing.assert_allclose(output, keys, rtol=1e-5)
    assert len(validations) == 1


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((ones(2, 8), ones(9)), {"eps": 0.1}, "must have shape"),
        ((ones(2, 8), ones(8)), {"eps": -0.1}, "eps must be"),
        ((ones(2, 8), ones(8)), {"eps": math.nan}, "eps must be"),
        ((ones(2, 8), ones(8)), {"eps": True}, "eps must be"),
        ((ones(2, 8), ones(8)), {"epsilon": 0.1}, "epsilon"),
        ((ones(2, 8), ones(8).astype(int)), {"eps": 0.1}, "must have dtype"),
        ((ones(2, 8), [1.0] * 8), {"eps": 0.1}, "must be an array"),
    ],
)
def test_a_bad_call_is_refused_after_a_good_one(validations, args, options, message):
    opspec.get("rms_norm")(ones(2, 8), ones(8), eps=0.1)
    with pytest.raises((TypeError, ValueError), match=message):
        opspec.get("rms_norm")(*args, **options)


def test_it_follows_the_variable_that_names_the_backends(validations, monkeypatch):
    for backends in ("cpu", "reference", "cpu", "reference"):
        monkeypatch.setenv("OPSPEC_BACKENDS", backends)
        opspec.get("rms_norm")(ones(2, 8))
    assert len(validations) == 2


def test_random_calls_are_refused_exactly_when_validation_refuses_them():
    def outcome(function, *args, **options):
        try:
            function(*args, **options)
        except (TypeError, ValueError) as error:
            return str(error)
        return None

    rng, refused = random.Random(0), 0
    for _ in range(600):
        sizes = [[rng.choice([size] * 12 + [0, 1, 3]) for size in (2, 2, 4, 4)] for _ in range(4)]
        q, k, v, bias = (ones(*shape) for shape in sizes)
        options = {
            "bias": bias,
            "causal": rng.random() < 0.3,
            "softcap": rng.choice([1.0, 2.0, 0.0]),
        }
        expected = outcome(opspec.explain, "attention", q, k, v, **options)
        assert outcome(opspec.get("attention"), q, k, v, **options) == expected
        refused += expected is not None
    assert 100 < refused < 580


def test_a_frequent_call_gets_a_shortcut_though_others_have_filled_the_table(validations):
    rms_norm, cache = opspec.get("rms_norm"), operators._cache("rms_norm", None, "strict")
    for rank, weight, dtype in itertools.product(range(1, 5), (None, ones(8)), ("f2", "f4")):
        rms_norm(np.ones((8,) * rank, dtype), weight)
    x = np.ones((2, 8))
    for _ in range(300):
        rms_norm(x)
    assert cache.shortcuts[0]((x[:1],), {}) is not MISSED
    assert len(validations) == 16 + 2


def test_a_long_list_is_checked_again_where_one_array_differs():
    lists, step = [[ones(3) for _ in range(12)] for _ in range(4)], np.array(0)
    opspec.get("adamw")(*lists, step)
    read_only = ones(3)
    read_only.flags.writeable = False
    for last, problem in [(ones(4), "shape"), (lists[2][0], "one array"), (read_only, "read-only")]:
        with pytest.raises(ValueError, match=problem):
            opspec.get("adamw")([*lists[0][:-1], last], *lists[1:], step)
    assert step == 1

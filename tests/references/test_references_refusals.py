"""Calls as users get them wrong. NumPy and PyTorch must give one error, which says what to fix."""

import copy
import functools
import re
from collections import namedtuple
from decimal import Decimal
from fractions import Fraction
from math import inf, nan

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opspec
from opspec._base.trees import arrays_of, map_arrays
from opspec._dispatch import registry


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


ints = functools.partial(ones, dtype="int64")
bools = functools.partial(ones, dtype="bool")
halves = functools.partial(ones, dtype="float16")
doubles = functools.partial(ones, dtype="float64")
Pair = namedtuple("Pair", "first second")
MHA = opspec.MhaWeights(ones(6, 8), ones(6, 8), ones(6, 8), ones(8, 6))
COMPOSED = opspec.CompositionalWeights(*[ones(6, 6)] * 4, ones(6, 1), ones(6, 6))
LISTS = ("params", "grads", "exp_avgs", "exp_avg_sqs")

GOOD = {
    "adamw": {**{name: [ones(2, 3), ones(3)] for name in LISTS}, "step": ints()},
    "attention": {"q": ones(2, 4, 3, 8), "k": ones(2, 2, 5, 8), "v": ones(2, 2, 5, 6)},
    "compositional_attention": {
        "query": ones(2, 3, 6),
        "key": ones(2, 5, 6),
        "value": ones(2, 5, 6),
        "weights": COMPOSED,
        "heads": 2,
    },
    "cross_entropy": {"logits": ones(2, 3), "labels": ints(2)},
    "dropout": {"x": ones(2, 3), "rate": 0.5},
    "fp8_linear": {"x": ones(2, 3), "weight": ones(3, 5)},
    "gelu": {"x": ones(2, 3)},
    "layer_norm": {"x": ones(2, 3), "weight": ones(3)},
    "linear": {"x": ones(2, 3), "weight": ones(3, 5)},
    "linear_cross_entropy": {"x": ones(2, 3), "weight": ones(3, 5), "labels": ints(2)},
    "mha": {"x": ones(2, 3, 6), "weights": MHA, "heads": 2},
    "quantize_fp8": {"x": ones(2, 3), "scale": 2.0},
    "rms_norm": {"x": ones(2, 3), "weight": ones(3)},
    "rotary": {"x": ones(2, 4, 3, 8), "cos": ones(3, 4), "sin": ones(3, 4)},
    "softmax": {"x": ones(2, 3)},
    "swiglu": {"gate": ones(2, 3), "up": ones(2, 3)},
    "unscale_gradients": {"grads": [ones(2, 3), ones(3)], "scale": 2.0},
    "update_fp8_scale": {"scale": ones(2), "history": ones(3, 2)},
    "update_loss_scale": {
        "scale": ones(),
        "good_steps": ints(),
        "bad_steps": ints(),
        "found_inf": bools(),
    },
}

# What is changed in a good call, and the message. " ~ " stands for any text.
WRONG_VALUES = {
    "adamw": [
        ({"params": []}, "params is empty ~ leave the call out"),
        ({"grads": [ones(2, 3)]}, "grads must have 2 items, one for each of params; got 1"),
        ({"exp_avgs": [ones(2, 3), ones(1)]}, "exp_avgs.1 must have shape (3,) ~ got (1,)"),
        ({"step": ints(2)}, "step must have shape (), a single value; got (2,)"),
        ({"lr": -0.1}, "lr must be a number from 0 ~ got -0.1"),
        ({"betas": (0.9, 1.0)}, "betas.1 must be a number from 0 to 0.99999994, got 1.0"),
        ({"weight_decay": [0.1]}, "weight_decay must have 2 items ~ got 1"),
        ({"weight_decay": [0.1, nan]}, "weight_decay.1 must be a number ~ got nan"),
    ],
    "attention": [
        ({"q": ones(2, 3, 8)}, "q must have the axes (batch, heads, ~ (2, 3, 8). Reshape"),
        ({"v": ones(2, 2, 4, 6)}, "v must have shape (2, 2, 5, 6) ~ got (2, 2, 4, 6)"),
        ({"q": ones(2, 3, 4, 8)}, "the heads of k and v must divide the 3 heads of q, got 2"),
        ({"mask": bools(2, 5)}, "mask must broadcast to ~ (2, 4, 3, 5), got shape (2, 5)"),
        ({"causal": True}, 'causal=True needs equal ~ got 3 and 5. Say causal="top_left"'),
        ({"causal": "yes"}, "causal must be False, True, ~ got 'yes'"),
        ({"window": (4, -1)}, "window.1 must be from 0 ~ got -1"),
        (
            {"softcap": 0.0},
            "softcap must be a number from 1e-30 ~ got 0.0. For no limit, pass None",
        ),
        ({"key_lengths": ints(2, 5)}, "key_lengths must have shape (2,) ~ got (2, 5)"),
    ],
    "compositional_attention": [
        ({"value": ones(2, 4, 6)}, "value must have shape (2, 5, 6) ~ got (2, 4, 6)"),
        ({"rules": 4}, "rules must divide the 6 columns of weights.value, got 4"),
        ({"rules": 0}, "rules must be at least 1, got 0"),
        ({"scorer": "mlp"}, "scorer must be ~ \"qk\", got 'mlp'"),
        ({"scorer": "qk"}, "weights.score must be (in, out) with in = 3 ~ got shape (6, 1)"),
        ({"q_compose": True}, "weights.selection must be ~ in = 3 ~ got shape (6, 6)"),
        (
            {"weights": COMPOSED._replace(selection=ones(3, 0)), "q_compose": True},
            "weights.selection must have at least one column, got shape (3, 0)",
        ),
        (
            {"weights": COMPOSED._replace(hidden=ones(6, 6))},
            "weights.hidden goes with scorer=\"nonlinear\", got 'linear'",
        ),
    ],
    "cross_entropy": [
        ({"labels": ints(2, 3)}, "labels must have shape (2,), one class index ~ got (2, 3)"),
        ({"labels": np.array([0, 3])}, "labels must be from 0 to 2, or ignore_index=-100; got 3"),
        ({"labels": np.array([-1, 0])}, "labels must be from 0 to 2 ~ got -1"),
        ({"labels": np.uint8([0, 156])}, "labels must be from 0 to 2 ~ got 156"),
        ({"logits": ones(2, 0)}, "logits must have at least one class, got shape (2, 0)"),
        ({"label_smoothing": 10}, "label_smoothing must be a number from 0 to 1, got 10"),
        ({"reduction": None}, 'reduction must be "mean" or "sum" or "none", got None'),
    ],
    "dropout": [
        ({"rate": 10}, "rate must be a number from 0 to 1, got 10"),
        ({"seed": ints(2)}, "seed must have shape (), a single integer; got (2,)"),
    ],
    "fp8_linear": [
        ({"x_scale": 0.0}, "x_scale must be a number from 1.1754944e-38 ~ got 0.0"),
        ({"weight_scale": ones(5)}, "weight_scale must have shape () ~ got (5,)"),
        ({"format": "e5m2"}, 'format must be "hybrid" or "e4m3", got \'e5m2\''),
    ],
    "layer_norm": [
        ({"x": ones()}, "x must have the axes (..., width), got shape (). Reshape"),
        ({"bias": ones(1, 3)}, "bias must have shape (3,) ~ got (1, 3)"),
        ({"eps": -1e-5}, "eps must be a number from 0 ~ got -1e-05"),
    ],
    "linear": [
        ({"weight": ones(5, 3)}, "weight must be (in, out) ~ (5, 3). ~ pass its transpose"),
        ({"bias": ones(3)}, "bias must have shape (5,) ~ got (3,)"),
    ],
    "linear_cross_entropy": [
        ({"weight": ones(5, 3)}, "weight must be (in, out) ~ (5, 3). ~ pass its transpose"),
        ({"weight": ones(3, 0)}, "weight must have at least one class, got shape (3, 0)"),
        ({"labels": np.array([4, 5])}, "labels must be from 0 to 4 ~ got 5"),
    ],
    "mha": [
        ({"heads": 3}, "heads must divide the 8 columns of weights.query, got 3"),
        ({"context": ones(1, 5, 6)}, "context must have shape (2, 5, 6) ~ got (1, 5, 6)"),
        ({"weights": MHA._replace(key=ones(6, 6))}, "weights.key must have kv_heads * 4 ~ got 6"),
    ],
    "quantize_fp8": [
        ({"scale": inf}, "scale must be a number from ~ got inf"),
        ({"format": "E4M3"}, 'format must be "e4m3" or "e5m2", got \'E4M3\''),
    ],
    "rms_norm": [({"weight": None, "offset": 1.0}, "offset=1.0 is added to weight ~ Pass one")],
    "rotary": [
        ({"cos": ones(3, 8)}, "cos must be ~ at most 4 pairs; got shape (3, 8) ~ each angle once"),
        ({"cos": ones(99, 4)}, "cos must be (3, pairs) ~ (99, 4). Give one row for each position"),
        ({"sin": ones(3, 2)}, "sin must have shape (3, 4), like cos; got (3, 2)"),
    ],
    "softmax": [
        ({"axis": 2}, "axis must be from -2 to 1, got 2"),
        ({"bias": ones(4, 2, 3)}, "bias must broadcast to ~ (2, 3), got shape (4, 2, 3)"),
        ({"scale": 2**70}, f"scale is an int beyond 64 bits, {2**70}. Pass it as a float"),
    ],
    "swiglu": [({"up": ones(3)}, "up must have shape (2, 3), like gate; got (3,)")],
    "unscale_gradients": [({"scale": ones(1)}, "scale must have shape () ~ got (1,)")],
    "update_fp8_scale": [
        ({"history": ones(2, 3)}, "history must have shape (2, 2) ~ got (2, 3)"),
        ({"history": ones(0, 2)}, "history must have shape (1, 2) ~ got (0, 2)"),
        ({"history": ones()}, "history must have the axes (length, ...), got shape ()"),
        ({"interval": 0}, "interval must be from 1 ~ got 0"),
    ],
    "update_loss_scale": [
        ({"growth_factor": 0.5}, "growth_factor must be a number from 1 ~ got 0.5"),
        ({"backoff_factor": 2.0}, "backoff_factor must be a number from ~ to 1, got 2.0"),
    ],
}
WRONG_TYPES = {
    "adamw": [
        ({"params": ones(2, 3)}, "params must be a list or a tuple of arrays; got an array"),
        ({"params": iter([])}, "params must be a list or a tuple of arrays; got <list_iterator"),
        ({"grads": [ones(2, 3), None]}, "grads.1 must be an array, got None ~ drop that item"),
        ({"params": [ones(2, 3), halves(3)]}, "params.1 must have dtype float32, got float16"),
        ({"step": 0}, "step must be an array, got 0. Convert"),
        ({"step": ones()}, "step must have dtype int64 or int32, got float32. Cast"),
        ({"betas": 0.9}, "betas must be a list or a tuple of 2 items ~ got 0.9"),
        ({"master_params": [ones(2, 3), ones(3)]}, "master_params go with 16-bit ~ Leave them out"),
        ({"lr": "1e-3"}, "lr must be a Python float or int, got '1e-3'"),
    ],
    "attention": [
        ({"k": halves(2, 2, 5, 8)}, "k must have dtype float32, got float16. Cast"),
        ({"mask": ints(3, 5)}, "mask must be boolean or float, got int64 ~ pass mask != 0"),
        ({"window": 4}, "window must be a list or a tuple of 2 items ~ left and right; got 4"),
        ({"key_lengths": [5, 4]}, "key_lengths must be an array, got (5, 4). Convert"),
        ({"segments": ints(2, 3)}, "segments must be (query_ids, key_ids), got an array"),
        ({"segments": Pair(ints(2, 3), ints(2, 5))}, "segments ~ a Pair. Pass tuple(segments)"),
        ({"is_causal": True}, "unknown argument 'is_causal'. Did you mean 'causal'?"),
    ],
    "compositional_attention": [
        ({"weights": MHA}, "weights must be an opspec.CompositionalWeights, got a MhaWeights"),
        ({"mask": doubles(3, 5)}, "mask must have dtype bool or float32, got float64. Cast"),
        ({"scorer": "nonlinear"}, "weights.hidden must be an array, got None. Pass one"),
    ],
    "cross_entropy": [
        ({"labels": ones(2)}, "labels must have dtype int64 ~ got float32. Cast"),
        ({"ignore_index": None}, "ignore_index must be an integer, got None"),
    ],
    "dropout": [
        ({"rate": True}, "rate must be a Python float or int, got True"),
        ({"rate": Fraction(1, 2)}, "rate must be a Python float or int, got Fraction(1, 2)"),
        ({"seed": 1.5}, "seed must be an integer, got 1.5"),
    ],
    "fp8_linear": [({"x_scale": doubles()}, "x_scale must have dtype float32, got float64. Cast")],
    "gelu": [
        ({"x": ints(3)}, "x must have dtype float64 or ~ got int64. Cast"),
        ({"approximate": "none"}, "approximate must be True or False, got 'none'"),
    ],
    "layer_norm": [
        ({"weight": doubles(3)}, "weight must have dtype float32, got float64. Cast"),
        ({"eps": Decimal("0.1")}, "eps must be a Python float or int, got Decimal('0.1')"),
    ],
    "mha": [
        ({"weights": list(MHA)}, "weights must be an opspec.MhaWeights, got a sequence of 8"),
        ({"heads": 2.0}, "heads must be an integer, got 2.0"),
    ],
    "rotary": [({"cos": doubles(3, 4)}, "cos must have dtype float32, got float64. Cast")],
    "softmax": [({"scale": ones()}, "scale must be a Python float or int, got an array")],
    "swiglu": [({"up": halves(2, 3)}, "up must have dtype float32, got float16. Cast")],
    "unscale_gradients": [
        ({"grads": [ones(3), doubles(3)]}, "grads.1 must have dtype float32 ~ got float64. Cast"),
        ({"grads": MHA}, "grads must be a plain tuple, got a MhaWeights. Pass tuple(grads)"),
    ],
    "update_fp8_scale": [({"margin": 0.5}, "margin must be an integer, got 0.5")],
    "update_loss_scale": [
        ({"found_inf": ones()}, "found_inf must have dtype bool, got float32. Cast"),
        ({"scale": 65536.0}, "scale must be an array, got 65536.0. Convert"),
    ],
}
FRAMEWORKS = {"numpy": np.array, "torch": torch.tensor}
each_op = pytest.mark.parametrize("op", GOOD)
each_framework = pytest.mark.parametrize("convert", FRAMEWORKS.values(), ids=FRAMEWORKS)


def converted(convert, op, **changes):
    return map_arrays(lambda _, x: convert(x), GOOD[op] | changes)


def refusal(op, changes):
    """The type and message of the error that both frameworks give; `None` if both accept."""

    def outcome(convert):
        try:
            opspec.get(op)(**converted(convert, op, **changes))
        except (TypeError, ValueError) as error:
            if not str(error).startswith(f"{op}: "):
                raise
            return type(error), str(error)

    on_numpy, on_torch = map(outcome, FRAMEWORKS.values())
    assert on_numpy == on_torch
    return on_numpy


def assert_refused(op, changes, error, message):
    found = refusal(op, changes)
    assert found, f"{op} accepts {changes}"
    assert found[0] is error
    assert re.match(".*".join(map(re.escape, f"{op}: {message}".split(" ~ "))), found[1]), found[1]


def test_each_operator_here_has_a_good_call_and_a_wrong_one():
    assert GOOD.keys() == WRONG_VALUES.keys() | WRONG_TYPES.keys()
    assert [op for op in GOOD if refusal(op, {})] == []


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [
        pytest.param(op, changes, error, message, id=f"{op}-{'-'.join(changes)}")
        for error, table in ((ValueError, WRONG_VALUES), (TypeError, WRONG_TYPES))
        for op, rows in table.items()
        for changes, message in rows
    ],
)
def test_message_says_what_to_fix(op, changes, error, message):
    assert_refused(op, changes, error, message)


@each_op
def test_a_required_array_is_neither_none_nor_a_list(op):
    for name in arrays_of(GOOD[op]).keys() & GOOD[op].keys():
        values = GOOD[op][name].tolist()
        assert_refused(op, {name: values}, TypeError, f"{name} must be an array, got ~ Convert")
        if name not in registry.contract(op).defaults:
            assert_refused(op, {name: None}, TypeError, f"{name} must be an array, got None. Pass")


@each_op
def test_no_argument_may_be_nan(op):
    for name in registry.contract(op).parameters:
        _, message = refusal(op, {name: nan})
        assert re.match(rf"{op}: {name} must .*got nan\.", message), message


@each_op
def test_no_argument_may_be_complex(op):
    for name in registry.contract(op).parameters:
        shape = getattr(GOOD[op].get(name), "shape", (2, 5, 6))
        _, message = refusal(op, {name: np.ones(shape, np.complex64)})
        assert re.match(rf"{op}: {name} must .*got .*complex64", message), message


@each_op
def test_frameworks_may_not_be_mixed(op):
    first, *others = arrays_of(GOOD[op])
    for odd in others:
        mixed = map_arrays(lambda path, x, odd=odd: x if path == odd else torch.tensor(x), GOOD[op])
        with pytest.raises(TypeError, match=f"{first} is a torch array, but {odd} is a numpy.*one"):
            opspec.get(op)(**mixed)


ARRAYS = st.builds(
    np.ones,
    st.lists(st.sampled_from([0, 1, 2, 3, 5]), max_size=4),
    st.sampled_from(["float32", "float64", "float16", "int64", "uint8", "bool", "complex64"]),
)
PLAIN = st.sampled_from([None, True, 0, 1, -1, 2, 2**63, 2**70, 0.5, 1e38, -inf, 1j, "", "max", {}])
ANYTHING = ARRAYS | PLAIN | st.lists(ARRAYS | PLAIN, max_size=3)


@each_op
@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(data=st.data())
def test_any_argument_is_taken_or_refused_alike(op, data):
    name = data.draw(st.sampled_from(registry.contract(op).parameters))
    value = data.draw(ANYTHING)
    if name == "weights" and data.draw(st.booleans()):
        weights = GOOD[op][name]
        value = weights._replace(**{data.draw(st.sampled_from(weights._fields)): value})
    refusal(op, {name: value})


@pytest.mark.parametrize("op", ["cross_entropy", "linear_cross_entropy"])
def test_a_label_out_of_range_is_nan_once_compiled(op):
    name, array = next(iter(GOOD[op].items()))
    labels = np.array([0, 99, -1, -100, 2**40])
    arguments = converted(torch.tensor, op, **{name: ones(5, array.shape[1])}, labels=labels)
    compiled = torch.compile(opspec.get(op), fullgraph=True, backend="aot_eager")
    uniform = np.log(3 if op == "cross_entropy" else 5)
    losses = compiled(**arguments, reduction="none")
    np.testing.assert_allclose(losses, [uniform, nan, nan, 0, nan], rtol=1e-6)


def read_only(array):
    if isinstance(array, torch.Tensor):
        with torch.inference_mode():
            return array.clone()
    array.flags.writeable = False
    return array


def broadcast(array):
    if isinstance(array, torch.Tensor):
        return array[:1].expand(3)
    return np.lib.stride_tricks.as_strided(array, strides=(0,))


@each_framework
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda last, _: last[:2], r"exp_avg_sqs\.1 must have shape \(3,\)"),
        (lambda last, _: last > 0, r"exp_avg_sqs\.1 must have dtype float32"),
        (lambda last, _: read_only(last), r"exp_avg_sqs\.1 .* read-only. Pass a copy"),
        (lambda last, _: broadcast(last), r"exp_avg_sqs\.1 .* a broadcast. Pass a copy"),
        (lambda _, moment: moment, r"exp_avg_sqs\.1 and exp_avgs\.1 are one array"),
    ],
    ids=["shape", "dtype", "read-only", "broadcast", "twice"],
)
def test_a_refused_adamw_step_changes_nothing(convert, spoil, message):
    state = converted(convert, "adamw")
    first, last = state["exp_avg_sqs"]
    state["exp_avg_sqs"] = [first, spoil(last, state["exp_avgs"][1])]
    with pytest.raises((TypeError, ValueError), match=message):
        opspec.get("adamw")(**state)
    assert all((array == 1).all() for array in arrays_of(state).values())


@each_framework
def test_a_skipped_adamw_step_changes_nothing(convert):
    grads = [inf * ones(2, 3), nan * ones(3)]
    state = converted(convert, "adamw", grads=grads, skip=bools())
    opspec.get("adamw")(**state)
    del state["grads"]
    assert all((array == 1).all() for array in arrays_of(state).values())


def test_adamw_updates_parameters_and_autograd_notices():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    twin, x = copy.deepcopy(model), torch.randn(4, 3, requires_grad=True)
    for each in (model, twin):
        each(x).square().sum().backward()
    stale = model(x).sum()

    params = list(model.parameters())
    moments = ([torch.zeros_like(p) for p in params] for _ in range(2))
    opspec.get("adamw")(params, [p.grad for p in params], *moments, torch.tensor(0), lr=0.1)
    torch.optim.AdamW(twin.parameters(), lr=0.1).step()

    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert all(p.is_leaf and p.requires_grad for p in params)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()

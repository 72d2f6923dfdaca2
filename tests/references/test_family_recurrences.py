"""The recurrences against transformers and ONNX, cut in two, in graphs, and as the suite judges."""

import inspect
import itertools
import warnings

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from transformers.models.mamba import modeling_mamba as mamba
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

import opspec
from opspec._dispatch import registry
from opspec_conformance import check
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.suite import suite_for

CONV, SCAN, DELTA = "causal_conv1d", "selective_scan", "gated_delta_rule"
WHOLE = {
    "conv": f"{CONV}/float64/length=150,bias=normal,state=normal,activation=silu",
    "mamba2": f"{SCAN}/float64/length=150,ratio=2,parameters=own,d=normal,dt_bias=normal,"
    "softplus=true,gate=normal,state=normal",
    "mamba": f"{SCAN}/float64/length=150,ratio=2,width=1,a=column,parameters=own,d=normal,"
    "dt_bias=normal,softplus=true,gate=normal,state=normal",
    "delta": f"{DELTA}/float64/length=150,ratio=2,gates=own,state=normal,normalize=true",
    "kimi": f"{DELTA}/float64/length=150,ratio=2,decays=row,gates=own,state=normal,scale=0.3",
}
SEQUENCES = ("x", "dt", "b", "c", "gate", "q", "k", "v", "log_decay", "beta")
each_form = pytest.mark.parametrize("case", WHOLE.values(), ids=WHOLE)


def fallback_of(op, framework):
    kernels = (each.kernel for each in registry.kernels(framework))
    return next(each for each in kernels if (each.op, each.name) == (op, "reference"))


def reference(name):
    return opspec.get(name.partition("/")[0], backend="reference")


def arguments_of(case):
    return Case.parse(case).build().arguments


def converted(arguments, convert):
    return {n: convert(x) if hasattr(x, "shape") else x for n, x in arguments.items()}


def part(arguments, steps):
    return {n: x[:, steps] if n in SEQUENCES else x for n, x in arguments.items()}


def assert_close(got, expected, tolerance):
    for mine, theirs in zip(got, expected, strict=True):
        mine, theirs = (np.asarray(torch.as_tensor(x).detach(), "f8") for x in (mine, theirs))
        assert mine.shape == theirs.shape
        np.testing.assert_allclose(mine, theirs, 0, tolerance * np.abs(theirs).max(initial=0))


# The formulas as they are specified, in PyTorch. `twist` names a departure from them.


def conv_formula(x, weight, bias=None, state=None, activation=None, twist=""):
    if twist == "channels-first" and x.shape[1] == x.shape[2]:
        y, last = conv_formula(x.mT, weight, bias, state, activation)
        return y.mT, last
    weight = weight.T if twist == "torch-weight" and len(set(weight.shape)) == 1 else weight
    history, step = len(weight) - 1, 2 if twist == "dilated" else 1
    rows = torch.cat([x.new_zeros(len(x), history, x.shape[2]) if state is None else state, x], 1)
    if twist == "long-state" and history:
        rows = torch.cat([rows[:, 1:history], rows[:, :1] * 0, x], 1)
    wide = torch.nn.functional.pad(rows, (0, 0, history * (step - 1), 0))
    y = sum(w * wide[:, j * step :][:, : x.shape[1]] for j, w in enumerate(weight))
    y = y if bias is None else y + bias
    return torch.nn.functional.silu(y) if activation else y, rows[:, x.shape[1] :]


def head_order(heads, groups, twist):
    index = torch.arange(heads)
    return index % groups if twist == "ggml-heads" else index // (heads // groups)


def flipped(state, twist):
    return state.mT if twist == "transposed" and state.shape[2] == state.shape[3] else state


def scan_formula(
    x, dt, a, b, c, d=None, dt_bias=None, softplus=False, gate=None, state=None, twist=""
):
    order = head_order(x.shape[2], b.shape[2], twist)
    b, c, y = b[:, :, order], c[:, :, order], torch.zeros_like(x)
    step = dt if dt_bias is None else dt + dt_bias
    step = step.exp().log1p() if softplus or twist == "ggml-softplus" else step
    step = step.clamp(min=1e-3) if twist == "limited" else step
    a = (-a.exp() if twist == "log" else a).reshape(len(a), 1, -1)
    s = x.new_zeros(len(x), *x.shape[2:], b.shape[3]) if state is None else flipped(state, twist)
    for t in range(x.shape[1]):
        size = step[:, t, :, None, None]
        s = (size * a).exp() * s + size * torch.einsum("bhp,bhn->bhpn", x[:, t], b[:, t])
        y[:, t] = torch.einsum("bhpn,bhn->bhp", s, c[:, t])
        s = s.bfloat16().to(s.dtype) if twist == "bfloat16-state" else s
    y = y if d is None else y + d[:, None] * x
    return y if gate is None else y * torch.nn.functional.silu(gate), flipped(s, twist)


def delta_formula(q, k, v, log_decay, beta, state=None, scale=None, normalize=False, twist=""):
    if normalize:
        eps = 1e-5 if twist == "vllm-eps" else 1e-6
        q, k = (x * (x.square().sum(-1, keepdim=True) + eps).rsqrt() for x in (q, k))
    order = head_order(v.shape[2], k.shape[2], twist)
    q, k, y = q[:, :, order], k[:, :, order], torch.zeros_like(v)
    log_decay = -torch.nn.functional.softplus(log_decay) if twist == "raw" else log_decay
    decay = log_decay if twist == "factor" else log_decay.exp()
    decay = decay[..., None] if decay.ndim == 4 else decay[..., None, None]
    s = v.new_zeros(len(v), *k.shape[2:], v.shape[3]) if state is None else flipped(state, twist)
    for t in range(v.shape[1]):
        s = decay[:, t] * s
        u = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], s))
        s = s + torch.einsum("bhk,bhv->bhkv", k[:, t], u)
        y[:, t] = torch.einsum("bhk,bhkv->bhv", q[:, t], s)
    return y * (q.shape[3] ** -0.5 if scale is None else scale), flipped(s, twist)


FORMULAS = {CONV: conv_formula, SCAN: scan_formula, DELTA: delta_formula}


def with_gradients(function, inputs):
    """The results, and the gradient of each of `inputs.needs`, by PyTorch's autograd."""
    given = converted(inputs.arguments, lambda x: torch.tensor(x, requires_grad=True))
    results = function(**given)
    cotangents = [torch.tensor(x) for x in inputs.cotangents.values()]
    return *results, *torch.autograd.grad(results, [given[n] for n in inputs.needs], cotangents)


@each_form
def test_results_and_both_gradients_agree_with_the_formula(case):
    inputs, op = Case.parse(case).build(), case.partition("/")[0]
    expected = with_gradients(FORMULAS[op], inputs)
    assert_close(with_gradients(opspec.get(op), inputs), expected, 1e-12)
    (kernel,) = (each.kernel for each in registry.kernels("reference") if each.kernel.op == op)
    cotangent = tuple(inputs.cotangents.values())
    found = kernel.backward(cotangent, None, needs=inputs.needs, **inputs.arguments)
    assert_close([*reference(op)(**inputs.arguments), *found.values()], expected, 1e-12)


@each_form
@pytest.mark.parametrize("cuts", [(0,), (1,), (2, 3, 4), (63, 64, 65), (149,), (150,)], ids=str)
def test_a_sequence_that_is_cut_anywhere_gives_the_same(case, cuts):
    given = arguments_of(case)
    state, outputs = given["state"], []
    for start, stop in itertools.pairwise([0, *cuts, 150]):
        y, state = reference(case)(**part(given, slice(start, stop)) | {"state": state})
        outputs.append(y)
    assert_close([np.concatenate(outputs, 1), state], reference(case)(**given), 1e-13)


@pytest.mark.parametrize("form", ["delta", "kimi"])
def test_a_log_decay_of_minus_infinity_starts_afresh(form):
    given = arguments_of(WHOLE[form])
    given["log_decay"][:, 70] = -np.inf
    y, state = reference(DELTA)(**given)
    fresh = reference(DELTA)(**part(given, slice(70, None)) | {"state": None})
    assert_close([y[:, 70:], state], fresh, 1e-13)


@each_form
def test_the_last_state_keeps_no_larger_array_alive(case):
    _, state = opspec.get(case.partition("/")[0])(**converted(arguments_of(case), torch.tensor))
    assert state.untyped_storage().nbytes() == state.nbytes


# transformers


def tensors(form, **changes):
    return converted(arguments_of(WHOLE[form]), lambda x: torch.tensor(x).float()) | changes


def test_the_convolution_agrees_with_transformers():
    a = tensors("conv")
    x, weight, state = a["x"].mT, a["weight"].T, a["state"].mT.clone()
    y = inspect.unwrap(qwen.causal_conv1d_update)(x, state, weight, a["bias"], "silu")
    assert_close(opspec.get(CONV)(**a), [y.mT, state.mT], 1e-6)
    y = inspect.unwrap(qwen.causal_conv1d_fn)(x, weight, a["bias"], "silu")
    assert_close(opspec.get(CONV)(**a | {"state": None})[:1], [y.mT], 1e-6)


def mamba2_scan(x, dt, a, b, c, d=None, dt_bias=None, softplus=False, state=None):
    y, state = inspect.unwrap(mamba2.mamba2_chunk_scan)(
        x, dt, a, b, c, 256, d, dt_bias, state, softplus, return_final_states=True
    )
    return y.to(x.dtype), state


def test_the_scan_agrees_with_transformers():
    a = tensors("mamba2")
    del a["gate"]
    assert_close(opspec.get(SCAN)(**a), mamba2_scan(**a), 2e-6)
    a = tensors("mamba", state=None)
    a |= {name: a[name][:, :, :1] for name in "bc"}
    x, gate, b, c = (a[name].flatten(2).mT for name in ("x", "gate", "b", "c"))
    y, state = inspect.unwrap(mamba.mamba_selective_scan)(
        x, a["dt"].mT, a["a"], b, c, a["d"], gate, a["dt_bias"], True, True
    )
    assert_close(opspec.get(SCAN)(**a), [y.mT[..., None], state[:, :, None]], 2e-6)


def qwen_rule(name):
    def kernel(q, k, v, log_decay, beta, state=None, normalize=False):
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": normalize}
        function = inspect.unwrap(getattr(qwen, f"torch_{name}_gated_delta_rule"))
        return function(q, k, v, log_decay, beta, initial_state=state, **options)

    return kernel


@pytest.mark.parametrize("name", ["chunk", "recurrent"])
def test_the_delta_rule_agrees_with_transformers(name):
    a = tensors("delta")
    del a["scale"]
    assert_close(opspec.get(DELTA)(**a), qwen_rule(name)(**a), 2e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_transformers_chunked_kernels_pass_with_their_gradients(dtype):
    for op, kernel, factors in (
        (DELTA, qwen_rule("chunk"), "length=130,log_decay=resets,state=normal,normalize=true"),
        (DELTA, qwen_rule("chunk"), "length=130,log_decay=none,keys=repeated,beta=ones"),
        (SCAN, mamba2_scan, "length=300,dt=strong,d=normal,state=normal"),
    ):
        report = check(op, kernel, framework="torch", cases=[f"{op}/{dtype}/{factors}"])
        assert report.ok, report
        assert report.results[0].gradients


# ONNX


def onnx_conv(x, weight, bias=None, state=None, *, activation=b"none", dilation=1):
    taps = np.zeros(((weight.shape[2] - 1) * dilation + 1, len(weight)), weight.dtype)
    taps[::dilation] = weight[:, 0].T
    y, state = reference(CONV)(
        x.mT, taps, bias, state=None if state is None else state.mT,
        activation=None if activation == b"none" else "silu",
    )  # fmt: skip
    return y.mT, state.mT


def onnx_attention(
    q, k, v, state=None, decay=None, beta=None, *,
    q_num_heads, kv_num_heads, v_num_heads=0, update_rule=b"gated_delta", scale=0.0, chunk_size=0,
):  # fmt: skip
    """Where queries share a state, each gets a copy of it. With no `beta` it is the scan."""
    (batch, length, _), heads = q.shape, v_num_heads or kv_num_heads
    copies = max(q_num_heads // heads, 1)

    def split(x, count):
        return x.reshape(batch, length, count, x.shape[2] // count).repeat(copies, 2)

    q, k, v = split(q, q_num_heads)[:, :, ::copies], split(k, kv_num_heads), split(v, heads)
    decay = split(np.zeros((batch, length, heads), q.dtype) if decay is None else decay, heads)
    dtype = q.dtype if state is None else state.dtype
    state = None if state is None else state.astype("f4").repeat(copies, 1)
    scale = scale or q.shape[3] ** -0.5
    if beta is not None:
        beta = np.broadcast_to(beta, (batch, length, heads)).repeat(copies, 2)
        decay = decay[..., 0] if decay.shape[3] == 1 else decay
        y, state = reference(DELTA)(q, k, v, decay, beta, state=state, scale=scale)
    elif decay.shape[3] == 1:
        step = np.maximum(-decay[..., 0].astype("f4"), 1e-12)
        y, state = reference(SCAN)(
            v / step[..., None], step, -np.ones(v.shape[2], "f4"), k.astype("f4"),
            q.astype("f4") * scale, state=None if state is None else state.mT,
        )  # fmt: skip
        state = state.mT
    else:
        return None  # A decay for each row that changes freely from step to step, with no delta.
    y = y.reshape(batch, length, v.shape[2] * v.shape[3])
    return y.astype(q.dtype), state[:, ::copies].astype(dtype)


@pytest.mark.parametrize(
    ("operator", "glue", "least"),
    [("CausalConvWithState", onnx_conv, 17), ("LinearAttention", onnx_attention, 24)],
)
def test_onnx_node_cases(operator, glue, least):
    with warnings.catch_warnings(action="ignore"):  # Building the cases overflows on purpose.
        cases = load_model_tests(kind="node")
    compared = 0
    for case in cases:
        node = case.model.graph.node[0]
        if node.op_type != operator or "_expanded" in case.name:
            continue
        ((inputs, expected),) = case.data_sets
        arrays = (numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in inputs)
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        got = glue(*(next(arrays) if name else None for name in node.input), **attributes)
        if got is not None:
            got = [x for x, name in zip(got, node.output, strict=False) if name]
            assert_close(got, expected[: len(got)], 2e-3 if got[0].itemsize == 2 else 2e-6)
            compared += 1
    assert compared >= least


# Refusals


@pytest.mark.parametrize(
    ("form", "name", "change", "message"),
    [
        ("conv", "weight", np.transpose, r"got shape \(10, 4\). If either has its channels first"),
        ("conv", "weight", lambda w: w[:0], "weight has no taps"),
        ("conv", "state", lambda s: s[:, 1:], r"state must have shape \(2, 3, 10\)"),
        ("conv", "state", np.float32, "state must have dtype float64"),
        ("conv", "bias", lambda b: b[1:], "bias must have shape"),
        ("conv", "activation", lambda _: "gelu", 'activation must be "silu" or None, got .gelu'),
        ("mamba2", "dt", lambda dt: dt.mT, "dt must have shape"),
        ("mamba2", "a", lambda a: a[1:], r"a must have shape \(4,\), .* or \(4, 8\); got \(3,\)"),
        ("mamba2", "a", lambda _: np.ones((4, 8)), "needs P = 1"),
        ("mamba2", "b", lambda b: b[:, :, [0, 1, 1]], "4 heads, which is no multiple of the 3"),
        ("mamba2", "b", lambda b: b[:, 1:], "with the batch and length of x"),
        ("mamba2", "b", lambda b: b[:, :, :0], "b has 0 heads"),
        ("mamba2", "c", lambda c: c[..., 1:], "c must have shape .* like b"),
        ("mamba2", "d", lambda d: d[1:], "d must have shape"),
        ("mamba2", "dt_bias", np.float16, "dt_bias must have dtype"),
        ("mamba2", "gate", lambda g: g[1:], "gate must have shape"),
        ("mamba2", "softplus", int, "softplus must be True or False"),
        ("mamba2", "state", lambda s: s.mT, r"which is \(batch, heads, P, N\)"),
        ("delta", "k", lambda k: k[..., 1:], "k must have shape .* like q"),
        ("delta", "v", lambda v: v[:, :, 1:], "3 heads, which is no multiple of the 2"),
        ("delta", "v", lambda v: v[..., :0], "v has 0 values a head"),
        ("delta", "beta", lambda b: b[..., None], "beta must have shape"),
        ("delta", "log_decay", lambda g: g[..., None], r"or \(2, 150, 4, 8\), one for each row"),
        ("delta", "state", lambda s: s.mT, r"which is \(batch, heads, K, V\)"),
        ("delta", "state", np.float16, "state must have dtype float64, got float16"),
        ("delta", "scale", lambda _: "1", "scale must be a Python float"),
        ("delta", "normalize", int, "normalize must be True or False"),
    ],
)
def test_refusals(form, name, change, message):
    given = arguments_of(WHOLE[form])
    with pytest.raises((TypeError, ValueError), match=message):
        reference(WHOLE[form])(**given | {name: change(given[name])})


# Graphs


@pytest.mark.parametrize(
    "framework", ["tf", "paddle", pytest.param("torch", marks=pytest.mark.extended)]
)
@pytest.mark.parametrize("form", ["mamba2", "mamba", "delta"])
def test_a_graph_of_unknown_length_loops_in_both_passes(form, framework):
    case = WHOLE[form].replace("float64", "float32") + ",calls=traced"
    op = case.partition("/")[0]
    kernel = fallback_of(op, framework)
    report = check(kernel, cases=[case])
    assert [(result.status, result.gradients) for result in report.results] == [("passed", True)]


@pytest.mark.parametrize(
    "case",
    [
        "selective_scan/float16/length=0,gate=normal,state=normal",
        "selective_scan/float32/batch=0",
        "selective_scan/bfloat16/length=0,width=1,a=column",
        "gated_delta_rule/bfloat16/length=0,state=normal",
        "gated_delta_rule/float32/length=0",
        "gated_delta_rule/bfloat16/batch=0",
    ],
)
def test_a_paddle_graph_takes_gradients_of_an_empty_batch_or_sequence(case):
    op = case.partition("/")[0]
    kernel = fallback_of(op, "paddle")
    report = check(kernel, cases=[f"{case},calls=traced"])
    assert [(result.status, result.gradients) for result in report.results] == [("passed", True)]


def test_a_graph_of_known_length_does_not_grow_with_it():
    import tensorflow as tf

    def size(length):
        given = converted(part(arguments_of(WHOLE["mamba"]), slice(length)), tf.constant)
        graph = tf.function(lambda: opspec.get(SCAN)(**given)).get_concrete_function().graph
        return len(graph.get_operations())

    assert size(150) == size(10)


# The suite


def mistakes(report):
    faults = suite_for(registry.contract(report.results[0].op)).faults
    names = {fault.mistake: fault.name for fault in faults}
    return [cause.suggestion and names.get(cause.suggestion.mistake) for cause in report.causes]


def twisted(op, twist):
    def kernel(*args, **kwargs):
        given = registry.contract(op).bind(args, kwargs)
        first = next(iter(given.values()))
        wide = converted(given, lambda x: torch.tensor(x.astype(np.float64)))
        y, state = FORMULAS[op](**wide, twist=twist)
        return y.numpy().astype(first.dtype), state.numpy().astype("f4")

    return kernel


@pytest.mark.parametrize(
    ("op", "twist", "name"),
    [
        (CONV, "", None),
        (CONV, "channels-first", "layout-swapped:channels-first"),
        (CONV, "torch-weight", "weight-transposed"),
        (CONV, "dilated", "taps-dilated"),
        (CONV, "long-state", "state-shifted"),
        (SCAN, "", None),
        (SCAN, "log", "decay-form:logarithm"),
        (SCAN, "limited", "step-limited"),
        (SCAN, "ggml-softplus", "softplus-always"),
        (SCAN, "ggml-heads", "heads-interleaved"),
        (SCAN, "transposed", "state-transposed"),
        (DELTA, "", None),
        (DELTA, "factor", "decay-form:factor"),
        (DELTA, "raw", "decay-form:raw"),
        (DELTA, "transposed", "state-transposed"),
        (DELTA, "ggml-heads", "heads-interleaved"),
        (DELTA, "vllm-eps", "eps-wrong"),
    ],
)
def test_a_convention_is_named(op, twist, name):
    report = check(op, twisted(op, twist), dtypes=["float32"], level="quick")
    assert mistakes(report) == [name] * bool(twist), report


def test_a_state_that_is_updated_in_place_is_named():
    def kernel(x, weight, bias=None, state=None, activation=None):
        y, last = reference(CONV)(x, weight, bias, state=state, activation=activation)
        if state is not None:
            state[...] = last
        return y, last

    report = check(CONV, kernel, dtypes=["float32"], level="quick")
    assert mistakes(report) == ["input-overwritten"], report


LONG = "batch=1,length=4096,{},state=normal,gradients=off"
WEAK = {SCAN: "groups=1,dt=weak", DELTA: "key_heads=1,log_decay=weak,beta=small"}


def test_a_narrow_state_is_named():
    cases = [
        f"{SCAN}/bfloat16/{LONG.format(WEAK[SCAN]).replace('4096', n)}" for n in ("1025", "700")
    ]
    report = check(SCAN, twisted(SCAN, "bfloat16-state"), cases=cases)
    assert mistakes(report) == ["narrow-state"], report


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("op", "decay"), [(SCAN, "a"), (DELTA, "log_decay")])
@pytest.mark.parametrize("kept", [0.0, 0.8, 1.0])
def test_a_weak_decay_may_not_be_lost_over_4096_steps(op, decay, dtype, kept):
    def kernel(*args, **kwargs):
        given = registry.contract(op).bind(args, kwargs)
        return reference(op)(**given | {decay: given[decay] * kept})

    report = check(op, kernel, cases=[f"{op}/{dtype}/{LONG.format(WEAK[op])}"])
    assert report.results[0].status == ("passed" if kept == 1 else "failed")


@pytest.mark.parametrize(("op", "decay"), [(SCAN, "a"), (DELTA, "log_decay")])
def test_a_decay_lost_in_16_bits_is_named_and_not_blamed_on_mixed_dtypes(op, decay):
    def kernel(*args, **kwargs):
        given = registry.contract(op).bind(args, kwargs)
        return reference(op)(**given | {decay: given[decay] * (args[0].itemsize > 2)})

    report = check(op, kernel, dtypes=["bfloat16"], level="quick")
    assert mistakes(report) == ["decay-lost:ignored"], report
    assert "mixed-dtypes" not in str(report)


def test_a_state_is_not_a_mixed_dtype():
    cases = [f"{DELTA}/bfloat16/{gates}state=normal" for gates in ("", "gates=own,")]
    report = check(DELTA, reference(DELTA), cases=cases, leaves_open=["mixed-dtypes"])
    assert [result.status for result in report.results] == ["unjudged", "passed"]


@pytest.mark.parametrize(("form", "decay"), [("mamba2", "a"), ("delta", "log_decay")])
def test_the_fallback_keeps_the_digits_of_a_strong_decays_gradient(form, decay):
    op, given = WHOLE[form].partition("/")[0], arguments_of(WHOLE[form])
    given[decay] = np.full_like(given[decay], -12.0)
    given |= {"dt": np.ones_like(given["dt"])} if op == SCAN else {}

    def gradient(dtype):
        arrays = converted(given, lambda x: x.astype(dtype))
        y, state = reference(op)(**arrays)
        backward = fallback_of(op, "reference").backward
        return [backward((np.ones_like(y), None), (y, state), **arrays, needs=[decay])[decay]]

    assert_close(gradient("float32"), gradient("float64"), 1e-3)


@pytest.mark.parametrize("softplus", [False, True])
def test_padding_as_the_manual_gives_it_leaves_the_state_alone(softplus):
    given = arguments_of(WHOLE["mamba2"]) | {"softplus": softplus}
    given["dt"] = abs(given["dt"]) + abs(given["dt_bias"])
    given["dt"][:, 100:] = -1e4 if softplus else -given["dt_bias"]
    expected = reference(SCAN)(**part(given, slice(100)))[1]
    assert_close([reference(SCAN)(**given)[1]], [expected], 1e-12)


@pytest.mark.parametrize("precision", ["strict", "relaxed"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_zeros_do_not_pass_where_the_bounds_have_grown_useless(dtype, precision):
    def zeros(*args, **kwargs):
        return tuple(map(np.zeros_like, reference(DELTA)(*args, **kwargs)))

    case = f"{DELTA}/{dtype}/" + LONG.format("key_heads=1,log_decay=none,keys=few,beta=up_to_two")
    (result,) = check(DELTA, zeros, cases=[case], precision=precision).results
    assert result.status == "failed" or (precision, result.status) == ("relaxed", "unjudged")

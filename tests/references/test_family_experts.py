"""`route` and `grouped_linear` against PyTorch and transformers, alone and as a layer."""

import math
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import DeepseekV3Config, GptOssConfig, Qwen3NextConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts, GptOssTopKRouter
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextExperts, Qwen3NextTopKRouter

import opspec
from opspec._dispatch import registry
from opspec_conformance import check
from opspec_conformance.ops.route import likeliest_groups

QUICK = {"framework": "torch", "level": "quick"}
route, grouped_linear, glu = map(opspec.get, ["route", "grouped_linear", "glu"])


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def randomised(module):
    torch.manual_seed(0)
    for tensor in (*module.parameters(), *module.buffers()):
        torch.nn.init.normal_(tensor, std=0.3)
    return module


def assert_same_with_gradients(ours, theirs, leaves):
    cotangent = torch.randn_like(theirs)
    pairs = ((y, *torch.autograd.grad(y, leaves, cotangent)) for y in (ours, theirs))
    for got, expected in zip(*pairs, strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-6 * expected.abs().max().item())


# Routing


def torch_route(rated=2, excluded=-math.inf, guard=0.0, scales=lambda normalize: True):
    """It gives the experts from worst to best, and prefers the last of equal ones."""

    def top(x, k):
        return x.sort(stable=True).indices[..., -k:]

    def kernel(
        logits, k, score="softmax", bias=None, groups=1, keep_groups=1, normalize=True, scale=1.0
    ):
        p = wide(logits).sigmoid() if score == "sigmoid" else wide(logits).softmax(-1)
        c = p.detach() + (0 if bias is None else bias)
        if groups > 1:
            runs = c.unflatten(1, (groups, -1))
            kept = top(runs.topk(rated).values.sum(-1), keep_groups)
            is_out = torch.ones(len(c), groups, dtype=torch.bool).scatter(1, kept, False)
            c = runs.masked_fill(is_out[..., None], excluded).flatten(1)
        weights = p.gather(1, experts := top(c, k))
        weights = weights / (weights.sum(1, keepdim=True) + guard) if normalize else weights
        return (weights * (scale if scales(normalize) else 1)).to(logits.dtype), experts

    return kernel


def test_another_order_and_other_ties_pass_with_their_gradients():
    report = check("route", torch_route(), dtypes=["float64", "float32", "bfloat16"], **QUICK)
    assert report.ok, report
    assert {result.status for result in report.results} == {"passed"}


SIZES = {"hidden_size": 24, "num_experts_per_tok": 3}
QWEN = Qwen3NextConfig(**SIZES, num_experts=8, moe_intermediate_size=20)
GPT_OSS = GptOssConfig(**SIZES, num_local_experts=8, intermediate_size=20)
DEEPSEEK = DeepseekV3Config(**SIZES, n_routed_experts=16, n_group=4, topk_group=2)


@pytest.mark.parametrize(
    ("router", "options"),
    [
        (Qwen3NextTopKRouter(QWEN), {}),
        (GptOssTopKRouter(GPT_OSS), {}),
        (
            DeepseekV3TopkRouter(DEEPSEEK),
            {"score": "sigmoid", "groups": 4, "keep_groups": 2, "scale": 2.5},
        ),
    ],
)
def test_the_routers_of_transformers(router, options):
    logits, weights, experts = randomised(router)(torch.randn(200, 24))
    ours = route(logits, k=3, bias=getattr(router, "e_score_correction_bias", None), **options)
    assert torch.equal(ours[1].sort().values, experts.sort().values)
    dense = (torch.zeros_like(logits).scatter(1, e, w) for w, e in (ours, (weights, experts)))
    assert_same_with_gradients(*dense, [logits])


def verdict(case, pick):
    """On a kernel whose weights follow from `pick(logits)`, so that only that can be wrong."""

    def kernel(logits, k, score="softmax", groups=1, keep_groups=1):
        p = logits.sigmoid() if score == "sigmoid" else logits.softmax(-1)
        weights = p.gather(1, experts := pick(logits.detach()))
        return weights / weights.sum(1, keepdim=True), experts

    return check("route", kernel, framework="torch", cases=[f"route/float32/{case}"]).results[0]


def test_a_near_tie_may_go_the_wrong_way():
    strayed = []

    def pick(logits):
        coarse = logits.round()
        experts = (1000 * coarse.double() - 1e6 * (logits - coarse)).topk(2).indices
        strayed.append(logits.gather(1, experts).double().sum() < logits.topk(2)[0].double().sum())
        return experts

    assert verdict("tokens=64,values=near", pick).status == "passed"
    assert all(strayed)


def always(*experts):
    return lambda logits: torch.tensor(experts).expand(len(logits), -1).contiguous()


GROUPS = "values=zeros,groups=4,keep_groups=2,k=3"


@pytest.mark.parametrize(
    ("case", "pick", "status"),
    [
        ("plain", lambda logits: logits.topk(2).indices.flip(1), "passed"),
        ("plain", lambda logits: logits.topk(3).indices[:, ::2], "failed"),
        ("plain", lambda logits: logits.topk(1).indices.repeat(1, 2), "failed"),
        # A small probability has a small error, so the tail must be in order too.
        ("experts=60,k=16", lambda x: x.topk(17).indices[:, [*range(15), 16]], "failed"),
        ("values=zeros", always(15, 3), "passed"),
        ("values=zeros", always(3, 3), "failed"),
        (GROUPS, always(15, 5, 12), "passed"),
        (GROUPS, always(13, 14, 12), "passed"),
        (GROUPS, always(15, 5, 9), "failed"),
        ("groups=4,keep_groups=2,k=3", lambda logits: logits.topk(3).indices, "failed"),
    ],
)
def test_a_choice_passes_only_if_a_tie_allows_it(case, pick, status):
    assert verdict(case, pick).status == status


def test_a_kept_group_that_gives_no_expert_is_inferred():
    """Of two groups that tie for second place, only one leaves the kernel's expert the best."""
    bias = np.float32([4, 4, 5, 1, 3, 3, 0, 0])
    given = {"logits": np.zeros((2, 8), "f"), "bias": bias, "groups": 4, "keep_groups": 2}
    kept = likeliest_groups(given | {"score": "sigmoid"}, np.array([[0], [2]]))
    assert np.sort(kept).tolist() == [[0, 2], [0, 1]]


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "groups": 2}])
def test_experts_are_distinct_whatever_the_logits_hold(options):
    logits = np.float32([[np.nan] * 6, [-np.inf] * 6, [np.inf] * 6, [0, 1, np.nan, 2, 3, 4]])
    with np.errstate(all="ignore"):
        weights, experts = route(logits, k=3, **options)
    assert all(len(set(row) & set(range(6))) == 3 for row in experts.tolist())
    assert np.isnan(weights[[0, 3]]).all()
    assert not weights[1].any()


# Grouped products


def torch_grouped(ends=lambda sizes: sizes.cumsum(0), matrix=lambda weight: weight, rest="zeros"):
    def kernel(x, weight, group_sizes, bias=None):
        if group_sizes.min() < 0 or group_sizes.sum() > len(x):
            raise ValueError("bad sizes")
        stops = ends(group_sizes).long().cummax(0).values
        *parts, padding = wide(x).tensor_split(stops)
        biases = [0] * len(weight) if bias is None else wide(bias)
        maps = [matrix(each.to(padding.dtype)) for each in weight]
        ys = [part @ each + b for part, each, b in zip(parts, maps, biases, strict=True)]
        filler = padding.new_full((len(padding), weight.shape[2]), 0 if rest == "zeros" else 77)
        ys.append(padding @ maps[-1] + biases[-1] if rest == "last" else filler)
        return torch.cat(ys).to(x.dtype)

    return kernel


def test_a_product_for_each_group_agrees_with_the_results_and_the_gradients():
    report = check("grouped_linear", torch_grouped(), dtypes=["float64", "bfloat16"], **QUICK)
    assert report.ok, report


def test_pytorchs_grouped_mm():
    torch.manual_seed(0)
    x, weight = torch.randn(40, 16, requires_grad=True), torch.randn(5, 16, 8, requires_grad=True)
    sizes = torch.tensor([3, 0, 25, 1, 11])
    theirs = F.grouped_mm(x, weight, offs=sizes.cumsum(0).int())
    assert_same_with_gradients(grouped_linear(x, weight, sizes), theirs, [x, weight])


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_nan_in_what_is_unused_reaches_nothing(backend):
    x, weight, bias, dy = torch.ones(9, 2), torch.ones(4, 2, 3), torch.ones(4, 3), torch.ones(9, 3)
    x[6:] = dy[6:] = weight[::3] = bias[::3] = math.nan
    arrays = [x, weight, torch.tensor([0, 5, 1, 0]), bias]
    if backend == "reference":  # The contract's own gradient, and not autograd's.
        kernel = next(
            b.kernel for b in registry.kernels(backend) if b.kernel.op == "grouped_linear"
        )
        arrays = [each.numpy() for each in arrays]
        found = kernel.backward(dy.numpy(), None, *arrays, needs=["x", "weight", "bias"])
        y, gradients = grouped_linear(*arrays), found.values()
    else:
        leaves = [each.requires_grad_() for each in (x, weight, bias)]
        y = grouped_linear(*arrays)
        gradients = torch.autograd.grad(y, leaves, dy)
    dx, dweight, dbias = (each.tolist() for each in gradients)
    assert y.tolist() == [[3] * 3] * 6 + [[0] * 3] * 3
    assert dx == [[3] * 2] * 6 + [[0] * 2] * 3
    assert dweight == [[[n] * 3] * 2 for n in (0, 5, 1, 0)]
    assert dbias == [[n] * 3 for n in (0, 5, 1, 0)]


@pytest.mark.parametrize("sizes", [[64] * 32, [2048] + [0] * 31, [1] * 31 + [2017]])
def test_memory_grows_only_as_the_arrays_do(sizes):
    x, weight = np.ones((2048, 64), np.float32), np.ones((32, 64, 64), np.float32)
    run = partial(opspec.get("grouped_linear", backend="reference"), x, weight, np.array(sizes))
    assert (run() == 64).all()
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * (x.nbytes + weight.nbytes)


# The whole layer


def layer(x, weights, experts, first, second, gate, first_bias=None, second_bias=None):
    """An index past the last expert means none. Its rows sort last, and so are padding."""
    order = experts.flatten().argsort()
    tokens, sizes = order // experts.shape[1], experts.flatten().bincount(minlength=len(first))
    sizes = sizes[: len(first)]
    hidden = gate(grouped_linear(x[tokens], first, sizes, first_bias))
    y = grouped_linear(hidden, second, sizes, second_bias) * weights.flatten()[order, None]
    return torch.zeros_like(x).index_add(0, tokens, y)


@pytest.mark.parametrize("drops", [False, True])
def test_qwen3_nexts_layer(drops):
    router, model = randomised(Qwen3NextTopKRouter(QWEN)), randomised(Qwen3NextExperts(QWEN))
    x = torch.randn(37, 24, requires_grad=True)

    def dropped(weights, experts):
        return weights, experts.masked_fill((experts == 2) & drops, 8)

    weights, experts = dropped(*router(x)[1:])
    chosen = dropped(*route(x @ router.weight.T, k=3))
    maps = model.gate_up_proj.mT, model.down_proj.mT
    ours = layer(x, *chosen, *maps, lambda both: glu(*both.chunk(2, -1)))
    leaves = [x, router.weight, *model.parameters()]
    assert_same_with_gradients(ours, model(x, experts, weights), leaves)


def test_gpt_oss_layer():
    router, model = randomised(GptOssTopKRouter(GPT_OSS)), randomised(GptOssExperts(GPT_OSS))
    x = (torch.randn(37, 24) * 3).requires_grad_()

    def gate(both):
        assert both.max() > 7
        return glu(both[:, ::2], both[:, 1::2], alpha=1.702, limit=7.0, up_offset=1.0)

    _, weights, experts = router(x)
    chosen = route(F.linear(x, router.weight, router.bias), k=3)
    biases = model.gate_up_proj_bias, model.down_proj_bias
    ours = layer(x, *chosen, model.gate_up_proj, model.down_proj, gate, *biases)
    leaves = [x, *router.parameters(), *model.parameters()]
    assert_same_with_gradients(ours, model(x, experts, weights), leaves)


# Conventions and refusals


@pytest.mark.parametrize(
    ("op", "kernel", "words"),
    [
        ("route", torch_route(rated=1), "rated by its largest"),
        ("route", torch_route(excluded=0), "experts score 0"),
        ("route", torch_route(guard=1e-20), "1e-20 is added"),
        ("route", torch_route(scales=lambda _: False), "`scale` is not applied"),
        ("route", torch_route(scales=lambda normalize: not normalize), "beside `normalize`"),
        ("grouped_linear", torch_grouped(ends=lambda sizes: sizes), "running ends"),
        (
            "grouped_linear",
            torch_grouped(matrix=lambda w: w.T if len(w) == len(w.T) else w),
            "(out, in)",
        ),
        ("grouped_linear", torch_grouped(rest="last"), "go to the last one"),
        ("grouped_linear", torch_grouped(rest="stale"), "not zeroed"),
    ],
)
def test_a_convention_is_named(op, kernel, words):
    report = check(op, kernel, dtypes=["float32"], gradients=False, **QUICK)
    assert (named := report.causes[0].suggestion), report
    assert words in named.mistake
    assert named.is_convention


@pytest.mark.parametrize(
    ("op", "kernel", "kind"),
    [
        ("route", torch_route(guard=1e-20), "tiny-sums"),
        ("grouped_linear", torch_grouped(rest="stale"), "padding"),
    ],
)
def test_a_kernel_may_leave_its_convention_open(op, kernel, kind):
    report = check(op, kernel, dtypes=["float32"], leaves_open=[kind], **QUICK)
    assert report.ok, report


def test_padding_that_is_left_open_hides_no_other_row():
    def kernel(x, weight, group_sizes):
        y = torch_grouped(rest="stale")(x, weight, group_sizes)
        return y + y[-1:].abs().sum(1, keepdim=True) * (group_sizes.sum() < len(x))

    cases = ["grouped_linear/float32/group_sizes=gaps"]
    report = check(
        "grouped_linear", kernel, framework="torch", leaves_open=["padding"], cases=cases
    )
    assert [result.status for result in report.results] == ["failed"]


def ones(*shape):
    return np.ones(shape, np.float32)


GOOD = {
    "route": {"logits": ones(3, 8), "k": 2},
    "grouped_linear": {"x": ones(5, 3), "weight": ones(2, 3, 4), "group_sizes": np.array([1, 4])},
}


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("route", {"logits": ones(2, 3, 8)}, r"logits must have the axes \(tokens, experts\)"),
        ("route", {"k": 0}, "k must be at least 1, got 0"),
        ("route", {"k": 9}, "k must be at most 8, .* got 9. Experts are the last axis"),
        ("route", {"k": 3, "groups": 4}, "k must be at most 2, .* Keep more groups"),
        ("route", {"groups": 3}, "groups must cut the 8 experts into equal runs"),
        ("route", {"groups": 8, "keep_groups": 2}, "runs of at least 2; got 8"),
        ("route", {"keep_groups": 2}, "keep_groups must be from 1 to 1, got 2"),
        ("route", {"score": "tanh"}, 'score must be "softmax" or "sigmoid"'),
        ("route", {"bias": ones(3, 8)}, r"bias must have shape \(8,\)"),
        ("route", {"normalize": 1}, "normalize must be True or False"),
        ("route", {"scale": None}, "scale must be a Python float"),
        ("grouped_linear", {"weight": ones(2, 4, 3)}, r"in = 3, .* pass its transpose"),
        ("grouped_linear", {"weight": ones(0, 3, 4)}, "weight has no groups"),
        ("grouped_linear", {"bias": ones(4)}, r"bias must have shape \(2, 4\)"),
        ("grouped_linear", {"group_sizes": ones(2)}, "group_sizes must have dtype int64"),
        ("grouped_linear", {"group_sizes": np.arange(3)}, r"group_sizes must have shape \(2,\)"),
        ("grouped_linear", {"group_sizes": np.array([-1, 4])}, "not be negative, got -1"),
        ("grouped_linear", {"group_sizes": np.array([1, 5])}, "add up to 6, but x has only 5"),
        ("grouped_linear", {"group_sizes": np.array([2**62] * 2)}, f"add up to {2**63}"),
    ],
)
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_refusals(op, changes, message, convert):
    def call(given):
        return opspec.get(op)(**{n: convert(x) if np.ndim(x) else x for n, x in given.items()})

    call(GOOD[op])  # So that the bad sizes meet a cached call.
    with pytest.raises((TypeError, ValueError), match=f"{op}: .*{message}"):
        call(GOOD[op] | changes)

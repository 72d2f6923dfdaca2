"""The behaviour that the plugin relies on in each private interface of PyTorch and transformers."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from opspec_torch import private_api

X = torch.tensor([1.0, 2.0])


def seen_under(run, probe):
    """What `probe(x)` gives inside a function that `run` calls."""
    seen = []

    def function(x):
        seen.append(probe(x))
        return x * 2

    run(function)
    return seen[0]


@pytest.mark.parametrize("skips", [False, True])
def test_the_fused_step_moves_by_the_rate_unless_skipped(skips):
    param, moments = X.clone(), ([torch.zeros(2)], [torch.zeros(2)])
    options = {"lr": 0.5, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.0, "eps": 0.0}
    flags = {"amsgrad": False, "maximize": False, "found_inf": torch.tensor(float(skips))}
    private_api.fused_adamw_([param], [X], *moments, [], [torch.ones(())], **options, **flags)
    torch.testing.assert_close(param, X if skips else X - 0.5)


def test_list_operators_write_in_place():
    target = torch.zeros(2)
    private_api.foreach_copy_([target], [X])
    private_api.foreach_mul_([target], 3)
    assert target.tolist() == [3, 6]


def test_an_overflow_is_found_and_backs_the_scale_off():
    grad, found, scale = torch.tensor([4.0, math.inf]), torch.zeros(()), torch.tensor(4.0)
    private_api.check_and_unscale_([grad], found, 1 / scale)
    private_api.update_scale_(scale, torch.zeros((), dtype=torch.int32), found, 2.0, 0.5, 10)
    assert (grad[0], found, scale) == (1, 1, 2)


def test_scaled_mm_takes_two_scales_and_a_bias():
    a, b = (torch.empty(n, 16, dtype=torch.float8_e4m3fn, device="meta") for n in (48, 32))
    scale, bias = torch.ones((), device="meta"), torch.ones(32, dtype=torch.half, device="meta")
    y = private_api.scaled_mm(a, b.t(), scale, scale, bias, out_dtype=torch.half)
    assert (y.shape, y.dtype) == ((48, 32), torch.half)


def test_a_fully_masked_row_gives_zeros():
    hidden, q = torch.full((1, 1, 2, 2), -math.inf), torch.ones(1, 1, 2, 4)
    assert not private_api.safe_softmax(hidden, -1).any()
    assert not private_api.math_attention(q, q, q, hidden, enable_gqa=False)[0].any()


def test_an_unsafe_view_shares_memory_unknown_to_autograd():
    y = private_api.unsafe_view(X, (2, 1))
    assert y.data_ptr() == X.data_ptr()
    assert y._base is None


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    ("probe", "run"),
    [
        (private_api.in_transform, lambda f: torch.vmap(f)(X)),
        (private_api.functionalize_is_active, lambda f: torch.func.functionalize(f)(X)),
        (private_api.in_jit_trace, lambda f: torch.jit.trace(f, X)),
    ],
)
def test_a_transform_or_a_trace_is_seen(probe, run):
    assert not probe()
    assert seen_under(run, lambda x: probe())


@pytest.mark.parametrize(
    ("probe", "mode"),
    [
        (private_api.in_forward_mode, forward_ad.dual_level),
        (private_api.any_autocast_enabled, lambda: torch.autocast("cpu")),
        (private_api.dispatch_mode_count, lambda: FlopCounterMode(display=False)),
    ],
)
def test_a_mode_is_seen(probe, mode):
    assert not probe()
    with mode():
        assert probe()


@pytest.mark.parametrize("retains", [False, True])
def test_backward_retains_graph(retains):
    x, seen = X.clone().requires_grad_(), []
    x.register_hook(lambda _: seen.append(private_api.backward_retains_graph()))
    x.sum().backward(retain_graph=retains)
    assert seen == [retains]


def test_a_batched_tensor_has_no_storage():
    assert private_api.has_storage(X)
    assert not seen_under(lambda f: torch.vmap(f)(X), private_api.has_storage)


def test_export_traces_with_tracer_tensors():
    def export(function):
        module = nn.Module()
        module.forward = function
        torch.export.export(module, (X,), strict=False)

    assert seen_under(export, type) in private_api.TRACER_TENSORS


def test_a_write_is_counted_and_a_false_check_raises():
    x = X.clone()
    private_api.check_in_graph(private_api.version(x) == 0)
    with pytest.raises(RuntimeError):
        private_api.check_in_graph(private_api.version(x.add_(1)) == 0)


def test_trees_are_walked_through_tuples_and_dicts():
    tree = private_api.tree_map_only(int, str, (1, {"a": 2, "b": 0.5}))
    assert private_api.tree_leaves(tree) == ["1", "2", 0.5]


def test_a_constant_runs_once_for_every_size_of_a_dynamic_axis():
    calls = []

    @private_api.constant_when_traced
    def factor():
        calls.append(None)
        return 3

    compiled = torch.compile(lambda x: x * factor(), backend="eager", fullgraph=True)
    for x in (torch.ones(4), torch.ones(5)):
        private_api.mark_dynamic(x, [0])
        assert compiled(x)[0] == 3
    assert len(calls) == 1


@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_the_cpu_says_what_it_multiplies_in(precision):
    assert private_api.cpu_multiplies_in(precision) in (False, True)


def test_a_modules_tables_are_live_and_hold_none():
    layer = nn.Linear(2, 2, bias=False)
    assert list(private_api.own_parameters(layer)) == ["weight", "bias"]
    private_api.own_buffers(layer)["kept"] = X
    private_api.own_modules(layer)["act"] = abs
    assert layer.kept is X
    assert layer.act is abs


def test_buffers_change_device_but_not_dtype():
    module = private_api.FixedDtypeBuffers()
    module.register_buffer("scale", X.clone())
    scale = module.to("meta", torch.half).scale
    assert (scale.device.type, scale.dtype) == ("meta", torch.float32)


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_each_kind_of_hook_is_seen(kind):
    module = nn.Identity()
    assert not private_api.has_hooks(module)
    assert not private_api.has_global_hooks()
    with getattr(module, f"register_{kind}_hook")(print):
        assert private_api.has_hooks(module)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert private_api.has_global_hooks()


def test_a_hook_is_removed_from_a_copy_without_its_handle():
    module = nn.Identity()
    module.register_forward_pre_hook(print, with_kwargs=True)
    twin = copy.deepcopy(module)
    private_api.remove_pre_hook(twin, print)
    assert [private_api.has_pre_hook(each, print) for each in (module, twin)] == [True, False]


def test_a_models_attention_and_loss_are_read_and_replaced():
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedModel

    assert private_api.supports_sdpa(GPT2LMHeadModel)
    assert not private_api.supports_sdpa(PreTrainedModel)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=4, attn_implementation="sdpa"))
    private_api.replace_attention(model.config, "sdpa", "eager")
    assert model(torch.zeros(1, 2, dtype=torch.long), output_attentions=True).attentions
    assert private_api.assigned_loss(model) is None
    model.loss_function = print
    assert private_api.assigned_loss(model) is print


def test_a_dispatch_mode_sees_both_passes_and_the_node_that_joins_them():
    seen = {}

    class Watching(private_api.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[func] = private_api.newest_node(), private_api.running_node()
            return func(*args, **(kwargs or {}))

    with Watching():
        X.clone().requires_grad_().sin().sum().backward()
    node, running = seen[torch.ops.aten.sin.default]
    assert running is None
    assert seen[torch.ops.aten.cos.default][1] == node


def test_a_schema_names_the_arguments_and_those_that_are_written():
    target, other = private_api.schema(torch.ops.aten.mul_.Tensor).arguments
    assert (target.name, target.alias_info.is_write) == ("self", True)
    assert (other.name, other.alias_info) == ("other", None)


def test_a_negated_view_shares_memory():
    view = private_api.negated_view(X)
    assert (view.data_ptr(), view.tolist()) == (X.data_ptr(), [-1, -2])


def test_a_tensor_guard_takes_any_sizes_and_nothing_else():
    x = torch.zeros(2, 3)
    for guard in (private_api.tensor_guard([x, x.clone()]), private_api.tensor_guard([x, x])):
        assert guard(x, torch.zeros(5, 1).T)
        others = [x.half(), x.to("meta"), x.to_sparse(), private_api.negated_view(x), x[0], None]
        others += [x.clone().requires_grad_(), torch.nn.Parameter(x, requires_grad=False)]
        assert not any(guard(x, other) for other in others)
    assert guard(x, x)

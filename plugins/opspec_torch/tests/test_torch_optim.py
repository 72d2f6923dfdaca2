import copy
import io
import pickle
import signal

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import state_dict as checkpoints
from torch.overrides import TorchFunctionMode

import opspec
from opspec_torch.optim import AdamW


def parameters(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 4), (5,), (), (2, 2)]
    return [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes]


def grouped(params):
    return [{"params": params[:3]}, {"params": params[3:], "lr": 0.03, "weight_decay": 0.0}]


def train(optimizer, params, steps):
    for step in steps:
        optimizer.zero_grad()
        used = [p for index, p in enumerate(params) if (index, step % 3) != (1, 0)]
        loss = sum((p.float() * (step + 1)).sin().sum() for p in used)
        getattr(optimizer, "scale_loss", lambda loss: loss)(loss).backward()
        optimizer.step()


def reloaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_it_follows_pytorchs_with_groups_a_scheduler_and_missing_gradients():
    runs = []
    for kind in (AdamW, torch.optim.AdamW):
        params = parameters()
        optimizer = kind(grouped(params), lr=0.01)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=9)
        for step in range(8):
            train(optimizer, params, [step])
            scheduler.step()
        runs.append((params, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*runs, check_dtype=False)


@pytest.mark.parametrize(
    ("first", "then"), [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)]
)
def test_a_checkpoint_moves_between_it_and_pytorchs(first, then):
    params, expected = parameters(), parameters()
    train(torch.optim.AdamW(grouped(expected)), expected, range(7))
    before, after = first(grouped(params)), then(grouped(params))
    train(before, params, range(4))
    after.load_state_dict(reloaded(before.state_dict()))
    train(after, params, range(4, 7))
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_resumes_bit_for_bit(dtype):
    def make(params):
        scaling = opspec.LossScaling(initial_scale=2.0**13, growth_interval=3)
        return AdamW(grouped(params), loss_scaling=scaling)

    params = parameters(dtype)
    optimizer = make(params)
    train(optimizer, params, range(5))
    resumed_params = copy.deepcopy(params)
    resumed = make(resumed_params)
    resumed.load_state_dict(reloaded(optimizer.state_dict()))
    train(optimizer, params, range(5, 11))
    train(resumed, resumed_params, range(5, 11))
    states = [(o.state_dict()["state"], o.loss_scale) for o in (resumed, optimizer)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    torch.testing.assert_close(resumed_params, params, rtol=0, atol=0)


@pytest.mark.parametrize(("master_weights", "expected"), [(True, 0.98), (False, 1.0)])
def test_master_weights_add_up_steps_that_rounding_would_lose(master_weights, expected):
    param = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    optimizer = AdamW([param], weight_decay=0, master_weights=master_weights)
    for _ in range(20):
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert torch.equal(param, torch.full_like(param, expected))


@pytest.mark.parametrize("through", [torch.Tensor.detach, lambda param: param.data])
def test_a_master_weight_follows_a_write_to_its_parameter(through):
    param = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    param.grad, optimizer = torch.ones_like(param), AdamW([param], weight_decay=0)
    optimizer.step()
    through(param)[0] = 5
    optimizer.step()
    assert optimizer.state[param]["master_param"].tolist() == pytest.approx([4.999, 0.998])


def test_an_overflow_in_one_group_skips_all_and_halves_the_scale():
    params = parameters()
    optimizer = AdamW(grouped(params), loss_scaling=opspec.LossScaling(initial_scale=8))
    train(optimizer, params, [1])
    before = copy.deepcopy((params, optimizer.state_dict()["state"]))
    optimizer.scale_loss(params[3].sum() * torch.inf).backward()
    optimizer.step()
    torch.testing.assert_close((params, optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert optimizer.loss_scale == 4


def test_a_refused_step_changes_nothing():
    params = parameters()
    optimizer = AdamW(grouped(params))
    optimizer.param_groups[1]["lr"] = -1.0
    with pytest.raises(ValueError, match="lr must be a number from 0"):
        train(optimizer, params, [1])
    torch.testing.assert_close(params, parameters(), rtol=0, atol=0)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="beta2 must be"):
        AdamW(parameters(), betas=(0.9, 1.5))
    params = parameters()
    optimizer = AdamW(params, loss_scaling=opspec.LossScaling())
    train(optimizer, params, [1])
    with pytest.raises(RuntimeError, match="scale_loss"):
        optimizer.step()
    with pytest.raises(ValueError, match=r"parameter 0 has shape \(3, 4\)"):
        AdamW(params[::-1]).load_state_dict(optimizer.state_dict())


def test_it_takes_the_arguments_of_pytorchs():
    flags = {"amsgrad": False, "maximize": False, "capturable": False, "differentiable": False}
    AdamW(parameters(), fused=True, foreach=False, **flags)
    for name in flags:
        with pytest.raises(ValueError, match=f"has no {name}"):
            AdamW(parameters(), **{name: True})


@pytest.mark.parametrize(
    "options",
    [
        {"lr": torch.tensor([0.1])},
        {"lr": torch.tensor(0.1, dtype=torch.float64)},
        {"betas": (torch.tensor(0.5), torch.tensor(0.75))},
        {"weight_decay": np.float32(0.5), "eps": np.float32(0.1)},
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_it_takes_the_scalars_and_dtypes_of_pytorchs(options, dtype):
    runs = [parameters(dtype) for _ in range(2)]
    for kind, params in zip((AdamW, torch.optim.AdamW), runs, strict=True):
        optimizer = kind([{"params": []}, {"params": params}], **options)
        for _ in range(3):
            optimizer.zero_grad()
            sum(param.sin().abs().sum() for param in params).backward()
            optimizer.step()
            optimizer.state[params[0]]["step"] = torch.tensor(7.0)
    torch.testing.assert_close(*runs)


def test_the_first_group_may_be_empty_with_loss_scaling():
    groups = [{"params": []}, {"params": parameters()}]
    assert AdamW(groups, loss_scaling=opspec.LossScaling(initial_scale=4.0)).loss_scale == 4


def test_a_rule_that_it_lacks_is_refused_when_set_later():
    params = parameters()
    optimizer = AdamW(params)
    optimizer.param_groups[0]["maximize"] = True
    with pytest.raises(ValueError, match="has no maximize"):
        train(optimizer, params, [1])


def test_a_users_own_entry_in_the_state_is_loaded():
    params = parameters()
    optimizer, resumed = AdamW(params), AdamW(params)
    train(optimizer, params, [1])
    optimizer.state[params[0]]["average"] = torch.tensor(3.0)
    resumed.load_state_dict(reloaded(optimizer.state_dict()))
    assert resumed.state[params[0]]["average"] == 3


def test_ctrl_c_waits_for_the_step_of_every_group():
    class Impatient(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.data_ptr:  # The kernel is about to read a step count.
                signal.raise_signal(signal.SIGINT)
            return function(*args, **kwargs or {})

    params, expected = parameters(), parameters()
    train(AdamW(grouped(expected)), expected, [1])
    optimizer, before = (
        AdamW(grouped(params)),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        with pytest.raises(KeyboardInterrupt), Impatient():
            train(optimizer, params, [1])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    torch.testing.assert_close(params, expected, rtol=0, atol=0)
    assert [int(optimizer.state[param]["step"]) for param in params] == [1] * 4


def test_parameters_whose_counts_meet_again_share_a_call():
    params = parameters()
    optimizer = AdamW(params)
    for chosen in (params[:2], params[2:], params):
        optimizer.zero_grad()
        sum(param.sum() for param in chosen).backward()
        optimizer.step()
    assert len({id(optimizer.state[param]["step"]) for param in params}) == 1


def scaled(steps):
    model = torch.nn.ParameterList(parameters(torch.bfloat16))
    scaling = opspec.LossScaling(initial_scale=4.0, growth_interval=2)
    optimizer = AdamW(model.parameters(), loss_scaling=scaling)
    train(optimizer, list(model), range(1, steps + 1))
    return model, optimizer


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("steps", [0, 1])
def test_pytorchs_distributed_checkpoints_keep_the_loss_scale(steps, flatten):
    options = checkpoints.StateDictOptions(flatten_optimizer_state_dict=flatten)
    old, new = scaled(5), scaled(steps)
    saved = copy.deepcopy(checkpoints.get_optimizer_state_dict(*old, options=options))
    checkpoints.set_optimizer_state_dict(*new, saved, options=options)
    assert new[1].loss_scale == 16
    for key in ("state", "loss_scaling"):
        torch.testing.assert_close(*(o.state_dict()[key] for _, o in (new, old)), rtol=0, atol=0)


def test_a_checkpoint_with_the_loss_scale_outside_its_groups_loads():
    saved, (_, optimizer) = scaled(5)[1].state_dict(), scaled(0)
    for name in ("loss_scale", "good_steps", "bad_steps"):
        del saved["param_groups"][0][name]
    optimizer.load_state_dict(saved)
    assert optimizer.loss_scale == pickle.loads(pickle.dumps(optimizer)).loss_scale == 16


def test_hooks_see_the_whole_state_and_may_change_it():
    (_, optimizer), seen = scaled(2), []

    def forget_one(_, saved):
        seen.append(len(saved["state"]))
        return saved | {"state": {index: saved["state"][index] for index in range(3)}}

    optimizer.register_state_dict_post_hook(lambda _, saved: seen.append("loss_scaling" in saved))
    optimizer.register_load_state_dict_pre_hook(forget_one)
    optimizer.register_load_state_dict_post_hook(lambda self: seen.append(len(self.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [True, 4, 3]

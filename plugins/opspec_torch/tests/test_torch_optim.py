import copy
import io

import pytest
import torch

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


def test_a_master_weight_follows_a_write_to_its_parameter():
    param = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    param.grad, optimizer = torch.ones_like(param), AdamW([param], weight_decay=0)
    optimizer.step()
    with torch.no_grad():
        param[0] = 5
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

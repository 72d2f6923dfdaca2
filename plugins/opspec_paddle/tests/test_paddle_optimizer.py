"""The Paddle AdamW, against Paddle's own and against PyTorch's shell."""

import numpy as np
import paddle
import pytest
import torch

import opspec
from opspec_paddle.optimizer import AdamW
from opspec_torch import optim as torch_optim

START, *GRADS = np.random.default_rng(0).normal(size=(5, 3, 6)).astype("float32")
SCALING = opspec.LossScaling(initial_scale=8.0, growth_interval=2)


def parameters(dtype="float32"):
    starts = map(paddle.nn.initializer.Assign, START)
    made = [paddle.create_parameter((6,), "float32", default_initializer=s) for s in starts]
    return paddle.nn.ParameterList(made).to(dtype=dtype).parameters()


def step(optimizer, params, grads):
    pairs = zip(params, grads, strict=True)
    loss = sum((p.astype("float32") * paddle.to_tensor(g, "float32")).sum() for p, g in pairs)
    (optimizer.scale_loss(loss) if isinstance(optimizer, AdamW) else loss).backward()
    optimizer.step()
    optimizer.clear_grad()


@pytest.mark.parametrize("grouped", [False, True])
def test_it_steps_as_paddles_own_does(grouped):
    def run(kind, **options):
        params, schedule = parameters(), paddle.optimizer.lr.StepDecay(0.1, 1, 0.5)
        params[0].regularizer = paddle.regularizer.L1Decay(0.2)
        params[1].optimize_attr["learning_rate"] = 0.5
        own = {"learning_rate": 3.0, "weight_decay": 0.5, "beta1": 0.5}
        optimizer = kind(
            schedule,
            parameters=[{"params": params[:1]}, {"params": params[1:], **own}]
            if grouped
            else params,
            apply_decay_param_fun=lambda name: name != params[2].name,
            grad_clip=paddle.nn.ClipGradByGlobalNorm(2.0),
            **options,
        )
        for grads in GRADS:
            step(optimizer, params, grads)
            schedule.step()
        return [param.numpy() for param in params]

    expected = run(paddle.optimizer.AdamW)
    np.testing.assert_allclose(run(AdamW, loss_scaling=SCALING), expected, rtol=1e-4, atol=1e-5)


def test_lr_ratio_multiplies_the_rate():
    params = parameters()
    ratios = {id(param): ratio for param, ratio in zip(params, (1, 2, 0), strict=True)}
    optimizer = AdamW(0.1, parameters=params, weight_decay=0.0, lr_ratio=lambda p: ratios[id(p)])
    step(optimizer, params, np.ones((3, 6)))
    np.testing.assert_allclose([p.numpy() for p in params], START - [[0.1], [0.2], [0]], atol=1e-6)


def test_master_weights_and_an_overflow_go_as_in_pytorch():
    params = parameters("float16")
    tensors = [torch.tensor(param.numpy()) for param in params]
    ours = AdamW(0.01, parameters=params, loss_scaling=SCALING)
    theirs = torch_optim.AdamW(tensors, 0.01, loss_scaling=SCALING)
    for grads in (GRADS[0], GRADS[1] * [[1], [1e5], [1]], GRADS[2]):
        grads = np.round(grads * 64) / 64  # Paddle's cast to float16 would not round as PyTorch's.
        step(ours, params, grads)
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = theirs.scale_loss(torch.tensor(grad)).half()
        theirs.step()
    state = ours.state_dict()
    assert (int(state["0.step"]), float(ours.loss_scale)) == (2, 4)
    for key in ("exp_avg", "exp_avg_sq", "master_param"):
        found = [state[f"{index}.{key}"].numpy() for index in range(3)]
        np.testing.assert_allclose(found, [theirs.state[t][key] for t in tensors], rtol=1e-5)


def test_it_resumes_bit_for_bit(tmp_path):
    def made():
        params, schedule = parameters("bfloat16"), paddle.optimizer.lr.StepDecay(0.1, 1, 0.5)
        return params, schedule, AdamW(schedule, parameters=params, loss_scaling=SCALING)

    (params, schedule, first), (others, _, second) = made(), made()
    for grads in GRADS[:3]:
        step(first, params, grads)
        schedule.step()
    paddle.save(first.state_dict(), str(tmp_path / "state"))
    second.set_state_dict(paddle.load(str(tmp_path / "state")))
    for param, other in zip(params, others, strict=True):
        other.set_value(param)
    step(first, params, GRADS[3])
    step(second, others, GRADS[3])
    states = [each.state_dict() for each in (first, second)]
    assert states[0].pop("LR_Scheduler") == states[1].pop("LR_Scheduler")
    np.testing.assert_equal(*({k: v.numpy() for k, v in state.items()} for state in states))
    np.testing.assert_equal(*([p.numpy() for p in each] for each in (params, others)))


def test_a_state_that_does_not_fit_changes_nothing():
    params = parameters()
    optimizer = AdamW(parameters=params)
    step(optimizer, params, GRADS[0])
    state = {**optimizer.state_dict(), "0.step": np.array(9)}
    for key, message in (("2.exp_avg", r"has shape \(5,\)"), ("3.step", "fits no parameter")):
        with pytest.raises(ValueError, match=message):
            optimizer.set_state_dict({**state, key: np.zeros(5)})
    assert int(optimizer.state_dict()["0.step"]) == 1


def test_it_skips_the_step_in_which_paddles_scaler_finds_an_overflow():
    params = parameters()
    optimizer = AdamW(parameters=params)
    optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([True]))  # As `GradScaler.step`.
    step(optimizer, params, GRADS[0])
    np.testing.assert_array_equal([param.numpy() for param in params], START)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda p: AdamW(beta2=1.0, parameters=p), "beta2 must be .* got 1.0"),
        (lambda p: AdamW(parameters=[{"params": p, "amsgrad": True}]), "got amsgrad"),
        (lambda p: AdamW(parameters=[{"params": p}, {"params": p[1:]}]), "in two groups"),
        (lambda p: AdamW(parameters=p, loss_scaling=SCALING).step(), "scale_loss"),
    ],
)
def test_a_mistake_is_explained(act, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        act(parameters())


def test_a_paddle_model_resumes_from_its_own_checkpoint(tmp_path):
    layer, x = paddle.nn.Linear(4, 4), paddle.ones([2, 4])
    model, optimizer = paddle.Model(layer), AdamW(0.1, parameters=layer.parameters())
    model.prepare(optimizer, paddle.nn.MSELoss())
    model.train_batch([x], [x])
    model.save(str(tmp_path / "model"))
    model.train_batch([x], [x])
    model.load(str(tmp_path / "model"))
    assert int(optimizer.state_dict()["0.step"]) == 1

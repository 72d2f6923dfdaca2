"""`fuse_adamw` changes a program's operators, and not one bit of its run."""

from itertools import pairwise

import numpy as np
import paddle
import pytest
from paddle import static

from opspec_paddle.passes import fuse_adamw

WIDTHS = (30, 50, 50, 50, 20)
NAMES = tuple(f"{kind}{index}" for index in range(4) for kind in "wb")
WEIGHTS, BIASES = NAMES[::2], NAMES[1::2]


@pytest.fixture(autouse=True)
def static_mode():
    paddle.enable_static()
    yield
    paddle.disable_static()


def build(update, dtype="float32"):
    """`update(loss, parameters)` appends the step, and may return more to fetch."""
    main, startup, rng = static.Program(), static.Program(), np.random.default_rng(0)
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        y, params = static.data("x", (10, 30), dtype), []
        for index, shape in enumerate(pairwise(WIDTHS)):
            for name, size in ((f"w{index}", shape), (f"b{index}", shape[1:])):
                start = paddle.nn.initializer.Assign(rng.uniform(-0.3, 0.3, size).astype(dtype))
                params.append(static.create_parameter(size, dtype, name, None, False, start))
            y = y @ params[-2] + params[-1]
        loss = y.square().mean()
        return main, startup, [loss, *(update(loss, params) or ())]


def run(update, fuse, dtype="float32"):
    main, startup, fetched = build(update, dtype)
    fused = fuse_adamw(main) if fuse else None
    stored = [op.result(0) for op in main.global_block().ops if op.name() == "builtin.parameter"]
    stored += [op.result(0) for op in main.global_block().ops if op.name() == "pd_op.data"]
    names = {value.name for value in stored}
    executor, scope, results = static.Executor(), static.Scope(), []
    with static.scope_guard(scope):
        executor.run(startup)
        for step, x in enumerate(np.random.default_rng(1).random((4, 10, 30)).astype(dtype)):
            feed = {"x": x, "skip": np.array([step == 1]), "other_skip": np.array([step == 2])}
            feed = {name: value for name, value in feed.items() if name in names}
            results += executor.run(main, feed, fetched)
            kept = [value.name for value in stored if value.persistable]
            results += [np.array(scope.find_var(name).get_tensor()) for name in sorted(kept)]
            if hasattr(main, "lr_scheduler"):
                main.lr_scheduler.step()
    return fused, [op.name() for op in main.global_block().ops], results


def adamw(skip=None, **options):
    optimizer = paddle.optimizer.AdamW(**options)
    if skip:
        optimizer._set_auxiliary_var("found_inf", static.data(skip, (1,), "bool"))
    return optimizer


def minimizing(**options):
    def update(loss, params):
        adamw(**options).minimize(loss)

    return update


def scheduled(loss, params):
    adamw(learning_rate=paddle.optimizer.lr.StepDecay(0.01, 1)).minimize(loss)


def with_a_rate_of_its_own(loss, params):
    params[0].optimize_attr = {"learning_rate": 0.5}
    adamw().minimize(loss)


def with_master_weights(loss, params):
    optimizer = adamw("skip", multi_precision=True)
    optimizer._is_dtype_fp16_or_bf16 = lambda dtype: True  # The CPU has no 16-bit `adamw`.
    optimizer.minimize(loss)


def in_halves(change):
    """One optimiser, and so one rate, with `change` to it or to the program half-way."""

    def update(loss, params):
        optimizer = adamw("skip")
        pairs = optimizer.backward(loss)
        pairs.sort(key=lambda pair: NAMES.index(pair[0].name))
        optimizer.apply_gradients(pairs[:4])
        fetched = change(optimizer, pairs)
        optimizer.apply_gradients(pairs[4:])
        return fetched

    return update


def setting(name, value):
    return in_halves(lambda optimizer, pairs: setattr(optimizer, name, value))


def another_skip(optimizer, pairs):
    optimizer._set_auxiliary_var("found_inf", static.data("other_skip", (1,), "bool"))


def overwrite_a_gradient(optimizer, pairs):
    paddle.assign(pairs[0][1] * 2, pairs[0][1])


def read_in_a_branch(optimizer, pairs):
    weight = pairs[0][0]
    return [static.nn.cond(pairs[7][1].sum() > 0, weight.sum, weight.max)]


HALVES = [NAMES[:4], NAMES[4:]]
CASES = {
    "plain": (minimizing(), [NAMES]),
    "skip flag": (minimizing(skip="skip"), [NAMES]),
    "schedule": (scheduled, [NAMES]),
    "clipped": (minimizing(grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1)), [NAMES]),
    "undecayed": (minimizing(apply_decay_param_fun=WEIGHTS.__contains__), [WEIGHTS, BIASES]),
    "lr_ratio": (setting("_lr_ratio", lambda param: 0.5), HALVES[:1]),
    "master weights": (with_master_weights, [NAMES]),
    "lazy_mode": (minimizing(lazy_mode=True), []),
    "amsgrad": (minimizing(amsgrad=True), []),
    "two rates": (with_a_rate_of_its_own, [NAMES[1:]]),
    "two decays": (setting("_weight_decay", 0.5), HALVES),
    "two beta1": (setting("_beta1", 0.5), HALVES),
    "two beta2": (setting("_beta2", 0.5), HALVES),
    "two epsilons": (setting("_epsilon", 0.5), HALVES),
    "two skip flags": (in_halves(another_skip), HALVES),
    "read of an updated one": (in_halves(lambda _, pairs: [pairs[0][0].sum()]), HALVES),
    "read of a later one": (in_halves(lambda _, pairs: [pairs[6][0].sum()]), [NAMES]),
    "read in a branch": (in_halves(read_in_a_branch), HALVES),
    "overwritten gradient": (in_halves(overwrite_a_gradient), HALVES),
}


@pytest.mark.parametrize(
    ("case", "dtype"), [*((case, "float32") for case in CASES), ("skip flag", "float64")]
)
def test_it_fuses_what_it_can_and_the_run_stays_the_same(case, dtype):
    update, expected = CASES[case]
    fused, ops, results = run(update, True, dtype)
    assert sorted(map(sorted, fused)) == sorted(map(sorted, expected))
    assert ops.count("pd_op.fused_adam_") == len(expected)
    assert ops.count("pd_op.adamw_") == len(NAMES) - sum(map(len, expected))
    unfused = run(update, False, dtype)[2]
    assert len(unfused) > 4 * 5 * len(NAMES)  # Parameters, moments and powers, at each step.
    assert unfused[0] != unfused[3 * len(unfused) // 4]
    for ours, theirs in zip(results, unfused, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_master_weights_and_the_skip_flag_reach_the_fused_operator():
    """The CPU's kernels ignore master weights, so a run alone would not show it."""
    main = build(with_master_weights)[0]
    (names,) = fuse_adamw(main)
    (op,) = (op for op in main.global_block().ops if "adam" in op.name())
    inputs = dict(zip(op.get_input_names(), op.operands_source(), strict=True))
    masters = inputs["master_params"].get_defining_op().operands_source()
    assert [master.name for master in masters] == [f"{name}_fp32_master_0" for name in names]
    assert inputs["skip_update"].name == "skip"
    assert op.attrs()["multi_precision"]


def test_a_second_pass_finds_nothing_and_other_objects_are_refused():
    main = build(minimizing())[0]
    assert len(fuse_adamw(main)) == 1
    assert fuse_adamw(main) == []
    with pytest.raises(TypeError, match=r"program must be .* got .*Block"):
        fuse_adamw(main.global_block())

"""The behaviour that the plugin relies on in each private interface of Paddle."""

import inspect
import runpy

import numpy as np
import paddle
import pytest
from paddle import static

from opspec_paddle import private_api


def tensor(*values, dtype="float32"):
    return paddle.to_tensor(values, dtype)


def parameter():
    return paddle.nn.Parameter(tensor(1.0))


@private_api.in_static_mode
def runs_of(build, count=1):
    """What the values that `build` returns are in the last of `count` runs of its program."""
    program, startup, executor = static.Program(), static.Program(), static.Executor()
    with static.program_guard(program, startup), static.scope_guard(static.Scope()):
        values = build()
        executor.run(startup)
        return [executor.run(program, fetch_list=values) for _ in range(count)][-1]


# Operators


def test_where_and_masked_fill_keep_the_sign_of_zero_in_a_graph():
    def build():
        mask, ones = paddle.assign(np.array([True, False])), paddle.ones([2])
        zeros = paddle.multiply(-ones, paddle.zeros([2]))
        filled = private_api.masked_fill(zeros, ~mask, paddle.ones([]))
        return [private_api.where(mask, zeros, ones), filled]

    assert [str(found.tolist()) for found in runs_of(build)] == ["[-0.0, 1.0]"] * 2


def test_adamw_takes_its_arguments_in_this_order_and_leaves_the_powers_alone():
    param, m, v, powers = tensor(1), tensor(0), tensor(0), (tensor(0.5), tensor(0.75))
    tensors = (param, tensor(2), tensor(0.25), m, v, None, *powers, None, None)
    private_api.adamw_(*tensors, 0.5, 0.75, 0.0, 1.0, 0.5, True, False, 1000, False, True, False)
    found = [x.item() for x in (param, m, v, *powers)]
    assert found == pytest.approx([0.625, 1, 1, 0.5, 0.75])


def test_accuracy_check_gives_a_result_or_fails_with_its_message():
    def check(value):
        return private_api.accuracy_check(tensor(value), tensor(1), "too long", 0.0, 0.0, False)

    assert check(1).item()
    with pytest.raises(Exception, match="too long"):
        check(0)


@pytest.mark.parametrize(("value", "expected"), [(8, [2, 8]), (np.inf, [0, 1])])
def test_the_loss_scale_operators_work_in_place_on_a_cpu(value, expected):
    grad, scale, counts = tensor(value), tensor(4), [tensor(0, dtype="int32") for _ in range(2)]
    _, found_inf = private_api.check_finite_and_unscale([grad], scale)
    private_api.update_loss_scaling([grad], found_inf, scale, *counts, 1, 1, 2.0, 0.25)
    assert [grad.item(), scale.item()] == expected


def test_constant():
    found = private_api.constant(0.1, paddle.float64)
    assert (found.shape, found.dtype, found.item()) == ([], paddle.float64, 0.1)


def test_has_kernel():
    dtypes = ("float32", "float64", "float16")
    assert [private_api.has_kernel("fused_adam", d) for d in dtypes] == [True, True, False]
    assert private_api.has_kernel("cast", "float16")


def test_autograd_refuses_a_tensor_that_is_marked_as_written():
    x = parameter() * 2
    y = paddle.sin(x)
    private_api.mark_written([x])
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()


# Graphs


def test_a_static_pylayer_gets_its_saved_tensors_in_the_backward_pass():
    def build():
        x, ctx = paddle.full([1], 3.0), private_api.StaticPyLayerContext()
        x.stop_gradient = False

        def forward(x):
            ctx.save_for_backward(x)
            return x + 1

        def backward(dy):
            return dy * paddle.utils.flatten(ctx.saved_tensor())[0]

        return static.gradients(static.nn.static_pylayer(forward, [x], backward), x)

    assert runs_of(build) == [3]


def test_static_mode_lasts_for_one_call():
    assert not private_api.in_static_mode(paddle.in_dynamic_mode)()
    assert paddle.in_dynamic_mode()


@private_api.in_static_mode
def test_the_old_ir_builds_an_operator_by_name():
    with private_api.old_ir():
        block = static.Program().global_block()
        x = block.create_var(name="x", shape=[1], dtype="float32", persistable=True)
        block.append_op(type="sin", inputs={"X": x}, outputs={"Out": block.create_var(name="y")})
    program = paddle.pir.translate_to_pir(block.program.desc)
    assert "pd_op.sin" in [op.name() for op in program.global_block().ops]


def test_a_skipped_file_is_not_traced_after_a_fallback(tmp_path):
    def is_traced(name, is_skipped):
        path = tmp_path / f"{name}.py"
        path.write_text(
            "from paddle.jit.sot import psdb\n"
            "def is_traced(x):\n"
            "    return x * int(psdb.in_sot())\n"
            "def caller(x):\n"
            "    psdb.fallback()\n"
            "    return is_traced(x)\n"
        )
        names = runpy.run_path(str(path))
        if is_skipped:
            private_api.skip_bytecode_tracing(names["is_traced"])
        with paddle.jit.sot.utils.min_graph_size_guard(0):  # Or so small a graph is not kept.
            return paddle.jit.to_static(names["caller"])(tensor(1))

    assert is_traced("traced", is_skipped=False)
    assert not is_traced("skipped", is_skipped=True)


def test_shape_inference_is_told_from_building_the_graph():
    seen = []

    @paddle.jit.marker.unified
    def double(x):
        seen.append(private_api.is_inferring_shapes())
        return x * 2

    paddle.jit.to_static(lambda x: double(x))(tensor(1))
    assert (seen[0], seen[-1]) == (True, False)


def test_a_persistent_value_lasts_between_runs():
    def build():
        count = private_api.persistent(5, "float32")
        return [paddle.increment(count)]

    assert runs_of(build, 2) == [7]


# Layers and optimisers


def test_to_param_attr():
    start, attr = paddle.nn.initializer.Constant(), paddle.ParamAttr()
    assert private_api.to_param_attr(attr) is attr
    assert private_api.to_param_attr(start).initializer is start
    assert [private_api.to_param_attr(given).name for given in ("w", None)] == ["w", None]


def test_a_cast_of_a_layer_spares_its_buffers():
    layer = private_api.KeepsBufferDtypes()
    layer.weight = layer.create_parameter([1])
    layer.register_buffer("scale", tensor(1))
    paddle.nn.Sequential(layer).to(dtype="float64")
    assert (layer.weight.dtype, layer.scale.dtype) == (paddle.float64, paddle.float32)


def test_a_released_gradient_is_none():
    param = parameter()
    (param * 2).backward()
    assert private_api.gradient(param).item() == 2
    param.clear_gradient(False)
    assert private_api.gradient(param) is None


def test_moments():
    param = parameter()
    optimizer = paddle.optimizer.AdamW(beta1=0.5, beta2=0.5, parameters=[param])
    assert private_api.moments(optimizer, param) == {}
    (param * 4).backward()
    optimizer.step()
    found = {name: x.item() for name, x in private_api.moments(optimizer, param).items()}
    assert found == {"exp_avg": 2, "exp_avg_sq": 8}


@pytest.mark.parametrize("skips", [False, True])
def test_a_programs_update_is_skipped(skips):
    def build():
        start = paddle.nn.initializer.Constant(1.0)
        param = static.create_parameter([1], "float32", default_initializer=start)
        optimizer = paddle.optimizer.AdamW()
        private_api.skip_updates_if(optimizer, paddle.full([1], skips, "bool"))
        optimizer.minimize(param.sum())
        return [param]

    assert (runs_of(build) == [1]) == skips


class Grouped(private_api.GroupedOptimizer):
    def __init__(self, *args, **options):
        self._defaults, self.checked = {"weight_decay": 0.5}, []
        super().__init__(*args, **options)

    def _check_group(self, group, earlier):
        self.checked.append(len(earlier))


def test_groups_are_checked_and_keep_their_decay_as_a_number():
    groups = [{"params": [parameter()]}, {"params": [parameter()], "weight_decay": 0.25}]
    optimizer = Grouped(0.1, groups)
    assert optimizer.checked == [0, 1]
    assert [group["weight_decay"] for group in optimizer._groups()] == [0.5, 0.25]
    assert optimizer._scheduler() is None


def test_plain_parameters_are_one_group():
    param, clip = parameter(), paddle.nn.ClipGradByValue(1.0)
    schedule = paddle.optimizer.lr.StepDecay(0.1, 1)
    optimizer = Grouped(schedule, [param], grad_clip=clip)
    (group,) = optimizer._groups()
    assert group["params"][0] is param
    assert group["grad_clip"] is clip
    assert optimizer._scheduler() is schedule


def test_an_overflow_is_read_from_where_grad_scaler_writes_it():
    # `GradScaler` turns itself off on a CPU, so this makes the call that it would.
    assert "_set_auxiliary_var('found_inf'" in inspect.getsource(paddle.amp.GradScaler.step)
    optimizer = Grouped(0.1, [parameter()])
    assert not optimizer._grad_scaler_found_inf()
    optimizer._set_auxiliary_var("found_inf", tensor(True, dtype="bool"))
    assert optimizer._grad_scaler_found_inf()


def test_a_layer_reads_its_parameters_and_buffers_from_their_tables():
    layer, other = paddle.nn.BatchNorm1D(2), paddle.ones([2])
    assert private_api.STATISTICS.keys() <= private_api.own_parameters(layer).keys()
    private_api.own_parameters(layer)["weight"] = private_api.own_buffers(layer)["new"] = other
    assert layer.weight is other
    assert layer.new is other


def test_a_tensor_may_have_no_memory():
    assert private_api.has_memory(paddle.ones([2]))
    assert not all(map(private_api.has_memory, paddle.nn.LSTM(2, 2).buffers()))


def test_to_static_is_turned_off_for_a_while():
    def add_if_eager(x):
        return x + int(paddle.in_dynamic_mode())

    function = paddle.jit.to_static(add_if_eager, full_graph=True)
    with private_api.as_plain_python(True):
        assert float(function(paddle.zeros([]))) == 1
    assert float(function(paddle.zeros([]))) == 0

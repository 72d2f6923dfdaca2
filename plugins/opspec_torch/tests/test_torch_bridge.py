from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import opspec
from opspec._backends import bridge
from opspec._dispatch import registry
from opspec.plugin import bridged_kernels, thread_limit


def bridged(name, function, backward=None):
    """A NumPy softmax kernel as a function of tensors."""
    kernel = opspec.Kernel(
        "softmax",
        function,
        framework="numpy",
        devices="cpu",
        dtypes=["float32", "bfloat16"],
        backward=backward,
        name=name,
    )
    adapter = registry.framework("torch")
    bound = registry.bind(bridge.bridge(registry.bind(kernel, "test"), adapter), "test")
    return lambda *args, **kwargs: bound.run(bound.contract.bind(args, kwargs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("compiles", [False, True])
def test_nothing_is_copied(dtype, compiles):
    seen = {}

    def forward(x):
        y = np.ones(x.shape, x.dtype)
        seen.update(x=x.ctypes.data, y=y.ctypes.data)
        return y

    def backward(dy, y, x):
        dx = np.ones(x.shape, x.dtype)
        seen.update(dy=dy.ctypes.data, dx=dx.ctypes.data, saved=(x.ctypes.data, y.ctypes.data))
        return {"x": dx}

    function = bridged(f"spy_{dtype.itemsize}_{compiles}", forward, backward)
    if compiles:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    x, dy = torch.ones(4, 6, dtype=dtype).T.requires_grad_(), torch.ones(6, 4, dtype=dtype)
    y = function(x)
    (dx,) = torch.autograd.grad(y, x, dy)
    addresses = {"x": x.data_ptr(), "y": y.data_ptr(), "dy": dy.data_ptr(), "dx": dx.data_ptr()}
    assert seen == {**addresses, "saved": (x.data_ptr(), y.data_ptr())}


def test_gradients_never_share_memory():
    def backward(dy, y, x, *, bias):
        return {"x": dy, "bias": dy}

    x, bias, dy = (
        torch.ones(2, requires_grad=True),
        torch.ones(2, requires_grad=True),
        torch.ones(2),
    )
    y = bridged("aliasing", lambda x, *, bias: x + bias, backward)(x, bias=bias)
    gradients = torch.autograd.grad(y, (x, bias), dy)
    assert len({tensor.data_ptr() for tensor in (dy, *gradients)}) == 3


def test_kernels_are_told_pytorchs_thread_count():
    function = bridged("counting", lambda x: np.full_like(x, thread_limit()))
    before = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert function(torch.ones(1)).item() == count
    finally:
        torch.set_num_threads(before)
    assert thread_limit() is None


def test_one_thread_stays_one_thread(run_python):
    program = """
        import os, opspec, torch
        torch.set_num_threads(1)
        x = torch.zeros(4096, 256)
        assert opspec.explain("softmax", x).chosen == "torch/simd"
        threads = len(os.listdir("/proc/self/task"))
        y = opspec.get("softmax")(x)
        print(y[0, 0].item() * 256, torch.get_num_threads())
        print(len(os.listdir("/proc/self/task")) - threads)
    """
    assert run_python(program) == "1.0 1\n0\n"


def test_fake_tensors_are_never_read(make_case):
    case = make_case("attention-simd")
    with FakeTensorMode() as mode:
        inputs = [mode.from_tensor(x) for x in case.inputs]
        output = case(*inputs)
    assert output.shape == case.inputs[0].shape


def test_a_default_device_does_not_move_results(make_case, near):
    case = make_case("attention-simd")
    with torch.device("meta"):
        output = case(*case.inputs)
    near(output, case.exact(*case.inputs))


def test_several_threads(make_case):
    cases = [make_case(name) for name in ("softmax-simd", "attention-simd", "mha-simd") * 4]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda case: case.check(), cases))


def test_threads_race_to_make_the_first_call(run_python):
    program = """
        from concurrent.futures import ThreadPoolExecutor
        import opspec, torch

        def first(_):
            x = torch.zeros(4096, 256)
            return opspec.explain("softmax", x).chosen, opspec.get("softmax")(x)[0, 0].item() * 256

        print(set(ThreadPoolExecutor(4).map(first, range(4))))
    """
    assert run_python(program) == "{('torch/simd', 1.0)}\n"


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_forked_loader_worker_after_the_parent_has_run_kernels(make_case, near):
    case = make_case("attention-simd")
    case.check()
    items = [[torch.randn_like(x) for x in case.inputs] for _ in range(3)]
    loader = torch.utils.data.DataLoader(
        items,
        batch_size=None,
        collate_fn=lambda item: (case.chosen(*item), case(*item)),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=200,
    )
    for (kernel, output), item in zip(loader, items, strict=True):
        assert kernel == "torch/simd"
        near(output, case.exact(*item))


def test_a_second_plugin_that_bridges_leaves_the_first_ones_operators():
    registry.kernels("torch")
    first = torch.ops.opspec.simd_attention
    assert {kernel.op for kernel in bridged_kernels("torch")} >= {"attention", "softmax"}
    assert torch.ops.opspec.simd_attention is first


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_result_that_the_backward_pass_does_not_read_may_be_written_to(dtype):
    x = torch.ones(1024, 256, dtype=dtype, requires_grad=True)
    assert opspec.explain("dropout", x, rate=0.5, seed=1).chosen == "torch/simd"
    y = opspec.get("dropout")(x, rate=0.5, seed=1)
    expected = 3 * y.detach()
    y.mul_(3).sum().backward()
    assert torch.equal(x.grad, expected)

"""TF32 and lack of memory, as far as they can be seen without a GPU."""

import warnings

import pytest
import torch

import opspec
from opspec._dispatch import caveats, registry
from opspec_conformance import check
from opspec_torch import products

CUDA = torch.backends.cuda.matmul
WAYS_TO_ALLOW_TF32 = {
    "function": lambda: torch.set_float32_matmul_precision("medium"),
    "old flag": lambda: setattr(CUDA, "allow_tf32", True),
    "new flag": lambda: setattr(CUDA, "fp32_precision", "tf32"),
    "widest flag": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.fixture(autouse=True)
def _default_flags(monkeypatch):
    monkeypatch.setattr(caveats, "_warned", set())
    yield
    torch.set_float32_matmul_precision("highest")
    for flag in (torch.backends, CUDA, torch.backends.mkldnn.matmul):
        flag.fp32_precision = "none"


@pytest.fixture
def _rounding_cpu(monkeypatch):
    monkeypatch.setattr(products, "cpu_multiplies_in", lambda precision: True)
    torch.set_float32_matmul_precision("high")


@pytest.mark.parametrize("way", WAYS_TO_ALLOW_TF32)
def test_the_suite_turns_tf32_off_for_strict_kernels_only(way):
    def flags_seen(precision):
        seen = set()

        def linear(x, weight):
            seen.add(CUDA.fp32_precision)
            if precision == "strict":
                assert not CUDA.allow_tf32  # It raises if the old and new settings disagree.
            return (x.double() @ weight.double()).float()

        cases = ["linear/float32/plain"]
        assert check("linear", linear, framework="torch", precision=precision, cases=cases)
        return seen

    assert products.rounding("cuda") is None
    WAYS_TO_ALLOW_TF32[way]()
    assert flags_seen("strict") == {"ieee"}
    assert flags_seen("relaxed") == {"tf32"}
    assert "highest" in products.rounding("cuda")


def test_flags_come_back_as_they_were():
    torch.set_float32_matmul_precision("medium")
    with products.exact():
        assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_float32_matmul_precision() == "medium"


def test_a_flag_goes_on_following_the_widest():
    with products.exact():
        pass
    torch.backends.fp32_precision = "tf32"
    assert CUDA.fp32_precision == "tf32"


@pytest.mark.usefixtures("_rounding_cpu")
def test_dispatch_warns_once_where_strict_is_at_stake():
    x = torch.ones(65, 65)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        opspec.get("linear", precision="relaxed")(x, x)
        opspec.get("linear")(x.bfloat16(), x.bfloat16())
        opspec.get("softmax")(x)
        opspec.get("linear")(x[:1], x)  # The SIMD kernel has no such setting.
        assert not caught
        opspec.get("linear")(x, x)
        opspec.get("linear")(x, x)
    (warning,) = caught
    assert warning.filename == __file__
    assert 'Pass precision="relaxed"' in str(warning.message)
    assert torch.get_float32_matmul_precision() == "high"
    assert "may meet only the relaxed" in str(opspec.explain("linear", x, x))
    assert opspec.explain("linear", x, x, precision="relaxed").caveat is None


def test_a_repeated_call_notices_a_flag_that_was_set_since(request):
    x, linear = torch.ones(66, 66), opspec.get("linear")
    linear(x, x)
    request.getfixturevalue("_rounding_cpu")
    with pytest.warns(RuntimeWarning, match="float32 matrix products") as caught:
        linear(x, x)
    assert caught[0].filename == __file__


@pytest.mark.usefixtures("_rounding_cpu")
def test_the_warning_does_not_break_a_graph():
    x, linear = torch.ones(2, 2), opspec.get("linear")
    with pytest.warns(RuntimeWarning, match="float32 matrix products"):
        y = torch.compile(lambda x: linear(x, x), fullgraph=True, backend="eager")(x)
    assert torch.equal(y, 2 * x)


def test_the_suite_has_cublas_add_in_float32_for_strict_kernels():
    flags = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")
    with products.exact():
        assert not any(getattr(CUDA, flag) for flag in flags)
    assert all(getattr(CUDA, flag) for flag in flags)


@pytest.mark.parametrize(("dtype", "flag"), [("bfloat16", "bf16"), ("float16", "fp16")])
def test_a_16_bit_product_on_cuda_has_a_caveat_until_its_sums_are_wide(dtype, flag):
    def caveat(op, kernel, device):
        x, w = (opspec.ArrayInfo(shape, dtype, device) for shape in ((1, 4, 8), (8, 8)))
        given = {"linear": (x, w), "mha": (x, opspec.MhaWeights(w, w, w, w))}[op]
        arguments = registry.contract(op).bind(given, {"heads": 2} if op == "mha" else {})
        kernels = {(b.kernel.op, b.kernel.name): b for b in registry.kernels("torch")}
        return caveats.caveat(kernels[op, kernel], opspec.Call(op, arguments))

    for op in ("linear", "mha"):
        assert f"allow_{flag}_reduced_precision_reduction = False" in caveat(op, "native", "cuda:0")
        assert caveat(op, "native", "cpu") is None
        assert caveat(op, "reference", "cuda:0") is None
        with products.exact():
            assert caveat(op, "native", "cuda:0") is None


def test_a_failed_allocation_is_not_a_wrong_answer():
    def greedy(x):
        return torch.empty(2**60, dtype=torch.uint8)

    (result,) = check("softmax", greedy, framework="torch", cases=["softmax/float32/plain"]).results
    assert (result.status, result.rules) == ("crashed", {"out of memory"})
    assert registry.framework("torch").is_out_of_memory(torch.OutOfMemoryError())

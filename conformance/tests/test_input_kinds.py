"""What a report offers to declare, for habits that real libraries have."""

import json

import torch
from torch.nn import functional as F

from opspec_conformance import check


def offers(op, function, cases):
    """The remarks on each cause, by its smallest case's factors, and the lines to paste."""
    cases = [f"{op}/float32/{case}" for case in cases]
    report = json.loads(check(op, function, framework="torch", cases=cases).to_json())
    remarks = {
        case.rpartition("/")[2]: " ".join(cause["remarks"])
        for cause in report["causes"]
        for case in cause["cases"]
    }
    return remarks, [remedy["declaration"] for remedy in report["remedies"]]


def test_a_remark_names_only_what_its_own_cause_needs():
    def gelu(x):
        assert x.numel()
        return F.gelu(x).nan_to_num()

    remarks, (line,) = offers("gelu", gelu, ["plain", "values=nan,gradients=off", "rows=0"])
    assert 'leaves_open=["nan"].' in remarks["values=nan,gradients=off"]
    assert 'leaves_open=["empty"].' in remarks["rows=0"]
    assert 'leaves_open=["nan", "empty"]' in line


def test_one_kind_is_offered_where_one_covers_the_cause():
    def loss(logits, labels, reduction="mean"):
        assert labels.max() < logits.shape[1]
        return F.cross_entropy(logits, labels, reduction=reduction)

    _, (line,) = offers("cross_entropy", loss, ["plain", "rows=0", "rows=0,reduction=sum"])
    assert 'leaves_open=["empty"]' in line


def test_a_gradient_that_is_only_sometimes_missing_is_not_declared_away():
    def norm(x, weight):
        return F.rms_norm(x, x.shape[-1:], weight if x.requires_grad else weight.detach(), 1e-6)

    remarks, lines = offers("rms_norm", norm, ["weight=normal", "weight=normal,gradients=weight"])
    assert "declare" not in remarks["weight=normal,gradients=weight"]
    assert not lines


def test_leaving_a_wrong_answer_on_a_view_open_comes_with_a_warning():
    def gelu(x):
        return F.gelu(torch.as_strided(x, x.shape, (x.shape[1], 1)))

    case = "layout=transposed,gradients=off"
    remarks, _ = offers("gelu", gelu, ["gradients=off", case])
    assert 'leaves_open=["strided"]. A caller would still get the wrong answer' in remarks[case]


def test_a_view_is_not_blamed_for_what_its_dense_twin_gets_wrong_too():
    def gelu(x):
        return F.gelu(x) * (1.1 if x.shape[-1] == 64 else 1)

    case = "width=64,layout=transposed,gradients=off"
    remarks, lines = offers("gelu", gelu, ["gradients=off", case])
    assert "declare" not in remarks[case]
    assert not lines


def one_pass(x, eps=1e-5):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean).clamp(0).add(eps).rsqrt()


def test_a_one_pass_variance_may_leave_large_means_open():
    _, (line,) = offers("layer_norm", one_pass, ["plain", "values=far", "values=constant"])
    assert 'leaves_open=["large-mean"]' in line
    options = {"framework": "torch", "dtypes": ["float32"], "leaves_open": ["large-mean"]}
    report = check("layer_norm", one_pass, **options)
    assert report.ok, report
    # The other rows are judged as ever.
    report = check("layer_norm", lambda x: one_pass(x, 1e-3), level="quick", **options)
    assert not report.ok

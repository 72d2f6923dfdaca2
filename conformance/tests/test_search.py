"""`search`: what it finds, how far it shrinks that, and that it can be repeated."""

import json

import numpy as np
import pytest
import torch

from opspec._dispatch import registry
from opspec_conformance import check, check_against
from opspec_conformance._cases.case import Case
from opspec_conformance._judge.judge import judge
from opspec_conformance._results import Result
from opspec_conformance._search.cases import CaseTerrain

PLAIN = "softmax/float32/plain"
AT_ONCE = 1e-6
"""No time to explore. A failure that is known is shrunk all the same."""
KERNEL = """
import os
import numpy as np

def softmax(x, scale=1.0):
    scores = x.astype(np.float64) * scale
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    y = (powers / powers.sum(-1, keepdims=True)).astype(x.dtype)
    if x.shape[-1] > 40 and x.size:
        ACTION
    return y
"""


def softmax_wrong_if(condition):
    def softmax(x, scale=1.0):
        scores = x.astype(np.float64) * scale
        powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        y = powers / powers.sum(-1, keepdims=True)
        return (y * (1.1 if condition(x, scale) else 1)).astype(x.dtype)

    return softmax


def searched(kernel, until=lambda report: report.failures, **options):
    """Search for a second, or for longer on a machine that is too busy to get far enough in one."""
    for seconds in (1, 4, 16, 64):
        if until(report := check("softmax", kernel, search=seconds, **options)):
            break
    return report


def has_explored(report):
    return "judged 0" not in said(report)


def said(report):
    return " ".join(str(report).split())


def proposals(op, seed, batches, constraints=None, share=lambda case: 0.1):
    """The cases that a search names to a kernel that passes them all."""
    steps = CaseTerrain(registry.contract(op), ["float32"], constraints, seed).search([]).steps()
    names = {"backend": "b", "kernel": "k", "op": op, "dtype": "float32", "device": "cpu"}
    found, batch = [], next(steps)
    for _ in range(batches):
        found += batch.points
        results = [
            Result(**names, case=c.id, status="passed", share=share(c)) for c in batch.points
        ]
        batch = steps.send(results)
    return found


def test_a_failure_is_shrunk_to_what_it_needs_and_its_edge_is_found():
    kernel = softmax_wrong_if(lambda x, scale: x.shape[-1] > 1234 and scale != 1)
    case = "softmax/float32/rank=4,rows=3,width=3000,values=wide,scale=-1.5,layout=stepped"
    report = check("softmax", kernel, cases=[case], search=AT_ONCE)
    (cause,) = report.causes
    assert cause.smallest.case == "softmax/float32/rank=1,width=1235,scale=0.37"
    assert "It fails from width=1235." in said(report)
    assert not check("softmax", kernel, cases=[cause.smallest.case]).ok


def test_an_edge_is_found_where_only_one_element_shows_it():
    def attention(q, k, v, mask=None):
        if mask is not None:
            mask = mask[..., torch.arange(mask.shape[-1]).char().long().clamp(min=0)]
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    case = "attention/float32/length=2,keys=250,mask=bool"
    report = check("attention", attention, framework="torch", cases=[case], search=AT_ONCE)
    assert "It fails from keys=129." in said(report)


def test_it_does_not_say_from_where_larger_sizes_pass():
    kernel = softmax_wrong_if(lambda x, scale: x.shape[-1] % 64 == 0)
    report = check("softmax", kernel, cases=["softmax/float32/width=512"], search=AT_ONCE)
    assert "It fails at width=64 (but not at 63 or 65)." in said(report)


def test_it_finds_what_the_cases_miss_and_a_later_run_replays_that_first(tmp_path):
    kernel, kept = softmax_wrong_if(lambda x, scale: x.shape[-1] > 40), tmp_path / "found.txt"
    assert not searched(kernel, cases=[PLAIN], found=kept).ok
    smallest = "softmax/float32/rank=1,width=41"
    assert kept.read_text().splitlines()[1:] == [smallest]

    others = "gelu/float32/plain\nmine/float32/plain\nsoftmax/float32/mask=bool  # not its\n"
    kept.write_text(kept.read_text() + others)
    later = check("softmax", kernel, dtypes=["float32"], level="quick", found=kept)
    assert (later.results[0].case, later.results[0].status) == (smallest, "failed")
    assert not any("mask" in result.case for result in later.results)


def test_a_right_kernel_is_told_how_much_was_tried():
    report = searched(softmax_wrong_if(lambda *_: False), has_explored, cases=[PLAIN])
    assert report.ok
    assert len(report.results) == 1
    assert "The search judged" in said(report)
    assert json.loads(report.to_json())["settings"]["search"] in (1, 4, 16, 64)


def test_a_known_failure_is_not_found_again_under_another_id(tmp_path):
    (known := tmp_path / "known").write_text("failed softmax/float32/width=300\n")
    kernel = softmax_wrong_if(lambda x, scale: x.shape[-1] > 40)
    cases = ["softmax/float32/width=300"]
    report = searched(kernel, has_explored, cases=cases, expect=known)
    assert report.ok
    assert has_explored(report)
    assert "It left out those that have all that a known failure needs." in said(report)


def test_a_known_failure_does_not_hide_a_new_one(tmp_path):
    (known := tmp_path / "known").write_text("failed softmax/float32/plain\n")
    kernel = softmax_wrong_if(lambda x, scale: 20 <= x.shape[-1] <= 45 or scale < 0)
    report = searched(kernel, cases=[PLAIN], expect=known)
    assert report.failures
    assert all("scale=-" in result.case for result in report.failures)


def test_a_known_failure_in_one_dtype_does_not_hide_its_like_in_another(tmp_path):
    (known := tmp_path / "known").write_text("failed softmax/float16/plain\n")
    kernel = softmax_wrong_if(lambda x, scale: x.shape[-1] > (3 if x.itemsize == 2 else 40))
    report = searched(kernel, cases=[PLAIN, "softmax/float16/plain"], expect=known)
    assert [result.case for result in report.failures] == ["softmax/float32/rank=1,width=41"]


def test_a_failure_in_every_dtype_is_reported_once():
    kernel = softmax_wrong_if(lambda x, scale: x.shape[-1] > 40)
    report = searched(kernel, cases=[PLAIN, "softmax/float16/plain"])
    assert [result.case.split("/")[2] for result in report.failures] == ["rank=1,width=41"]


def test_its_course_depends_on_its_seed_alone():
    first, again, other = ([c.id for c in proposals("attention", s, 3)] for s in (1, 1, 2))
    assert first == again
    assert len({id.partition("@")[0] for id in first} & {id.partition("@")[0] for id in other}) < 5


@pytest.mark.parametrize("op", registry.contracts())
def test_every_case_that_it_names_replays_from_its_id(op):
    for case in proposals(op, 0, 2):
        assert Case.parse(case.id).choice == case.choice
        if case.cost < 20_000:
            case.build()


def test_it_goes_off_the_lists_but_keeps_to_what_is_declared():
    factors = Case.parse("attention/float32/plain").space.factors
    cases = proposals("attention", 0, 20, {"depth": [64, 128], "causal": [False]})
    assert {case.choice["depth"] for case in cases} == {64, 128}
    assert {case.choice["causal"] for case in cases} == {False}
    for name in ("keys", "batch", "scale", "window"):
        assert any(case.choice[name] not in factors[name].values for case in cases), name


def test_it_steers_toward_the_largest_errors():
    def is_near(case):
        return case.choice["values"] == "rising"

    steered = proposals("softmax", 0, 20, share=lambda case: 0.9 if is_near(case) else 0.1)
    blind = proposals("softmax", 0, 20)
    assert sum(map(is_near, steered)) > 4 * sum(map(is_near, blind)) > 0


@pytest.mark.parametrize("action", ["y *= 1.1", "os.abort()"])
def test_the_command_finds_the_same_case_with_any_number_of_workers(installation, action):
    (installation.folder / "k.py").write_text(KERNEL.replace("ACTION", action))
    for jobs in ("1", "2") if action != "os.abort()" else ("2",):
        start = "softmax/float32/" + ("width=47" if action == "os.abort()" else "plain")
        seconds = "0.001" if action == "os.abort()" else "1"
        flags = "--case", start, "--search", seconds, "--jobs", jobs, "--found", f"found{jobs}"
        status, output = installation.run("conform", "k.py:softmax", *flags)
        assert status == 1
        assert "It fails from width=41." in output
        kept = (installation.folder / f"found{jobs}").read_text()
        assert kept.endswith("\nsoftmax/float32/rank=1,width=41\n")


def test_isolated_too():
    kernel = softmax_wrong_if(lambda x, scale: x.shape[-1] > 40)
    cases = ["softmax/float32/width=300"]
    report = check("softmax", kernel, cases=cases, search=AT_ONCE, isolate=True)
    assert "It fails from width=41." in said(report)


def test_against_a_reference(tmp_path):
    def kernel(x):
        return x.exp() * (1.1 if x.shape[1] > 23 and not x.is_contiguous() else 1)

    how = {"level": "quick", "gradients": False, "found": tmp_path / "found"}
    example = (torch.randn(4, 8),)
    assert check_against(torch.exp, kernel, example, **how).ok
    report = check_against(torch.exp, kernel, example, search=2, **how)
    assert ":1=24" in said(report).partition("It fails from")[2][:40]
    assert json.loads(report.to_json())["settings"]["search"] == 2
    later = check_against(torch.exp, kernel, example, **how)
    assert later.results[0].status == "failed"


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "5", True])
def test_a_bad_time_is_refused(seconds):
    with pytest.raises(ValueError, match="search must be a number of seconds"):
        check("softmax", np.exp, cases=[PLAIN], search=seconds)


def test_a_bad_line_of_the_file_is_named_and_the_file_is_kept(tmp_path):
    (kept := tmp_path / "found").write_text("# mine\nsoftmax/float32/widht=3\n")
    with pytest.raises(ValueError, match=r"found, line 2: .*width"):
        check("softmax", np.exp, level="quick", search=1, found=kept)
    assert kept.read_text() == "# mine\nsoftmax/float32/widht=3\n"


@pytest.mark.parametrize(
    "case",
    [
        "layer_norm/bfloat16/rank=3,rows=7,width=2,values=large,weight=normal@11",
        "linear/float32/rows=1,inner=33,columns=6,values=tiny,bias=normal@12",
        "linear/float32/rows=3,inner=255,columns=6,values=cancelling,weight=transposed@11",
        "attention/float32/batch=3,heads=1,length=2,depth=1025,values=rising",
        "linear/float32/rank=3,rows=64,inner=1,columns=1,batch=3,layout=expanded@102",
        "linear/float32/rank=3,rows=14,inner=6,columns=257,batch=3,layout=expanded@107",
        "linear_cross_entropy/float32/rows=411,width=1,classes=161,layout=expanded@101",
        "adamw/bfloat16/tensors=68,elements=1,values=sparse,betas=0.0247..0.0766,weight_decay=0.0@101",
        "mha/bfloat16/batch=1,length=4096,keys=2,width=3,heads=1,depth=2,context=given@2",
        "attention/float16/batch=1,heads=1,length=65539,keys=2,depth=2,values=overflow,gradients=off@1",
        "linear/float32/rows=2,inner=65544,columns=2,values=cancelling,layout=transposed,upstream=ones@5",
        "layer_norm/float16/rows=1,width=32776,values=constant@5",
        "linear_cross_entropy/bfloat16/rows=65539,width=3,classes=2,values=wide,bias=float32,ignore_index=0,reduction=none,layout=transposed@3",
        "compositional_attention/bfloat16/batch=0,width=1,key_width=9,heads=1,depth=1,rule_width=1,gradients=key@303",
        "quantize_fp8/bfloat16/rows=16,width=2,values=binades@303",
        "quantize_fp8/float32/rank=1,width=2,values=codes,scale=1e+36@303",
    ],
)
@pytest.mark.parametrize("backend", ["torch", "tf", "paddle"])
def test_our_kernels_pass_what_searches_have_found(case, backend):
    case = Case.parse(case)
    for kernel in registry.kernels(backend):
        if kernel.kernel.op == case.contract.name and kernel.runs_on("cpu"):
            assert judge(kernel, case.prepared()).findings == [], kernel.kernel.name

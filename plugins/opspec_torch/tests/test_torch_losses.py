"""The chunked `linear_cross_entropy`, whose sizes few of the suite's cases reach."""

import pytest
import torch
from torch.nn import functional

import opspec

ROWS, WIDTH, CLASSES = 301, 8, 4200  # Two chunks, of unequal length.
ADJUSTED = {"logit_scale": 0.7, "softcap": 4.0, "z_loss": 0.05}


def inputs(transposed=False):
    weight = torch.randn(CLASSES, WIDTH).T if transposed else torch.randn(WIDTH, CLASSES)
    leaves = [torch.randn(ROWS, WIDTH), weight, torch.randn(CLASSES)]
    labels = torch.randint(CLASSES, (ROWS,)).masked_fill(torch.rand(ROWS) < 0.2, -100)
    return [leaf.requires_grad_() for leaf in leaves], labels


def fused(x, weight, bias, labels, **options):
    return opspec.get("linear_cross_entropy")(x, weight, labels, bias=bias, **options)


def plain(x, weight, bias, labels, logit_scale=1.0, softcap=None, z_loss=0.0, **options):
    logits = (x @ weight + bias) * logit_scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    penalties = z_loss * logits.logsumexp(-1).square() * (labels >= 0)
    if options["reduction"] != "none":
        penalties = penalties.sum() / ((labels >= 0).sum() if options["reduction"] == "mean" else 1)
    return functional.cross_entropy(logits, labels, **options) + penalties


@pytest.mark.parametrize(
    ("reduction", "transposed", "compiles"),
    [
        ("mean", False, False),
        ("sum", True, False),
        ("none", True, False),
        ("mean", True, True),
        ("none", False, True),
    ],
)
@pytest.mark.parametrize("more", [{}, ADJUSTED], ids=["plain", "adjusted"])
def test_loss_and_gradients(reduction, transposed, compiles, more, near):
    torch.compiler.reset()
    (leaves, labels), options = inputs(transposed), {"reduction": reduction, "label_smoothing": 0.1}
    options |= more
    function = torch.compile(fused, fullgraph=True, backend="aot_eager") if compiles else fused
    got, expected = function(*leaves, labels, **options), plain(*leaves, labels, **options)
    near(got, expected)
    cotangent = torch.randn_like(got)
    gradients = torch.autograd.grad(got, leaves, cotangent)
    near(gradients, torch.autograd.grad(expected, leaves, cotangent))
    assert gradients[1].stride() == leaves[1].stride()


def test_a_retained_graph_gives_its_gradients_twice(near):
    leaves, labels = inputs()
    loss = 3 * fused(*leaves, labels)
    first = [gradient.clone() for gradient in torch.autograd.grad(loss, leaves, retain_graph=True)]
    near(torch.autograd.grad(loss, leaves), first)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives_with_a_frozen_weight(reduction, near):
    (x, weight, bias), labels = inputs()

    def second(function):
        loss = function(x, weight.detach(), bias, labels, reduction=reduction).square().sum()
        (dx,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, bias))

    near(second(fused), second(plain), 1e-4)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_adjusted_logits_are_not_kept(reduction):
    (leaves, labels), saved = inputs(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fused(*leaves, labels, reduction=reduction, **ADJUSTED)
    assert max(tensor.numel() for tensor in saved) == WIDTH * CLASSES


@pytest.mark.parametrize("options", [{}, ADJUSTED], ids=["plain", "adjusted"])
def test_a_scalar_loss_takes_three_products_a_chunk(options):
    leaves, labels = inputs()
    with torch.profiler.profile() as profile:
        fused(*leaves, labels, **options).backward()
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == 3 * 2


def test_a_tied_weight_has_the_same_gradient_when_that_is_to_be_differentiated():
    weight = torch.randn(8, 5000, requires_grad=True)
    ids, labels = torch.randint(5000, (2, 64))
    ours = opspec.get("linear_cross_entropy")(weight.T[ids], weight, labels)
    theirs = torch.nn.functional.cross_entropy(weight.T[ids] @ weight, labels)
    got, expected = (torch.autograd.grad(y, weight, create_graph=True) for y in (ours, theirs))
    torch.testing.assert_close(got, expected)

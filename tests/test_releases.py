"""What each release promised, as frozen in `releases/`. Those files never change."""

import ast
import inspect
import pickle
from pathlib import Path

import keras
import numpy as np
import paddle
import pytest
import torch

import opspec_conformance

TESTS = Path(__file__).parent
each_release = pytest.mark.parametrize(
    "release", sorted((TESTS / "releases").iterdir()), ids=lambda folder: folder.name
)


def entries(listing):
    """The parameters or flags of each public name."""
    found = {}
    for line in listing.splitlines():
        if line.startswith("opspec "):
            _, command, *flags = line.split()
            found[f"opspec {command}"] = flags
        elif not line.startswith("#"):
            name, bracket, signature = line.partition("(")
            found[name] = bracket + signature or "()"
    return found


def parameters(signature):
    """By name: the position or `None`, whether it can be named, and the default or `None`."""
    given = ast.parse(f"def f{signature.replace('<factory>', '...')}: ...").body[0].args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    found = {
        p.arg: (index, p in given.args, default and ast.unparse(default))
        for index, (p, default) in enumerate(zip(positional, defaults, strict=True))
    }
    for p, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        found[p.arg] = (None, True, default and ast.unparse(default))
    return found | {
        s: (None, False, "") for s, p in [("*", given.vararg), ("**", given.kwarg)] if p
    }


def breaks(released, current):
    """Each way in which a program written against one listing could fail on the other."""
    now = entries(current)
    for name, was in entries(released).items():
        if name not in now:
            yield f"{name} is gone"
        elif isinstance(was, list):
            yield from (f"{name} lacks {flag}" for flag in was if flag not in now[name])
        else:
            old, new = parameters(was), parameters(now[name])
            yield from (f"{name} needs {p}" for p in new if p not in old and new[p][2] is None)
            yield from (f"{name} changed {p}" for p in old if not still_takes(old[p], new.get(p)))


def still_takes(old, new):
    if new is None:
        return False
    (position, by_name, default), (new_position, new_by_name, new_default) = old, new
    same_place = position in (None, new_position)
    return same_place and new_by_name >= by_name and default in (None, new_default)


@each_release
def test_every_released_name_parameter_and_flag_is_still_there(release):
    # `test_public_api.py` checks that the current listing is true.
    listings = ((folder / "public_api.txt").read_text() for folder in (release, TESTS))
    # These now default to `None`, which means what it did unless the function is declared.
    follow_declaration = {
        f"opspec_conformance.check changed {p}" for p in ("framework", "gradients")
    }
    assert set(breaks(*listings)) <= follow_declaration
    for name in ("framework", "gradients"):
        parameter = inspect.signature(opspec_conformance.check).parameters[name]
        assert (parameter.kind, parameter.default) == (parameter.KEYWORD_ONLY, None)


@pytest.mark.parametrize(
    ("released", "current", "problems"),
    [
        ("m.f(a, *, b=1)", "m.f(a, b=1, c=2, **rest)", []),
        ("m.f(a)", "m.g(a)", ["m.f is gone"]),
        ("m.f(a)", "m.f(a, *, b)", ["m.f needs b"]),
        ("m.f(a, b=1)", "m.f(a, c=0, b=1)", ["m.f changed b"]),
        ("m.f(a, b=1)", "m.f(a, *, b=1)", ["m.f changed b"]),
        ("m.f(a, b=1)", "m.f(a, b=2)", ["m.f changed b"]),
        ("m.f(a)", "m.f(a, /)", ["m.f changed a"]),
        ("m.f(a, **rest)", "m.f(a)", ["m.f changed **"]),
        ("opspec show op --all", "opspec show op", ["opspec show lacks --all"]),
    ],
)
def test_a_break_is_told_from_an_extension(released, current, problems):
    assert list(breaks(released, current)) == problems


@each_release
@pytest.mark.parametrize(
    ("name", "tensor"),
    [("torch", torch.tensor), ("keras", keras.ops.array), ("paddle", paddle.to_tensor)],
)
def test_pickled_layers_compute_what_they_did(release, name, tensor):
    samples = pickle.loads((release / f"{name}-layers.pickle").read_bytes())
    assert len(samples) >= 3
    for layer, x, y in samples:
        with torch.no_grad():
            np.testing.assert_allclose(layer(tensor(x)).numpy(), y, rtol=1e-5, atol=1e-6)


@each_release
def test_a_pickled_optimiser_takes_the_step_that_it_took(release):
    optimizer, expected = pickle.loads((release / "torch-optimizer.pickle").read_bytes())
    (param,) = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    optimizer.scale_loss(param.float().square().sum()).backward()
    optimizer.step()
    assert param.tolist() == expected

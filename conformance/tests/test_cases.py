"""Cases are named, seeded and rebuilt from their ids."""

import itertools
import shlex

import numpy as np
import pytest

from opspec._base.trees import arrays_of
from opspec._dispatch import registry
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.generation import generate
from opspec_conformance._cases.layouts import LAYOUTS, laid_out
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._judge.memory import GuardedCopy, same_bits

each_contract = pytest.mark.parametrize(
    "contract", registry.contracts().values(), ids=list(registry.contracts())
)


def arrays(case_id):
    inputs = Case.parse(case_id).build()
    return arrays_of(inputs.arguments) | inputs.cotangents


@each_contract
def test_every_id_names_its_own_case_and_needs_no_quoting(contract):
    for case in generate(contract, "float32", "full", seed=3):
        assert Case.parse(case.id).choice == case.choice
        assert shlex.quote(case.id) == case.id


@each_contract
def test_the_default_level_tries_every_value_of_every_factor(contract):
    cases = generate(contract, "float32", "standard")
    space = suite_for(contract).space
    for name, factor in space.factors.items():
        untried = {*factor.mixed, *factor.alone} - {case.choice[name] for case in cases}
        # Some values go with no other, such as a broadcast of what is updated in place.
        assert not untried or name in ("layout", "only", "position"), name


@each_contract
def test_a_factor_named_after_an_option_starts_at_its_default(contract):
    factors = suite_for(contract).space.factors
    for name in contract.defaults.keys() & factors.keys():
        assert factors[name].baseline == contract.defaults[name], name


def test_attention_options_meet_in_pairs():
    contract = registry.contract("attention")
    cases = generate(contract, "float32", "standard")
    for pair in itertools.combinations(contract.defaults, 2):
        assert any(set(pair) <= case.non_defaults.keys() for case in cases), pair


def test_the_full_level_has_offsets_past_32_bits():
    cases = generate(registry.contract("softmax"), "bfloat16", "full")
    (far,) = (case for case in cases if case.choice["layout"] == "far")
    x = GuardedCopy(far.build().arguments["x"]).array
    assert x.strides[0] // x.itemsize * (len(x) - 1) >= 2**31


def test_an_id_fixes_the_data_and_a_seed_changes_it():
    plain = "attention/bfloat16/length=5,mask=float,layout=mixed"
    first, again, other = arrays(plain), arrays(plain), arrays(plain + "@1")
    assert all(same_bits(first[name], again[name]) for name in first)
    assert not any(same_bits(first[name], other[name]) for name in first)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("softmax", "is not a case id"),
        ("sofmax/float32/plain", "Did you mean 'softmax'"),
        ("softmax/float33/plain", "Did you mean 'float32'"),
        ("softmax/float32/widht=3", "Did you mean 'width'"),
        ("softmax/float32/width=-3", "width cannot be -3"),
        ("softmax/float32/mask=maybe", "mask cannot be 'maybe'"),
        ("softmax/float32/axis=0.5", "axis cannot be 0.5"),
        ("softmax/float32/rank=1,axis=2", "do not go together"),
        ("softmax/float32/width=1000000000000", "Use smaller sizes"),
        ("softmax/float32/rank=5,repeats=1000000000000", "Use smaller sizes"),
        ("attention/float32/dropout=7", "dropout must be a number from 0 to 1"),
    ],
)
def test_a_bad_id_is_explained(text, message):
    with pytest.raises(ValueError, match=message):
        Case.parse(text).build()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_guarded_copy_keeps_the_layout_and_sees_stray_writes(layout):
    view = laid_out(np.arange(24, dtype=np.float32).reshape(2, 3, 4), layout)
    copy = GuardedCopy(view)
    assert not view.flags.c_contiguous or copy.array.ctypes.data % 16 == 4
    assert copy.array.strides == view.strides
    np.testing.assert_array_equal(copy.array, view)

    copy.array[...] = 5
    assert copy.is_intact()
    np.lib.stride_tricks.as_strided(copy.array, (2,), (-128,))[1] = 5
    assert not copy.is_intact()

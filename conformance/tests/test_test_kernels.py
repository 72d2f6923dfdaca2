"""The suite on its own kernels: every correct one passes, and every faulty one fails."""

import itertools

import numpy as np
import pytest

from opspec._dispatch import registry
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.generation import generate
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._judge.judge import judge
from opspec_conformance._oracles.differences import gradient_mistake
from opspec_conformance._tolerances.formats import TESTED_DTYPES
from opspec_conformance._tolerances.rules import compare, compare_bits

each_contract = pytest.mark.parametrize(
    "contract", registry.contracts().values(), ids=list(registry.contracts())
)


def cases_of(contract, level, seed=0):
    """With the dtypes taking turns."""
    lists = [generate(contract, dtype, level, seed) for dtype in TESTED_DTYPES]
    return [case for case in itertools.chain(*itertools.zip_longest(*lists)) if case]


def bound(kernels, contract):
    return {each.name: registry.bind(each.kernel(contract), "test") for each in kernels}


@each_contract
def test_correct_kernels_pass(contract):
    kernels = bound(suite_for(contract).correct, contract)
    assert len(kernels) >= 2
    for case in cases_of(contract, "quick", seed=1):
        for name, kernel in kernels.items():
            assert judge(kernel, case.prepared()).findings == [], f"{name} on {case.id}"


@pytest.mark.parametrize(
    "case",
    [
        # A finite mask swallows the scores.
        "mha/bfloat16/mask=finite,hides=row@2",
        # Scores beside a huge bias round to either side of a step.
        "softmax/float32/rows=1032,width=2,values=low,bias=sunk,bias_shape=matrix",
        "softmax/float32/rank=2,rows=1,width=32769,values=equal,mask=inf,hides=nothing,bias=float32",
        "softmax/float16/rank=5,rows=257,width=2,values=high,bias=sunk,bias_shape=matrix",
        "softmax/float32/rows=1,width=2,batch=4104,values=wide,bias=sunk,bias_shape=outer,axis=1",
        # Or the scores of every row round together.
        "attention/float16/heads=4097,kv_heads=1,length=2,depth=2,values=high,bias=sunk,"
        "bias_shape=vector,seed=7,layout=transposed,upstream=ones,position=leading",
        # Rows that repeat keep terms of one sign together.
        "layer_norm/float32/rank=3,rows=17,width=9,bias=normal,layout=expanded@13",
        # Equal terms round the same way, 360 times over.
        "softmax/float32/rank=4,rows=2,width=384,values=sparse,axis=1,position=trailing",
        # A kernel keeps a gradient that the allowed rounding would flush to zero.
        "mha/float16/length=7,width=16,depth=6,weights=float32,scale=1e-20,gradients=weights",
        # A gradient cancels to zero.
        "compositional_attention/bfloat16/batch=1,length=5600,keys=2,heads=1,rules=2,scorer=qk@7",
    ],
)
def test_correct_kernels_pass_where_rounding_is_not_random(case):
    case = Case.parse(case)
    contract = case.contract
    for kernel in bound(suite_for(contract).correct, contract).values():
        assert judge(kernel, case.prepared()).findings == []


@each_contract
def test_the_default_level_rejects_every_faulty_kernel(contract):
    faults = suite_for(contract).faults
    survivors = bound(faults, contract)
    assert len(survivors) == len(faults)
    for case in cases_of(contract, "standard"):
        for name, kernel in list(survivors.items()):
            findings = judge(kernel, case.prepared(), only_once=True).findings
            # Raising would be a slip in the faulty kernel, and not the fault that it stands for.
            if findings and (findings[0].rule != "raised" or name == "empty-input-fails"):
                del survivors[name]
    assert not survivors


@each_contract
def test_every_output_has_a_case_that_rejects_zeros(contract):
    for dtype in set(TESTED_DTYPES) & set(suite_for(contract).cases.dtypes):
        outputs, rejecting = set(), set()
        for case in generate(contract, dtype, "quick"):
            prepared = case.prepared()
            if prepared.inputs.arguments.get("dropout") or prepared.inputs.arguments.get("rate"):
                prepared = Case.parse(f"{contract.name}/{dtype}/{undropped(contract)}").prepared()
            oracle = prepared.oracle("strict", None)
            for name, info in prepared.inputs.outputs.items():
                zeros, exact = np.zeros(info.shape, info.dtype), oracle.exact(name)
                if exact is None:
                    finding = compare(zeros, oracle.expected(name)).finding
                else:
                    finding = compare_bits(zeros, exact, name)
                kind = name.rstrip(".0123456789")
                outputs.add(kind)
                rejecting.update([kind] if finding else [])
        # What is constant along a softmax's axis has no gradient.
        assert outputs - rejecting <= {"d(weights.key_bias)", "d(weights.score_bias)"}, dtype


@each_contract
def test_each_gradient_is_the_derivative_unless_it_is_a_surrogate(contract):
    found = []
    for case in generate(contract, "float32", "quick"):
        inputs = case.prepared().inputs
        if case.cost <= 4000 and not contract.is_random(inputs.arguments):
            found += filter(None, (gradient_mistake(inputs, path) for path in inputs.needs[:3]))
    assert bool(found) == suite_for(contract).cases.surrogate_gradient, found[:1]


def undropped(contract):
    return "rate=0.0" if contract.name == "dropout" else "plain"

"""The suite on its own kernels: every honest one passes, and every faulty one fails."""

import itertools

import numpy as np
import pytest

from opspec import _registry
from opspec_conformance._generation import generate
from opspec_conformance._judge import examine, trial_of
from opspec_conformance._precision import TESTED_DTYPES
from opspec_conformance._rules import compare, compare_bits
from opspec_conformance._suite import suite_for

each_contract = pytest.mark.parametrize(
    "contract", _registry.contracts().values(), ids=list(_registry.contracts())
)


def case_ids(contract, level, seed=0):
    """With the dtypes taking turns."""
    lists = [generate(contract, dtype, level, seed) for dtype in TESTED_DTYPES]
    return [case.id for case in itertools.chain(*itertools.zip_longest(*lists)) if case]


def bound(specimens, contract):
    return {each.name: _registry.bind(each.kernel(contract), "specimen") for each in specimens}


@each_contract
def test_honest_kernels_pass(contract):
    kernels = bound(suite_for(contract).honest, contract)
    assert len(kernels) >= 2
    for case in case_ids(contract, "quick", seed=1):
        for name, kernel in kernels.items():
            assert examine(kernel, trial_of(case)).findings == [], f"{name} on {case}"


@pytest.mark.parametrize(
    "case",
    [
        # A finite mask swallows the scores.
        "mha/bfloat16/mask=finite,hides=row@2",
        # A gradient cancels to zero.
        "compositional_attention/bfloat16/batch=1,length=5600,keys=2,heads=1,rules=2,scorer=qk@7",
    ],
)
def test_honest_kernels_pass_where_rounding_is_not_random(case):
    contract = trial_of(case).inputs.contract
    for kernel in bound(suite_for(contract).honest, contract).values():
        assert examine(kernel, trial_of(case)).findings == []


@each_contract
def test_the_default_level_rejects_every_faulty_kernel(contract):
    faults = suite_for(contract).faults
    survivors = bound(faults, contract)
    assert len(survivors) == len(faults)
    for case in case_ids(contract, "standard"):
        for name, kernel in list(survivors.items()):
            findings = examine(kernel, trial_of(case), only_once=True).findings
            # Raising would be a slip in the specimen, and not the fault that it stands for.
            if findings and (findings[0].rule != "raised" or name == "empty-input-fails"):
                del survivors[name]
    assert not survivors


@each_contract
def test_every_output_has_a_case_that_rejects_zeros(contract):
    for dtype in set(TESTED_DTYPES) & set(suite_for(contract).dtypes):
        outputs, rejecting = set(), set()
        for case in generate(contract, dtype, "quick"):
            trial = trial_of(case.id)
            if trial.inputs.arguments.get("dropout") or trial.inputs.arguments.get("rate"):
                trial = trial_of(case.id.partition(dtype)[0] + f"{dtype}/{undropped(contract)}")
            oracle = trial.oracle("strict", None)
            for name, info in trial.inputs.outputs.items():
                zeros, exact = np.zeros(info.shape, info.dtype), oracle.exact(name)
                if exact is None:
                    finding = compare(zeros, oracle[name]).finding
                else:
                    finding = compare_bits(zeros, exact, name)
                kind = name.rstrip(".0123456789")
                outputs.add(kind)
                rejecting.update([kind] if finding else [])
        # What is constant along a softmax's axis has no gradient.
        assert outputs - rejecting <= {"d(weights.key_bias)", "d(weights.score_bias)"}, dtype


def undropped(contract):
    return "rate=0.0" if contract.name == "dropout" else "plain"

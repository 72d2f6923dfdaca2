"""`compositional_attention` against recordings of facebookresearch/xformers 0.0.22."""

import json
import os

import numpy as np
import pytest

import opspec
from opspec._contracts.primitives import ReferenceNamespace
from opspec._dispatch import registry
from opspec_conformance import assert_conforms

VARIABLE = "OPSPEC_COMPOSITIONAL_RECORDINGS"
MAPS = {
    "q": "query", "k": "key", "v": "value", "sq": "selection", "o": "output",
    "s": "score", "sk": "score", "s2": "score", "s1": "hidden",
}  # fmt: skip


@pytest.fixture(scope="module")
def recordings():
    if VARIABLE not in os.environ:
        pytest.skip(f"Set {VARIABLE} to the path of the recordings.")
    with np.load(os.environ[VARIABLE], allow_pickle=False) as file:
        data = dict(file)
    return [Recording(data, **entry) for entry in json.loads(str(data["index"]))]


class Recording:
    def __init__(self, data, id, scenario, config):
        def under(prefix):
            return {k.removeprefix(prefix): v for k, v in data.items() if k.startswith(prefix)}

        self.id, self.results, self.gradients = id, under(f"{id}/"), under(f"{id}/grad/")
        inputs, parameters = under(f"{scenario}/"), under(f"{id}/param/")
        self.dy = inputs["dy"]

        # The recorded name of each argument. A shared array has several uses.
        inputs_of = {"query": "xq", "key": "xk", "value": "xv"}
        self.names = {path: "x" if "x" in inputs else name for path, name in inputs_of.items()}
        fields = {MAPS[name[1:]] + "_bias" * (name[0] == "b"): name for name in parameters}
        if "Wk" not in parameters:
            fields |= {"key": "Wq", "value": "Wq", "key_bias": "bq", "value_bias": "bq"}
        self.names |= {f"weights.{field}": name for field, name in fields.items()}

        scorer = "qk" if config["qk_rule"] else "nonlinear" if config["nonlinear"] else "linear"
        self.arguments = {
            **{path: inputs[self.names[path]] for path in inputs_of},
            "weights": opspec.CompositionalWeights(**{f: parameters[n] for f, n in fields.items()}),
            "heads": config["num_heads"],
            "rules": config.get("num_rules"),
            "scorer": scorer,
            "q_compose": config["q_compose"],
            "mask": inputs.get("mask"),
            "causal": config["causal"],
        }

    def assert_close(self, got, want):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-10, err_msg=self.id, strict=True)

    def assert_conforms(self, result):
        def recorded(*arrays, **options):
            return self.results[result].copy()

        assert_conforms("compositional_attention", recorded, **self.arguments)


def test_outputs_match(recordings):
    assert len(recordings) == 40
    operator = opspec.get("compositional_attention", backend="reference")
    for recording in recordings:
        recording.assert_close(operator(**recording.arguments), recording.results["y"])


def test_gradients_match(recordings):
    contract = registry.contract("compositional_attention")
    xp = ReferenceNamespace(registry.framework("numpy"))
    for recording in recordings:
        found = contract.gradient(xp, recording.dy, **contract.bind((), recording.arguments))
        totals = {}
        for path, name in recording.names.items():
            totals[name] = totals.get(name, 0) + found[path]
        assert totals.keys() == recording.gradients.keys()
        for name, want in recording.gradients.items():
            recording.assert_close(totals[name], want)


def test_suite_accepts_the_right_outputs(recordings):
    for recording in recordings:
        recording.assert_conforms("y")


def test_suite_rejects_the_outputs_that_mix_samples(recordings):
    # The linear scorer cancels the selection query, and with it the mixing.
    mixed = [
        r for r in recordings if r.arguments["q_compose"] and r.arguments["scorer"] != "linear"
    ]
    assert len(mixed) == 15
    for recording in mixed:
        with pytest.raises(AssertionError, match="does not conform to compositional_attention"):
            recording.assert_conforms("y_upstream_batched")

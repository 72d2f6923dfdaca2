"""A program that trains under mixed precision gives the results that each release gave."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

HERE = Path(__file__).parent
program = SimpleNamespace(**runpy.run_path(str(HERE / "mixed_precision_training.py")))
RECORDS = {
    folder: json.loads((folder / "results.json").read_text())
    for folder in (HERE / "releases").iterdir()
}

# Keras forgets `auto_scale_loss=False` on loading, and then cannot restore an unscaled optimiser.
pytestmark = pytest.mark.filterwarnings("ignore:Skipping variable loading")


def assert_same(found, recorded):
    assert found["optimizer"] == recorded["optimizer"]
    assert found["loss_scale"] == recorded["loss_scale"]
    for ours, theirs in zip(found["variables"], recorded["variables"], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)  # Processors differ in the last bits.


@pytest.mark.parametrize("run", program.RUNS)
def test_it_trains_saves_and_resumes_as_it_did(run, tmp_path):
    results = program.results(run, tmp_path)
    for record in RECORDS.values():
        for stage, recorded in record[run].items():
            assert_same(results[stage], recorded)


@pytest.mark.parametrize("file", program.FILES)
@pytest.mark.parametrize("run", program.SAVED_RUNS)
def test_it_resumes_from_the_files_of_a_release(run, file):
    for folder, record in RECORDS.items():
        assert_same(program.resumed(run, folder / f"{run}.{file}"), record[run][file])

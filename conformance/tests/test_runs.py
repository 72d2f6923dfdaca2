"""Recording two runs, and finding where they diverge."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from opspec_conformance import Run, compare_runs


def run_of(*steps):
    run = Run()
    for step, tensors in enumerate(steps):
        run.record(step, tensors)
    return run


def test_the_first_step_and_tensor_are_named():
    expected = run_of(*[{"loss": 1.0, "w": np.ones((2, 3)), "b": np.ones(3)}] * 3)
    w = np.ones((2, 3))
    w[1, 2] = 1.5
    got = run_of(expected[0], {"b": np.zeros(3), "w": w, "loss": 1.0}, {**expected[2], "loss": 9.0})
    comparison = compare_runs(got, expected, rtol=0.1, atol=0)
    assert (bool(comparison), comparison.step, comparison.tensor) == (False, 1, "w")
    assert " ".join(str(comparison).split()) == (
        "The runs diverge. w: at step 1, 1 of 6 values is off worst at [1, 2]: got 1.5, expected 1 "
        "5 times the tolerance of 0.1"
    )


def test_runs_that_agree_say_how_closely():
    comparison = compare_runs(run_of({"x": 2.25}), run_of({"x": 2.0}), rtol=0.25, atol=0.5)
    assert (bool(comparison), comparison.step, comparison.share) == (True, None, 0.25)


@pytest.mark.parametrize(
    ("got", "expected", "agrees"),
    [
        (math.nan, math.nan, True),
        (math.inf, math.inf, True),
        (math.nan, 1.0, False),
        (1.0, math.nan, False),
        (1.0, math.inf, False),
        (-math.inf, math.inf, False),
    ],
)
def test_special_values_must_match(got, expected, agrees):
    runs = [run_of({"x": np.array([value, 1.0])}) for value in (got, expected)]
    assert bool(compare_runs(*runs, rtol=10, atol=10, rms=10)) is agrees


@pytest.mark.parametrize(
    ("got", "message"),
    [
        ([{"x": np.ones(2)}], "x: at step 1, it is missing"),
        ([{"x": np.ones(2), "y": 0}] * 2, "y: at step 0, it is not expected"),
        ([{"x": np.ones(1)}] * 2, "its shape is (1,), expected (2,)"),
    ],
)
def test_steps_names_and_shapes_must_match(got, message):
    assert message in str(compare_runs(run_of(*got), run_of(*[{"x": np.ones(2)}] * 2)))


def test_rms_forgives_a_few_elements_and_patterns_choose_tensors():
    ones, few = np.ones(10_000), np.ones(10_000)
    few[7] = 1.25
    got, expected = run_of({"a.w": few, "loss": 1.001}), run_of({"a.w": ones, "loss": 1.0})
    assert compare_runs(got, expected, rms=0.003)
    assert "RMS error is 0.0025" in str(compare_runs(got, expected, rms=0.002))
    assert compare_runs(got, expected, rms={"*.w": 0.003, "*": 0}).tensor == "loss"
    with pytest.raises(ValueError, match="no pattern in rms matches 'loss'"):
        compare_runs(got, expected, rms={"*.w": 0.003})


def test_a_record_is_a_copy_and_survives_a_file(tmp_path):
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    run = Run()
    run.record(3, {"z/w": weight, "count": 4, "fp8": np.ones(1, ml_dtypes.float8_e5m2)})
    weight.detach().mul_(2)
    run.record(-1, {"format": True})
    run.save(tmp_path / "run")
    loaded = Run.load(tmp_path / "run")
    assert [(step, *tensors) for step, tensors in loaded.items()] == [
        (-1, "format"),
        (3, "z/w", "count", "fp8"),
    ]
    assert loaded[3]["z/w"].tolist() == [1, 1]
    assert compare_runs(loaded, run, rtol=0, atol=0)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_bad_input_is_refused_and_changes_nothing(tmp_path):
    run = run_of({"x": 1.0})
    (tmp_path / "text").write_text("x")
    for attempt, error, message in [
        (lambda: run.record(0, {"y": 1, "x": 2}), ValueError, "step 0 already has 'x'"),
        (lambda: run.record(1, {"y": 1, "z": "text"}), TypeError, "no backend handles 'z'"),
        (lambda: run.record(1, {"y": np.array(["text"])}), TypeError, "must hold real numbers"),
        (lambda: run.record(0.5, {"y": 1}), TypeError, "step must be an integer"),
        (lambda: run.record(1, [1.0]), TypeError, "must map names to values"),
        (lambda: compare_runs(Run(), Run()), ValueError, "expected is empty"),
        (lambda: compare_runs({}, run), TypeError, "got must be a Run"),
        (lambda: compare_runs(run, run, atol=math.nan), ValueError, "atol must be 0 or more"),
        (lambda: Run.load(tmp_path / "text"), ValueError, "is not a run"),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    assert run == {0: {"x": 1.0}}

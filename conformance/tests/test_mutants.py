"""The mutation command, on one small operator."""

import shutil
import subprocess
import sys
from pathlib import Path

COMMAND = Path(__file__).parents[2] / "benchmarks" / "mutation"
OP = "update_loss_scale"


def mutate(command: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, command, "--op", OP], capture_output=True, text=True)


def test_mutants_are_killed_or_explained():
    done = mutate(COMMAND)
    assert done.returncode == 0, done.stdout + done.stderr
    header, _, row, *_ = (line.strip("| ").split(" | ") for line in done.stdout.splitlines())
    counts = dict(zip(header[1:], map(int, row[1:]), strict=True))
    assert counts["Unexplained"] == 0
    assert counts["Wrong value"] > counts["Mutants"] * 3 / 4
    # Equivalent mutants survive, so the kills are not the harness's doing.
    assert counts["Equivalent"] > 0


def test_missing_and_stale_explanations_fail(tmp_path):
    command = shutil.copytree(COMMAND, tmp_path / "mutation")
    stale = f"{OP}.{OP}: good_steps + 1 -> good_steps - 1"
    (command / "survivors.toml").write_text(f'[[equivalent]]\nmutants = ["{stale}"]\n')
    done = mutate(command)
    assert done.returncode == 1
    assert f"unexplained: {OP}.{OP}: float(min_scale) -> min_scale" in done.stdout
    assert f"explained, but no survivor: {stale}" in done.stdout

"""The examples in the manual run, and its links lead somewhere."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page):
    scope = {}
    for example in examples_in(page):
        exec(example, scope)


def test_the_readme_shows_a_real_report(run_python, tmp_path):
    readme = ROOT / "README.md"
    (tmp_path / "mine.py").write_text(examples_in(readme)[0])
    arguments = re.search(r"`opspec (conform mine.py.*?)`", readme.read_text())[1].split()
    script = f"""
        import os
        from opspec_conformance._cli import app
        os.chdir({str(tmp_path)!r})
        app({arguments}, standalone_mode=False)
    """
    assert run_python(script).stdout.split("\n\n")[0] in readme.read_text()


def test_the_example_plugin_conforms(run_python):
    script = """
        from opspec_conformance._cli import app
        app(["conform", "mine", "--level", "quick", "--jobs", "1"])
    """
    assert (
        "Conforms"
        in run_python(script, {"mine": examples_in(ROOT / "docs/guides/backends.md")[0]}).stdout
    )


def test_the_training_example_learns_and_plots(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--steps", "8", "--plot", str(tmp_path / "losses.svg")])
    runpy.run_path(str(ROOT / "examples/train_in_three_precisions.py"), run_name="__main__")
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert len(set(losses)) > 1
    assert losses == pytest.approx([losses[0]] * 3, abs=0.05)
    assert losses[0] < 4.5  # Guessing gives 5.5.
    assert (tmp_path / "losses.svg").stat().st_size > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def leads_somewhere(file, anchor):
        target = page.parent / file if file else page
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(*link)] == []

"""The examples in the manual run and print what it shows, and its links lead somewhere."""

import doctest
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


def without_figures(report):
    """Values and counts of failures may differ between processors. Case ids do not."""
    if "FAILED" not in report:
        return report
    return re.sub(r"(?<= )-?\d[\d.e+-]*\b", "N", report)


@pytest.mark.parametrize(("page", "count"), [("README.md", 1), ("docs/tutorial.md", 3)])
def test_commands_print_what_the_page_shows(page, count, run_python, tmp_path):
    """Each command runs on the file above it, and `...` stands for any lines."""
    steps = re.findall(
        r"```python\n# (\S+)\n(.*?)```.*?```console\n\$ opspec (.*?)\n(.*?)```",
        (ROOT / page).read_text(),
        re.DOTALL,
    )
    assert len(steps) == count
    for name, source, arguments, shown in steps:
        (tmp_path / name).write_text(source)
        script = f"""
            import os
            from opspec_conformance._cli import app
            os.chdir({str(tmp_path)!r})
            app({[*arguments.split(), "--jobs", "1"]}, standalone_mode=False)
        """
        printed = run_python(script).stdout
        expected, got = without_figures(shown), without_figures(printed)
        assert doctest.OutputChecker().check_output(expected, got, doctest.ELLIPSIS), printed


def test_the_architecture_page_names_every_folder():
    page = (ROOT / "docs/architecture.md").read_text()
    packages = [ROOT / "opspec", ROOT / "conformance/opspec_conformance"]
    folders = {file.parent.name for package in packages for file in package.glob("*/__init__.py")}
    assert {folder for folder in folders if f"{folder}/" not in page} == set()


def test_the_readme_links_to_every_guide_and_reference_page():
    readme = (ROOT / "README.md").read_text()
    pages = [page.relative_to(ROOT).as_posix() for page in PAGES[1:]]
    assert [page for page in pages if page not in readme and "/defects-" not in page] == []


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

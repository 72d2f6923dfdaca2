"""`opspec new`: a plugin package that installs and conforms as it stands."""

import re
import shutil
from pathlib import Path

from opspec._base.suggestions import nearest
from opspec._dispatch import registry
from opspec._kernels.kernel import API_VERSION
from opspec_conformance._report import files

_REQUIREMENTS = {
    "numpy": ["opspec"],
    "torch": ["opspec", "opspec-torch"],
    "tf": ["opspec", "opspec-tf"],
    "paddle": ["opspec", "opspec-paddle"],
}
_TEST_REQUIREMENTS = {"tf": ["opspec-tf[cpu]"], "paddle": ["opspec-paddle[cpu]"]}
_RESERVED = ("conformance", "cpu", "hpu", "paddle", "reference", "tf", "torch")


def create(name: str, framework: str, parent: Path) -> Path:
    """Write `parent/opspec-NAME`, whole or not at all."""
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 60:
        raise ValueError(
            f"NAME must be up to 60 lower-case letters and digits, with single hyphens or "
            f"underscores between them; got {name!r}. Try a name such as my-chip."
        )
    if name in (*_RESERVED, *registry.backends()):
        raise ValueError(f"The name {name} is taken by a backend or a package. Choose another.")
    if framework not in _REQUIREMENTS:
        raise ValueError(nearest("framework", framework, _REQUIREMENTS))
    folder, package = parent / f"opspec-{name}", f"opspec_{name.replace('-', '_')}"
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        ".gitignore": "gitignore",
        ".github/workflows/conform.yml": "conform.yml",
        f"{package}/__init__.py": "init.py",
        f"{package}/kernels.py": "kernels.py",
        "tests/test_conformance.py": "test.py",
    }
    values = {
        "name": name,
        "package": package,
        "framework": framework,
        "api_version": API_VERSION,
        "requirements": _REQUIREMENTS[framework],
        "test_requirements": ["pytest-xdist", *_TEST_REQUIREMENTS.get(framework, [])],
    }
    texts = {path: files.render(f"plugin/{t}.jinja", **values) for path, t in templates.items()}
    try:
        folder.mkdir()
    except FileExistsError:
        raise ValueError(f"{folder} already exists. Choose another name, or move it.") from None
    except OSError as error:
        message = f"{folder} cannot be made: {error.strerror}. Use another folder."
        raise ValueError(message) from None
    try:
        for path, text in texts.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder)
        raise
    return folder

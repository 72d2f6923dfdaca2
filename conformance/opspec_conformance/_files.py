"""Writing reports."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("opspec_conformance"),
    autoescape=jinja2.select_autoescape(["html", "svg"]),
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def make_folder(flag: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"{flag} {folder} cannot be made: {error.strerror}. Choose another."
        ) from None


def check_writable(paths: Mapping[str, Path | None]) -> None:
    """Refuse, before a long run, the paths of these flags that could not be written after it."""
    taken: dict[Path, str] = {}
    for flag, path in paths.items():
        if path is None or _is_stream(path):
            continue
        if path.is_dir():
            raise ValueError(f"{flag} {path} is a directory. Name a file.")
        if (other := taken.setdefault(path.resolve(), flag)) != flag:
            raise ValueError(f"{other} and {flag} both name {path}. Give each its own file.")
        try:
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise ValueError(
                f"{flag} {path} cannot be written: {error.strerror}. Choose another folder."
            ) from None


def write_whole(path: Path, text: str) -> None:
    """Leave the old file or the new one, never part of it."""
    if _is_stream(path):
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which must not be replaced."""
    return path.exists() and not (path.is_file() or path.is_dir())

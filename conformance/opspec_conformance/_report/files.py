"""Writing reports."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
    with _as_usage_error(flag, folder):
        folder.mkdir(parents=True, exist_ok=True)


def check_writable(paths: Mapping[str, Path | None]) -> None:
    """Check each flag's path before a long run, so that the run's report is not lost."""
    taken: dict[Path, str] = {}
    for flag, path in paths.items():
        with _as_usage_error(flag, path):
            if path is None or _is_stream(path):
                continue
            if path.is_dir():
                raise ValueError(f"{flag} {path} is a directory. Name a file.")
            if (other := taken.setdefault(path.resolve(), flag)) != flag:
                raise ValueError(f"{other} and {flag} both name {path}. Give each its own file.")
            tempfile.TemporaryFile(dir=path.resolve().parent).close()


def read_text(flag: str, path: Path) -> str:
    given = f"{flag}{path}" if flag.endswith("=") else f"{flag} {path}"
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{given} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"{given} is not UTF-8 text. Save it as UTF-8.") from None


def write_whole(flag: str, path: Path, content: str | bytes) -> None:
    """Replace the file atomically, or append to a stream."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with _as_usage_error(flag, path):
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.write(data)
            return
        partial = path.resolve().with_name(f".opspec-{os.getpid()}")
        try:
            partial.write_bytes(data)
            partial.replace(path.resolve())
        finally:
            partial.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """Whether `path` is like /dev/stdout, which must not be replaced even if it leads to a file."""
    is_descriptor = str(path).startswith(("/dev/std", "/dev/fd/"))
    return is_descriptor or (path.exists() and not (path.is_file() or path.is_dir()))


@contextmanager
def _as_usage_error(flag: str, path: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(
            f"{flag} {path} cannot be written: {error.strerror}. Choose another path."
        ) from None

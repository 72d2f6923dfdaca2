"""Running a user's file as Python would import it, alone or as part of its package."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


def parsed(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes(), str(path))


def imported(path: Path) -> ModuleType:
    """The file's module. Its package may have imported it already."""
    tree = parsed(path)
    if package := _import_package(path, tree):
        name = package if path.stem == "__init__" else f"{package}.{path.stem}"
        if name in sys.modules:
            return sys.modules[name]
    return executed(path, tree)


def executed(path: Path, tree: ast.Module) -> ModuleType:
    """The module that `tree` makes, as if it had been imported from `path`."""
    package = _import_package(path, tree)
    name = f"{package}.{path.stem}" if package else path.stem
    name = f"{name}_under_test" if name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=None)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    arguments, sys.argv = sys.argv, [str(path)]  # A script may parse them.
    try:
        exec(compile(tree, path, "exec"), vars(module))
    finally:
        sys.argv = arguments
    return module


@contextmanager
def forgotten_after() -> Iterator[None]:
    """Forget the files loaded meanwhile and their neighbours, whose names the next may reuse."""
    before, modules = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        folders = [Path(folder) for folder in sys.path if folder not in before]
        sys.path[:] = before
        for name in sys.modules.keys() - modules:
            top = name.partition(".")[0].removesuffix("_under_test")
            if any((f / top).is_dir() or (f / f"{top}.py").is_file() for f in folders):
                del sys.modules[name]


def _import_package(path: Path, tree: ast.Module) -> str:
    """Put the file's surroundings on the path, and import its package if the file uses that."""
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    levels = max((getattr(node, "level", 0) for node in imports), default=0)
    root = path.parent
    while root != root.parent and (
        (root / "__init__.py").is_file() or len(path.relative_to(root).parts) <= levels
    ):
        root = root.parent
    parts = path.parent.relative_to(root).parts
    names = {
        (getattr(node, "module", None) or alias.name).partition(".")[0]
        for node in imports
        for alias in node.names
    }
    uses_package = bool(parts and (levels or parts[0] in names))
    if (uses_package or not parts) and str(root) not in sys.path:  # As for a script.
        sys.path.insert(0, str(root))
    # These go last: a package may have a triton.py of its own, and still mean the library.
    last = dict.fromkeys(map(str, (path.parent, root, Path.cwd())))
    sys.path += [folder for folder in last if folder not in sys.path]
    if not uses_package:
        return ""
    package = importlib.import_module(".".join(parts))
    if path.parent not in (Path(folder).resolve() for folder in package.__path__):
        raise ImportError(
            f"its package {package.__name__} is already imported from {package.__path__[0]}. "
            "Rename the folder, or install that copy in place of the other"
        )
    return package.__name__

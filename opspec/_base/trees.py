"""Arguments as trees: an array may sit in a tuple, as `weights.query` and `segments.0` do.

Every call walks its arguments several times, so the walks pass quickly over plain options.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Array: TypeAlias = Any  # of any framework
Arguments: TypeAlias = dict[str, Any]


def is_array(value: object) -> bool:
    # `torch.compile` cannot ask a symbolic number what attributes it has.
    return type(value) not in (int, float) and hasattr(value, "shape")


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """Return `tree` with `function(path, leaf)` for each leaf. Lists come back as tuples."""
    if not isinstance(tree, (tuple, list)):
        return function(path, tree)
    fields = getattr(tree, "_fields", None)
    items = [
        map_leaves(function, item, f"{path}.{fields[index] if fields else index}")
        for index, item in enumerate(tree)
    ]
    return type(tree)(*items) if fields else tuple(items)


def map_arrays(function: Callable[[str, Array], Any], trees: Mapping[str, Any]) -> Arguments:
    """Return `trees` with `function(path, array)` for each array."""

    def convert(path: str, leaf: Any) -> Any:
        return function(path, leaf) if is_array(leaf) else leaf

    mapped = dict(trees)
    for name, tree in trees.items():
        if tree is None:
            continue
        if isinstance(tree, (tuple, list)):
            mapped[name] = map_leaves(convert, tree, name)
        elif is_array(tree):
            mapped[name] = function(name, tree)
    return mapped


def arrays_of(trees: Mapping[str, Any]) -> dict[str, Array]:
    """Return every array in `trees`, by path."""
    found: dict[str, Array] = {}
    for name, tree in trees.items():
        if tree is None:
            continue
        if isinstance(tree, (tuple, list)):
            keys = getattr(tree, "_fields", None) or range(len(tree))
            found.update(arrays_of({f"{name}.{key}": tree[i] for i, key in enumerate(keys)}))
        elif is_array(tree):
            found[name] = tree
    return found


def with_arrays(trees: Mapping[str, Any], arrays: Mapping[str, Array]) -> Arguments:
    """Return `trees` with `arrays` in place of those at the same paths."""
    return map_arrays(lambda path, array: arrays.get(path, array), trees)


def root(path: str) -> str:
    """The parameter that holds `path`."""
    return path.partition(".")[0]

"""Building the reference of `--against` and its example, at the file's sizes or at smaller ones."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from opspec._adapters.recording import Unrecordable
from opspec_conformance._against.check import built, example_of
from opspec_conformance._against.options import Options
from opspec_conformance._against.run import Example
from opspec_conformance._judge.errors import KernelError, blamed_on_kernel
from opspec_conformance._runner.problem_file import Source, constants_in

SHRUNK_ELEMENTS = 2**20
_SMALLEST = 8  # Kernel sizes, strides and counts of groups or heads are seldom larger.
_NOT_A_SIZE = re.compile("scal|limit|value|factor|theta|base|cap|seed|temperature")


class Loaded(NamedTuple):
    example: Example
    init_inputs: Sequence[Any]


def load(
    source: Source, constants: Mapping[str, Any], options: Options, in_eval_mode: bool = False
) -> Loaded:
    try:
        with blamed_on_kernel():
            module = built(lambda: source.load(constants), options)
            if not hasattr(module, "get_inputs"):
                raise ValueError("it has no get_inputs(). Add one that returns the arguments.")
            init_inputs = built(getattr(module, "get_init_inputs", tuple), options)
            reference = built(lambda: source.instance(module, init_inputs, in_eval_mode), options)
            return Loaded(example_of(reference, module.get_inputs, {}, options), init_inputs)
    except KernelError as error:
        if isinstance(error.__cause__, Unrecordable):
            raise error.__cause__ from None
        raise ValueError(f"Loading {source} {error}") from None


def shrunk(
    source: Source, given: Mapping[str, Any], options: Options, elements: int = SHRUNK_ELEMENTS
) -> dict[str, Any]:
    """New values for the file's sizes, all halved alike until about `elements` are held at once.

    Where the reference then fails or is constant, each size in turn is left as it is.
    """
    literals = constants_in(source.path)
    sizes = {
        name: size
        for name, size in literals.items()
        if name not in given and _halved(size) != size and not _NOT_A_SIZE.search(name)
    }
    for limit in (min(elements, options.max_elements), options.max_elements):
        for kept in (None, *sizes):
            free = {name: size for name, size in sizes.items() if name != kept}
            varying = _varying(source, given, free, replace(options, max_elements=limit))
            found = list(varying if limit <= elements else islice(varying, 1))
            if found:
                return {name: size for name, size in found[-1].items() if size != sizes[name]}
    raise ValueError(
        f"--shrink found no sizes at which {source} fits, runs and gives results that vary. "
        "Choose some with --set."
    )


def _varying(
    source: Source, given: Mapping[str, Any], sizes: dict[str, Any], options: Options
) -> Iterator[dict[str, Any]]:
    """The halvings of `sizes` that fit and give results that vary, smallest first."""
    for scaled in _smallest_first(sizes):
        try:
            if _varies(source, {**given, **scaled}, options):
                yield scaled
        except ValueError as error:
            if isinstance(error, Unrecordable) and error.kind == "large":
                return


def _smallest_first(sizes: dict[str, Any]) -> Iterator[dict[str, Any]]:
    smaller = {name: _halved(size) for name, size in sizes.items()}
    if smaller != sizes:
        yield from _smallest_first(smaller)
    yield sizes


def _halved(size: Any) -> Any:
    """An odd size stays odd, since its author may have meant it to miss a tile's edge."""
    if isinstance(size, tuple | list):
        return type(size)(map(_halved, size))
    return (size // 2) | (size % 2) if type(size) is int and size >= 2 * _SMALLEST else size


def _varies(source: Source, constants: Mapping[str, Any], options: Options) -> bool:
    example = load(source, constants, options).example
    other = load(source, constants, replace(options, seed=options.seed + 1)).example
    first, second = (e.reference.try_forward(e.call).results for e in (example, other))
    return not first or any(not np.array_equal(first[name], second[name]) for name in first)

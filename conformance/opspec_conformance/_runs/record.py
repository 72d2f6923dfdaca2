"""A record of a training run: named tensors, step by step."""

import operator
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opspec._dispatch import registry

Tensors: TypeAlias = Mapping[str, NDArray[Any]]

_FORMAT = 1


class Run(Mapping[int, Tensors]):
    """Copies of a run's tensors, for `compare_runs`. `run[step][name]` is a NumPy array."""

    def __init__(self) -> None:
        self._steps: dict[int, dict[str, NDArray[Any]]] = {}

    def record(self, step: int, tensors: Mapping[str, Any]) -> None:
        """Copy numbers, or arrays of any framework with a plugin. A step may take several calls."""
        if not isinstance(step, int | np.integer):
            raise TypeError(f"record: step must be an integer, got {step!r}.")
        if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
            raise TypeError(
                f"record: tensors must map names to values, got a {type(tensors).__name__}. "
                'Pass something like {"loss": loss}.'
            )
        if twice := sorted(self._steps.get(step, {}).keys() & tensors.keys()):
            raise ValueError(f"record: step {step} already has {twice[0]!r}. Use another name.")
        copies = {name: _copy(name, value) for name, value in tensors.items()}
        self._steps.setdefault(operator.index(step), {}).update(copies)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.npz` file, to compare runs of different processes or machines."""
        arrays: dict[str, Any] = {
            f"{step}/{name}": array for step in self for name, array in self[step].items()
        }
        partial = Path(f"{os.fspath(path)}.{os.getpid()}")
        try:
            with partial.open("wb") as file:
                np.savez(file, format=_FORMAT, **arrays)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Run":
        """Read what `save` wrote."""
        run = cls()
        try:
            with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                if (found := arrays["format"]) != _FORMAT:
                    raise ValueError(f"its format is {found}. Upgrade opspec")
                for key in arrays:
                    if key != "format":
                        step, _, name = key.partition("/")
                        run.record(int(step), {name: arrays[key]})
        except (KeyError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is not a run that `Run.save` wrote: {error}.") from None
        return run

    def __getitem__(self, step: int) -> Tensors:
        return self._steps[step]

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._steps))

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        return f"<Run of {len(self)} steps>"


def _copy(name: str, value: Any) -> NDArray[Any]:
    if not isinstance(value, int | float | np.generic | np.ndarray):
        value = registry.framework_of("record", {repr(name): value}).to_numpy(value)
    array = np.array(value)
    if array.dtype.name.startswith(("bfloat", "float8")):  # NumPy's files cannot name these.
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"record: {name!r} must hold real numbers, got {array.dtype}.")
    return array

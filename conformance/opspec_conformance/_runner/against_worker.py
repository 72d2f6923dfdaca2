"""The process of a kernel that is judged `--against` a reference. It is sent only inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opspec._dispatch import registry
from opspec_conformance import _interpreter
from opspec_conformance._against.call import Call, Matches, strides_of, with_strides
from opspec_conformance._against.callee import Callee, Interface, Response
from opspec_conformance._against.check import kernel_device
from opspec_conformance._against.options import Options
from opspec_conformance._declaration import declaration_of
from opspec_conformance._judge.errors import KernelError, blamed_on_kernel
from opspec_conformance._results import Finding
from opspec_conformance._runner import user_file
from opspec_conformance._runner.problem_file import Source
from opspec_conformance._tolerances.formats import Values

_ALIGNMENT = 16


@dataclass(frozen=True)
class Recipe:
    """How to build the kernel."""

    source: Source
    constants: Mapping[str, Any]
    init_inputs: Sequence[Any]
    in_eval_mode: bool
    framework: str | None
    devices: tuple[str | None, str]
    """The one that was asked for, and the reference's."""
    options: Options
    interpret: bool


class Portable(NamedTuple):
    """An array with its layout, which pickling would lose."""

    values: Values
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, x: Values) -> "Portable":
        return cls(x, strides_of(x), x.ctypes.data % _ALIGNMENT // x.itemsize)


_kernel: Callee
_repeat: Callable[[int], None]


def warm_up(source: Source) -> None:
    """Import PyTorch while the other process does, if the kernel is going to."""
    if b"import torch" in source.path.read_bytes():
        registry.framework("torch")


def load(recipe: Recipe) -> Interface | Finding:
    global _kernel
    try:
        with blamed_on_kernel("loading it "):
            if recipe.interpret:
                _interpreter.enable()
            module = recipe.source.load(recipe.constants)
            framework = registry.framework(
                recipe.framework or user_file.framework_of(module, "torch")
            )
            with framework.seeded(recipe.options.seed):  # As the reference's was.
                function = recipe.source.instance(module, recipe.init_inputs, recipe.in_eval_mode)
            device = kernel_device(framework, *recipe.devices)
            is_strict = recipe.options.under(declaration_of(function)).is_strict
            _kernel = Callee(function, framework, device, is_strict)
            return _kernel.interface
    except KernelError as error:
        return error.finding


def respond(call: Call, names: Matches) -> Response:
    return _kernel.respond(_unpacked(call), names)


def prepare_timing(call: Call, names: Matches) -> None:
    global _repeat
    _repeat = _kernel.repeater(_unpacked(call), names)


def repeat(count: int) -> None:
    _repeat(count)


def _unpacked(call: Call) -> Call:
    return call.with_each(lambda portable: with_strides(*portable))

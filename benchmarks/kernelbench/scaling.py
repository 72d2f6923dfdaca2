"""A KernelBench problem, scaled down until a CPU can judge dozens of kernels against it."""

import ast
from collections.abc import Iterator
from pathlib import Path

from opspec._adapters.recording import Unrecordable
from opspec_conformance._against.options import Options
from opspec_conformance._against.run import Example
from opspec_conformance._runner import problem_loading
from opspec_conformance._runner.problem_file import Source, constants_in

_ELEMENTS = 2**16
_IMAGE = 224
_LAST_SIDES = {  # The places where a network counts on the size of its last feature map.
    "* 7 * 7": "* {side} * {side}",
    "* 6 * 6": "* {less} * {less}",
    "AvgPool2d(7)": "AvgPool2d({side})",
    "window_size=7": "window_size=2",
}


def scaled(path: Path, folder: Path, options: Options) -> Example:
    source = Source(folder / path.name, "Model")
    for constants in _attempts(path, source.path):
        try:
            return _shrunk(source, constants, options)
        except ValueError as error:
            failure = error
    raise failure


def _attempts(original: Path, copy: Path) -> Iterator[dict[str, int]]:
    """Write each version of the file, and give the constants that `--shrink` must leave alone."""
    text = original.read_text()
    if original.parent.name != "level3":
        copy.write_text(text.replace(f"{_IMAGE}, {_IMAGE})", "32, 32)"))
        yield from ({"batch_size": 4}, {})
        return
    images = [32, 64, _IMAGE] if str(_IMAGE) in text else [_IMAGE]
    for narrowing in (8, 4, 1):
        for image in images[1:] if "window_size" in text else images:  # Swin halves once more.
            copy.write_text(_rewritten(text, narrowing, image))
            sides = {name: size for name, size in constants_in(copy).items() if size == image}
            yield sides | {"batch_size": 8}


def _shrunk(source: Source, constants: dict[str, int], options: Options) -> Example:
    constants |= problem_loading.shrunk(source, constants, options, _ELEMENTS)
    example = problem_loading.load(source, constants, options).example
    try:
        example.reference.record(example.call)
    except Unrecordable as error:
        if error.kind != "random":
            raise
        return problem_loading.load(source, constants, options, in_eval_mode=True).example
    return example


def _rewritten(text: str, narrowing: int, image: int) -> str:
    """With smaller images, and with the widths in its code divided by `narrowing`."""
    for pattern, smaller in _LAST_SIDES.items():
        text = text.replace(pattern, smaller.format(side=image // 32, less=image // 32 - 1))
    tree = ast.parse(text.replace("\nfeatures = 64", "\nfeatures = 4"))  # U-Net multiplies it.
    for statement in tree.body:
        is_class = isinstance(statement, ast.ClassDef)
        has_widths = is_class or getattr(statement, "name", "") == "get_init_inputs"
        for node in ast.walk(statement):
            if not (isinstance(node, ast.Constant) and type(node.value) is int):
                continue
            if node.value == _IMAGE and ("image_size" in text or not is_class):
                node.value = image
            elif has_widths and node.value >= 16 and node.value % narrowing == 0:
                node.value //= narrowing
    return ast.unparse(tree)

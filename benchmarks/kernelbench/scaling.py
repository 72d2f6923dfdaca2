"""A KernelBench problem, scaled down until a CPU can judge dozens of kernels against it."""

import ast
from pathlib import Path

from opspec._adapters.recording import Unrecordable
from opspec_conformance._against.options import Options
from opspec_conformance._against.run import Example
from opspec_conformance._runner import problem_loading
from opspec_conformance._runner.problem_file import Source, constants_in

ELEMENTS = 2**16
_IMAGES = (32, 64, 112, 224)
_NARROWINGS = (8, 4, 1)
_LAST_SIDES = {  # The places where a network counts on the size of its last feature map.
    "* 7 * 7": "* {side} * {side}",
    "* 6 * 6": "* {less} * {less}",
    "AvgPool2d(7)": "AvgPool2d({side})",
    "window_size=7": "window_size=2",
}


def scaled(path: Path, folder: Path, options: Options) -> Example:
    """`--shrink` does most of it. Whole networks also have sizes written into their code."""
    text, source = path.read_text(), Source(folder / path.name, "Model")
    is_network = path.parent.name == "level3"
    has_images = is_network and "224" in text
    images = _IMAGES["window_size" in text :] if has_images else [224]  # Swin halves once more.
    for narrowing in _NARROWINGS if is_network else [1]:
        for image in images:
            source.path.write_text(_rewritten(text, narrowing, image) if is_network else text)
            try:
                sizes = constants_in(source.path) if has_images else {}
                kept = {name: size for name, size in sizes.items() if size == image}
                return _shrunk(source, kept | {"batch_size": 8 if is_network else 4}, options)
            except ValueError as error:
                failure = error
    raise failure


def _shrunk(source: Source, constants: dict[str, int], options: Options) -> Example:
    constants |= problem_loading.shrunk(source, constants, options, ELEMENTS)
    example = problem_loading.load(source, constants, options).example
    try:
        example.reference.record(example.call)
    except Unrecordable as error:
        if error.kind != "random":
            raise
        return problem_loading.load(source, constants, options, in_eval_mode=True).example
    return example


def _rewritten(text: str, narrowing: int, image: int) -> str:
    """With smaller images, and with the widths that its classes fix divided by `narrowing`."""
    for pattern, smaller in _LAST_SIDES.items():
        text = text.replace(pattern, smaller.format(side=image // 32, less=image // 32 - 1))
    tree = ast.parse(text)
    for statement in tree.body:
        is_class = isinstance(statement, ast.ClassDef)
        has_widths = is_class or getattr(statement, "name", "") == "get_init_inputs"
        for node in ast.walk(statement):
            if not (isinstance(node, ast.Constant) and type(node.value) is int):
                continue
            if node.value == 224 and ("image_size" in text or not is_class):
                node.value = image
            elif has_widths and node.value >= 16 and node.value % narrowing == 0:
                node.value //= narrowing
    return ast.unparse(tree)

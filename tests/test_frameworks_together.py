from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parent.parent / "examples" / "transformer_block.py"


# Between them, each framework comes before and after each other one.
@pytest.mark.extended
@pytest.mark.parametrize("order", ["torch tensorflow paddle", "paddle tensorflow torch"])
def test_one_block_gives_the_same_on_every_framework(run_python, order):
    script = f"import runpy; runpy.run_path({str(EXAMPLE)!r})['main']({order.split()})"
    assert [line.split()[0] for line in run_python(script).stdout.splitlines()] == order.split()


def test_a_pytorch_user_imports_no_other_framework(run_python):
    script = """
        import sys, opspec, torch
        opspec.get("softmax")(torch.ones(3))
        print({"tensorflow", "keras", "paddle", "triton"} & set(sys.modules))
    """
    assert run_python(script).stdout == "set()\n"


def test_a_plugin_whose_framework_is_missing_says_what_to_install(run_python):
    script = """
        import sys
        sys.modules.update(tensorflow=None, paddle=None)
        import numpy, opspec, pytest
        opspec.get("gelu")(numpy.ones(3))
        for backend, package in {"tf": "tensorflow", "paddle": "paddlepaddle"}.items():
            with pytest.raises(RuntimeError, match=f"pip install {package}`"):
                opspec.get("softmax", backend=backend)
    """
    assert run_python(script).stderr == ""

from habana_frameworks.torch import _chip


def is_lazy():
    return _chip.IS_LAZY

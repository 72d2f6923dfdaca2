from habana_frameworks.torch import _chip


def mark_step(device_str="", sync=False):
    _chip.queued = 0

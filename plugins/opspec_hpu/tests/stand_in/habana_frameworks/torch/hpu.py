"""Also `torch.hpu`. The card shares the CPU's random generator."""

import torch

from habana_frameworks.torch import _chip

Stream, Event = torch.Stream, torch.Event


def is_available():
    return bool(_chip.NAME)


def device_count():
    return int(is_available())


def get_device_name(device=None):
    _chip.is_acquired = is_available()
    return _chip.NAME


def synchronize():
    _chip.is_acquired, _chip.queued = True, 0


def is_initialized():
    return _chip.is_acquired


def current_device():
    return 0


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def get_rng_state(device="hpu"):
    return torch.get_rng_state()


def set_rng_state(state, device="hpu"):
    torch.set_rng_state(state)


def manual_seed_all(seed):
    torch.default_generator.manual_seed(seed)


def _is_in_bad_fork():
    return False

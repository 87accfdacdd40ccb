"""`torch.ort`, the counterpart of `torch.cuda`."""

import contextlib
from typing import Any

import torch

from torch_ort._native import ops

_Device = torch.device | str | int | None

# Activation checkpointing saves the random state only of a device that says this.
_initialized = True


def _index(device: _Device) -> int:
    if device is None:
        return current_device()
    if isinstance(device, int):
        return device
    parsed = torch.device(device)
    if parsed.type != "ort":
        raise ValueError(f"Expected an ort device, but got: {device}")
    return current_device() if parsed.index is None else parsed.index


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _lazy_init() -> None:
    """Without this hook, `torch.accelerator.synchronize()` does nothing on PyTorch 2.11."""


def _is_in_bad_fork() -> bool:
    return bool(ops.is_in_bad_fork())


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def device_count() -> int:
    """One for each GPU, or without any for each local rank, and more once a higher one is used."""
    return int(ops.device_count())


def current_device() -> int:
    return int(ops.current_device())


def set_device(device: _Device) -> None:
    """Chooses the device that a bare "ort" means in this thread."""
    ops.set_current_device(_index(device))


class device:
    """A context in which a bare "ort" means this device."""

    def __init__(self, device: _Device) -> None:
        self._index = _index(device)

    def __enter__(self) -> None:
        self._previous = current_device()
        set_device(self._index)

    def __exit__(self, *exception: object) -> None:
        set_device(self._previous)


def synchronize(device: _Device = None) -> None:
    """Runs everything that has been recorded, and waits for it. Raises for a bad index."""
    ops.synchronize(_index(device))


def Stream(device: _Device = None, priority: int = 0) -> torch.Stream:
    """All of a device's streams are ordered as one."""
    return torch.Stream(torch.device("ort", _index(device)), priority=priority)


def Event(enable_timing: bool = False) -> torch.Event:
    return torch.Event("ort", enable_timing=enable_timing)


def current_stream(device: _Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(_index(device))


def stream(chosen: torch.Stream | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if chosen is None else chosen


def _generator(device: _Device = None) -> torch.Generator:
    generator: torch.Generator = ops.default_generator(_index(device))
    return generator


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(ops.max_devices()):
        _generator(index).manual_seed(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: _Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def memory_stats(device: _Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(_index(device))


def memory_allocated(device: _Device = None) -> int:
    """The bytes that hold tensors' values. A value that is still pending has none."""
    return torch.accelerator.memory_allocated(_index(device))


def max_memory_allocated(device: _Device = None) -> int:
    return torch.accelerator.max_memory_allocated(_index(device))


def reset_peak_memory_stats(device: _Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(_index(device))


def empty_cache() -> None:
    """Frees the executors' scratch memory, frozen weights and replays, and cached CUDA blocks."""
    torch.accelerator.empty_cache()

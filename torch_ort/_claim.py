import functools
from collections.abc import Callable

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_ort import _device_module
from torch_ort._integrations import hub_kernels
from torch_ort._native import ops


def _hook(action: Callable[[], None]) -> Callable[..., None]:
    def hook(*_: object) -> None:
        if not torch.compiler.is_compiling():
            action()

    return hook


@functools.cache
def claim() -> None:
    """Gives PyTorch's PrivateUse1 device the name "ort"."""
    owner = torch._C._get_privateuse1_backend_name()
    if owner not in ("privateuseone", "ort"):
        raise RuntimeError(
            f"PyTorch has room for one device from outside, and '{owner}' has already claimed it"
        )
    ops.claim()
    torch._register_device_module("ort", _device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    register_optimizer_step_pre_hook(_hook(ops.begin_optimizer_step))
    register_optimizer_step_post_hook(_hook(ops.end_optimizer_step))
    hub_kernels.allow_the_device()
    if ops.autograd_started_without_device():
        # Autograd has no thread for the device and cannot add one, so use the caller's.
        torch.autograd.set_multithreading_enabled(False)

import functools

import torch

from torch_ort import _device_module, _foreign_autocast, _training_hooks
from torch_ort._integrations import hub_kernels
from torch_ort._native import ops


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
    _training_hooks.register()
    torch.library.impl("torch_ort::adopt_autocast", "cpu", _foreign_autocast.adopt)
    hub_kernels.allow_the_device()
    # Autograd has no thread for a device that is claimed after the first backward().
    torch.autograd.set_multithreading_enabled(False)

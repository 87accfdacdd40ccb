import functools

import torch

from torch_ort import _device_module, _foreign_autocast, _training_hooks
from torch_ort._integrations import hf_safetensors, hub_kernels, pytorch, vision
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
    for library in pytorch, vision, hub_kernels, hf_safetensors:
        library.register()
    # Autograd has no thread for a device that is claimed after the first backward().
    torch.autograd.set_multithreading_enabled(False)


def claim_as_accelerator() -> None:
    """Also makes it the device that libraries choose when a program names none."""
    claim()
    pytorch.offer()

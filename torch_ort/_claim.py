import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_ort._device import foreign_autocast, training_hooks
from torch_ort._device import module as device_module
from torch_ort._integrations import (
    ao_tensors,
    bnb_kernels,
    flex_attention,
    hf_accelerate,
    hf_activations,
    hf_generation,
    hf_safetensors,
    hf_trainer,
    hub_kernels,
    process_groups,
    pytorch,
    storages,
    vision,
)
from torch_ort._native import ops
from torch_ort._private import outside_device_name, register_device_module


def _compile(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
    from torch_ort.compiler import Compiler  # which takes seconds

    return Compiler()(module, inputs)


@functools.cache
def claim() -> None:
    """Gives PyTorch's PrivateUse1 device the name "ort", which makes it the accelerator."""
    owner = outside_device_name()
    if owner not in ("privateuseone", "ort"):
        raise RuntimeError(
            f"PyTorch has room for one device from outside, and '{owner}' has already claimed it"
        )
    ops.claim()
    register_device_module("ort", device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    training_hooks.register()
    torch.library.impl("torch_ort::adopt_autocast", "cpu", foreign_autocast.adopt)
    pytorch.register(_compile)
    storages.register(claim)
    for library in (
        process_groups,
        vision,
        ao_tensors,
        bnb_kernels,
        flex_attention,
        hf_accelerate,
        hf_activations,
        hf_generation,
        hf_safetensors,
        hf_trainer,
        hub_kernels,
    ):
        library.register()

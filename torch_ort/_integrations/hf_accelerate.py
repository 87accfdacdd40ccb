"""What accelerate has no switch for: our ranks, our compile backend's name, and ORTModule."""

import functools
import os
from typing import Any

import torch

from torch_ort._device import module as device_module
from torch_ort._integrations import process_groups
from torch_ort._support.patching import after_import, around


def _run_on_the_device(accelerate: Any) -> None:
    @around(accelerate.PartialState, "_prepare_backend")
    def _(
        prepare: Any,
        state: Any,
        /,
        cpu: bool = False,
        sagemaker_dp: bool = False,
        backend: Any = None,
    ) -> Any:
        named = state.device  # by ACCELERATE_TORCH_DEVICE
        if cpu or (named is not None and named.type != "ort"):
            return prepare(state, cpu, sagemaker_dp, backend)
        rank = int(os.environ.get("LOCAL_RANK", -1))
        if rank < 0:
            state.device = named or torch.device("ort", device_module.current_device())
            return backend, accelerate.DistributedType.NO
        # For a device that it does not know, accelerate would train each rank on its own.
        state.device = torch.device("ort", rank)
        device_module.set_device(rank)
        return backend or process_groups.default_collectives(), accelerate.DistributedType.MULTI_GPU


def _take_our_backend(accelerate: Any) -> None:
    """The names that accelerate passes on to `torch.compile` are an enum."""
    backends = accelerate.utils.DynamoBackend
    member = str.__new__(backends, "ORT")
    member._name_ = member._value_ = "ORT"
    backends._value2member_map_["ORT"] = member


def _see_through(wrapper: type, accelerate: Any) -> None:
    """`Trainer` saves a pretrained model as one only if it finds it under the compiled wrappers."""

    @around(accelerate.Accelerator, "unwrap_model")
    def _(
        unwrap: Any,
        accelerator: Any,
        /,
        model: Any,
        keep_fp32_wrapper: bool = True,
        keep_torch_compile: bool = True,
    ) -> Any:
        model = unwrap(accelerator, model, keep_fp32_wrapper, keep_torch_compile)
        is_ours = isinstance(model, wrapper)
        return model.module if is_ours and not keep_torch_compile else model


def offer_compile_backend() -> None:
    after_import("accelerate", _take_our_backend)


def unwrap_when_saving(wrapper: type) -> None:
    after_import("accelerate", functools.partial(_see_through, wrapper))


def register() -> None:
    after_import("accelerate", _run_on_the_device)

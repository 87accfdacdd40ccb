"""Keeps the `kernels` package from refusing the device.

Transformers asks it for replacement layers on every `from_pretrained()` and `train()`, and it
raises for a device outside its own list. Past that check, it finds none and keeps PyTorch's.
"""

import sys
from types import ModuleType
from typing import Any

from torch_ort._support.patching import after_import, around


def _accept_ort(kernels: ModuleType) -> None:
    @around(sys.modules[kernels.kernelize.__module__], "_validate_device_type")
    def _(validate: Any, device_type: str) -> None:
        if device_type != "ort":
            validate(device_type)


def register() -> None:
    after_import("kernels", _accept_ort)

"""Keeps the `kernels` package from refusing the device.

Transformers asks it for replacement layers on every `from_pretrained()` and `train()`, and it
raises for a device outside its own list. Past that check, it finds none and keeps PyTorch's.
"""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

MODULE, CHECK = "kernels._internals.layer.kernelize", "_validate_device_type"


def _accept_ort(module: ModuleType) -> None:
    if check := getattr(module, CHECK, None):
        setattr(module, CHECK, lambda device_type: device_type == "ort" or check(device_type))


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _accept_ort(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == MODULE else None
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


def allow_the_device() -> None:
    """Now, or when that package is imported."""
    if MODULE in sys.modules:
        _accept_ort(sys.modules[MODULE])
    else:
        sys.meta_path.insert(0, _Finder())

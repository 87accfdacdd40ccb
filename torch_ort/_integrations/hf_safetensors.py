"""Lets `safetensors.torch.load_file` take the device, as PEFT asks it to for an adapter."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_ort._support.patching import after_import, around


@dataclass
class _Moving:
    """A file that is open for the CPU, whose tensors go to the device as they are read."""

    file: Any
    device: Any

    def __enter__(self) -> "_Moving":
        return self

    def __exit__(self, *error: Any) -> None:
        self.file.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)

    def get_tensor(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self.file.get_tensor(name)
        return tensor.to(self.device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self.file.offset_keys()}


def _open_for_the_device(module: Any) -> None:
    @around(module, "safe_open")
    def _(open_file: Any, filename: Any, framework: str, device: Any = "cpu", **rest: Any) -> Any:
        if str(device).partition(":")[0] != "ort":
            return open_file(filename, framework, device, **rest)
        return _Moving(open_file(filename, framework, "cpu", **rest), device)


def register() -> None:
    after_import("safetensors.torch", _open_for_the_device)

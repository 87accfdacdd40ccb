"""Importing this module lets Lightning take `Trainer(accelerator="ort")`."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

import torch_ort.eager
from torch_ort._device import module as device_module


class OrtAccelerator(Accelerator):
    """One device: the current one, or with `devices=[N]` that of this index."""

    @staticmethod
    def name() -> str:
        return "ort"

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        if devices in (1, "1"):
            return [device_module.current_device()]
        if not isinstance(devices, list | tuple) or len(devices) != 1:
            raise ValueError(f"the ort accelerator takes devices=1 or devices=[N], not {devices!r}")
        return list(devices)

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch_ort.device(index) for index in devices]

    def setup_device(self, device: torch.device) -> None:
        """The device needs none."""

    def setup(self, trainer: Trainer) -> None:
        # For an accelerator that it does not know, Lightning picks the CPU, and CUDA's autocast.
        if (
            isinstance(trainer.strategy, SingleDeviceStrategy)
            and trainer.strategy.root_device.type != "ort"
        ):
            trainer.strategy._root_device = torch.device(
                trainer._accelerator_connector._parallel_devices[0]
            )
        precision = trainer.precision_plugin
        if isinstance(precision, MixedPrecision) and precision.device != "ort":
            precision.device = "ort"
            precision.scaler = precision.scaler and torch.amp.GradScaler("ort")

    def teardown(self) -> None:
        device_module.empty_cache()

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return device_module.memory_stats(device)


AcceleratorRegistry.register("ort", OrtAccelerator, description='The "ort" device', override=True)

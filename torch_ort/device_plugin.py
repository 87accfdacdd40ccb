"""Adds the "ort" device to PyTorch's own tests. `TORCH_TEST_DEVICES` names this file."""

from torch.testing._internal import common_device_type as machinery

import torch_ort.eager  # noqa: F401


class OrtTestBase(machinery.PrivateUse1TestBase):
    device_type = "ort"


# PyTorch adds its generic base by itself if the device was claimed before its tests were imported.
if machinery.PrivateUse1TestBase in machinery.device_type_test_bases:
    machinery.device_type_test_bases.remove(machinery.PrivateUse1TestBase)
# Otherwise it has listed the device under its old name, and would skip tests.
machinery.NATIVE_DEVICES = (*machinery.NATIVE_DEVICES, "ort")  # type: ignore[assignment]

TEST_CLASS = OrtTestBase

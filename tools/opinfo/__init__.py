"""PyTorch's OpInfo database against the device. `tools/opsuite` runs these tests."""

"""Runs PyTorch's own test files against the device."""

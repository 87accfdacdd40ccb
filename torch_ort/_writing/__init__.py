"""Builds, simplifies and saves the ONNX models that other programs run."""

"""Gradients as ONNX models."""

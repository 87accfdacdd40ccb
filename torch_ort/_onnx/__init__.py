"""Reads an ONNX model back into PyTorch's ops, so that autograd and the rules apply to it."""

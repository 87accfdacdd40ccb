"""Compares torch_ort.export with torch.onnx.export(dynamo=True)."""

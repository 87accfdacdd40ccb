"""What PyTorch asks of the device in Python: `torch.ort`, autocast and hooks."""

import os

import torch

from torch_ort._native import ops

FilePath = str | os.PathLike[str]


def raise_errno(code: int, path: FilePath) -> None:
    if code:
        raise OSError(code, os.strerror(code), os.fspath(path))


def replace_file(path: FilePath, data: bytes) -> None:
    """A write that fails or is killed leaves the old file as it was."""
    tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    raise_errno(ops.replace_file(os.fspath(path), tensor), path)

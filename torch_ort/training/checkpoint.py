"""Checkpoint files. The format is the C++ library's, and docs/checkpoints.md lays it out."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx
import torch
from torch import Tensor

from torch_ort._native import classes, ops
from torch_ort._support.files import FilePath, checked_path, raise_errno
from torch_ort.training._stateful import Property

__all__ = ["load_checkpoint_to_model"]


class Stored(NamedTuple):
    """A tensor that need not be in memory yet."""

    like: Tensor
    read: Callable[[], Tensor]

    @staticmethod
    def of(tensor: Tensor) -> "Stored":
        return Stored(tensor, lambda: tensor)


@dataclass
class Contents:
    tensors: dict[str, Stored] = field(default_factory=dict)
    properties: dict[str, Property] = field(default_factory=dict)

    def section(self, name: str) -> dict[str, Property]:
        prefix = f"{name}/"
        items = self.properties.items()
        return {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}

    def add_section(self, name: str, values: Mapping[str, Property]) -> None:
        self.properties.update({f"{name}/{key}": value for key, value in values.items()})


def write(path: FilePath, contents: Contents) -> None:
    integers, reals, texts = (
        {name: kind(x) for name, x in contents.properties.items() if isinstance(x, kind)}
        for kind in (int, float, str)
    )
    for name, value in integers.items():
        if not -(2**63) <= int(value) < 2**63:
            raise ValueError(f"a checkpoint cannot hold '{name}', which needs more than 64 bits")
    tensors = {name: stored.read().detach() for name, stored in contents.tensors.items()}
    raise_errno(ops.save_checkpoint(checked_path(path), tensors, integers, reals, texts), path)


def _require_readable(path: FilePath) -> str:
    with open(path, "rb"):  # noqa: PTH123
        return os.fspath(path)


def read(path: FilePath) -> Contents:
    """Verifies the whole file."""
    file = classes.CheckpointFile(_require_readable(path))
    tensors = {
        name: Stored(like, functools.partial(file.tensor, position))
        for position, (name, like) in enumerate(file.contents().items())
    }
    return Contents(tensors, dict(file.properties()))


def load_checkpoint_to_model(path: FilePath, model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of the model, with the checkpoint's weights in the initializers of their names."""
    data = torch.frombuffer(bytearray(model.SerializeToString()), dtype=torch.uint8)
    loaded = ops.load_checkpoint_to_model(_require_readable(path), data)
    return onnx.load_model_from_string(loaded.numpy().tobytes())

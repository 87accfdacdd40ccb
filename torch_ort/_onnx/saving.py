"""Gives a model's skeleton new values for its tensors. The exporter's writer saves it."""

import copy
from collections.abc import Callable, Mapping

import numpy as np
import onnx
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

from torch_ort._onnx import dtypes, storage
from torch_ort._writing.model import Model
from torch_ort._writing.tensors import DTYPES, tensor_proto

Store = Callable[[str, Tensor], TensorProto]


def _as_stored(key: str, pointer: TensorProto, value: Tensor) -> Tensor:
    """A tensor whose bytes are those that the file holds."""
    if list(value.shape) != list(pointer.dims):
        raise ValueError(
            f"'{key}' has the shape {list(value.shape)}, but the model needs {list(pointer.dims)}"
        )
    if pointer.data_type in DTYPES:
        return value.detach().to(DTYPES[pointer.data_type])
    packed = numpy_helper.from_array(dtypes.to_array(value, pointer.data_type)).raw_data
    return torch.from_numpy(np.frombuffer(packed, np.uint8).copy())


class Refilled(Model):
    """Each weight goes back to its own place, which may be in a branch or in a Constant."""

    def __init__(self, skeleton: onnx.ModelProto, stored: Mapping[str, Tensor]) -> None:
        pointers = storage.pointers(skeleton)
        super().__init__(skeleton, {key: _as_stored(key, x, stored[key]) for key, x in pointers})

    def to_proto(self, store: Store = tensor_proto) -> onnx.ModelProto:
        model = copy.deepcopy(self.outline)
        for key, tensor in storage.pointers(model):
            data = store(key, self.weights[key])
            for field in "name", "dims", "data_type":
                data.ClearField(field)
            for field in "external_data", "data_location":
                tensor.ClearField(field)
            tensor.MergeFrom(data)
        return model

    def _serialized(self, store: Store) -> bytes:
        data: bytes = self.to_proto(store).SerializeToString()
        return data

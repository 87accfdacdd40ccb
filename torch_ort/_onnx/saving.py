"""Writes a model's skeleton with new values for its tensors."""

import copy
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

import onnx
from torch import Tensor

from torch_ort._files import FilePath, replace_file
from torch_ort._onnx import limits, storage

_LEAST_EXTERNAL_BYTES = 1024  # ONNX Runtime wants shapes and axes inside the model
_ALIGNMENT = 4096


def filled(skeleton: onnx.ModelProto, stored: Mapping[str, Tensor]) -> onnx.ModelProto:
    model = copy.deepcopy(skeleton)
    for _, tensor in storage.pointers(model):
        storage.put_back(tensor, stored)
    return model


def save(
    skeleton: onnx.ModelProto, stored: Mapping[str, Tensor], path: FilePath, external: bool | None
) -> None:
    if external is None:
        size = skeleton.ByteSize() + sum(x.nbytes for x in stored.values())
        external = size > limits.FILE_BYTES
    if not external:
        replace_file(path, filled(skeleton, stored).SerializeToString())
        return
    model, data = copy.deepcopy(skeleton), Path(f"{os.fspath(path)}.data")
    draft = data.with_name(f"{data.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("xb") as file:
            for key, tensor in storage.pointers(model):
                if stored[key].nbytes < _LEAST_EXTERNAL_BYTES:
                    storage.put_back(tensor, stored)
                    continue
                offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                length = file.write(storage.bytes_of(tensor, stored[key]))
                storage.point_to(tensor, location=data.name, offset=offset, length=length)
            file.flush()
            os.fsync(file.fileno())
        replace_file(path, model.SerializeToString())
        draft.replace(data)
    finally:
        draft.unlink(missing_ok=True)

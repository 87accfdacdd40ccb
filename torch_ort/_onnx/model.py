"""Loads an ONNX model, and refuses one that is malformed."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError, Message
from onnx import inliner

from torch_ort._onnx import dtypes, limits, nesting, storage
from torch_ort._onnx.external import Folders

Source = bytes | str | os.PathLike[str] | onnx.ModelProto

OPSETS = range(1, onnx.defs.onnx_opset_version() + 1)


@dataclass(frozen=True)
class Input:
    type: str  # of the elements
    shape: list[int | str | None] | None  # a str names a dynamic axis
    is_sequence: bool
    is_optional: bool

    @property
    def dtype(self) -> torch.dtype:
        return dtypes.dtype_named(self.type)


def _input(value: onnx.ValueInfoProto) -> Input:
    kind = value.type
    if is_optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if is_sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    if not kind.HasField("tensor_type"):
        raise NotImplementedError(f"the input '{value.name}' is not made of dense tensors")
    tensor = kind.tensor_type
    shape: list[int | str | None] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    try:
        name = dtypes.name_of(tensor.elem_type)
    except NotImplementedError as error:
        raise NotImplementedError(f"in the input '{value.name}': {error}") from None
    return Input(name, shape if tensor.HasField("shape") else None, is_sequence, is_optional)


def _parse(source: Source) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return copy.deepcopy(source)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        size = path.stat().st_size
        if not path.is_file():
            raise ValueError(f"'{path}' is not a regular file")
        limits.require_within(size, limits.FILE_BYTES, "the size of the file")
        source = path.read_bytes()
    if not isinstance(source, bytes | bytearray | memoryview):
        raise TypeError(f"expected an ONNX model, its bytes or its path, not {source!r:.80}")
    try:
        return onnx.load_model_from_string(bytes(source))
    except DecodeError:
        raise ValueError(
            "the model is not ONNX, or it is truncated or nested too deeply: it cannot be parsed"
        ) from None


def _require_text(message: Any) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    strings: list[Any]
    if isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
        strings, parts = [message.name], list(message.external_data)
    else:
        strings, parts = [], []
        for field, value in message.ListFields():
            if field.type == field.TYPE_STRING:
                strings += [value] if isinstance(value, str | bytes) else value
            elif field.type == field.TYPE_MESSAGE:
                parts += [value] if isinstance(value, Message) else value
    for string in strings:
        if not isinstance(string, str):
            raise ValueError(f"the model is damaged: {string!r:.80} is not UTF-8")
    for part in parts:
        _require_text(part)


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    opsets = {domain_of(each.domain): each.version for each in proto.opset_import}
    if opsets.get("", OPSETS[0]) > OPSETS[-1]:
        raise NotImplementedError(
            f"opset {opsets['']} is not supported; those from {OPSETS[0]} to {OPSETS[-1]} are"
        )
    return opsets


def _inlined(skeleton: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return inliner.inline_local_functions(skeleton)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the model's functions are malformed: {error}") from None


class Model:
    """A skeleton with its functions inlined, without the values of its tensors."""

    def __init__(self, skeleton: onnx.ModelProto) -> None:
        self.skeleton = skeleton
        whole = _inlined(skeleton) if skeleton.functions else skeleton
        self.graph, self.opsets = whole.graph, opsets_of(whole)
        pointers = [(storage.key_of(x), x, y) for _, x, y in storage.tensors_of(skeleton)]
        self.stored = {key: x for key, x, _ in pointers if key is not None}
        self.initializers = {str(key): x for key, x, is_initializer in pointers if is_initializer}
        given = {x.name for x in self.graph.initializer}
        self.inputs = {x.name: _input(x) for x in self.graph.input if x.name not in given}
        self.outputs = [output.name for output in self.graph.output]


def load(source: Source) -> tuple[Model, dict[str, torch.Tensor]]:
    """The model, and its tensors by their keys."""
    folders = Folders(Path(source)) if isinstance(source, str | os.PathLike) else None
    proto = _parse(folders.model if folders else source)
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "outputs"
        raise ValueError(f"the model is not ONNX, or it is truncated: it has no {missing}")
    limits.require_within(len(proto.graph.node), limits.NODES, "the number of nodes")
    _require_text(proto)
    opsets_of(proto)
    stored = storage.take_out(proto, folders)
    skeleton = onnx.load_model_from_string(proto.SerializeToString())  # which frees the data
    nesting.require_modest(skeleton)
    return Model(skeleton), stored

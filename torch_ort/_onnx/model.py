"""Loads an ONNX model, and refuses one that is malformed."""

import graphlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import TensorProto, external_data_helper, inliner, numpy_helper

Source = bytes | str | os.PathLike[str] | onnx.ModelProto

OPSETS = range(7, 26)
_DTYPES = {
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
}


def dtype_of(code: int) -> torch.dtype:
    if code not in _DTYPES:
        is_named = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code) if is_named else code
        raise NotImplementedError(f"the ONNX type {name} is not supported")
    return _DTYPES[code]  # type: ignore[index]


def describe(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node '{node.name or ', '.join(node.output)}'"


@dataclass(frozen=True)
class Input:
    dtype: torch.dtype
    shape: list[int | str | None] | None  # a str names a dynamic axis


def _input(value: onnx.ValueInfoProto) -> Input:
    if not value.type.HasField("tensor_type"):
        raise NotImplementedError(f"the input '{value.name}' is not a tensor")
    tensor = value.type.tensor_type
    shape: list[int | str | None] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return Input(dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)


def _parse(data: bytes) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(bytes(data))
    except DecodeError:
        raise ValueError("the model is not ONNX, or it is truncated: it cannot be parsed") from None


def _opset(proto: onnx.ModelProto) -> int:
    versions = [each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")]
    if not proto.graph.output or not versions:
        missing = "opset" if proto.graph.output else "outputs"
        raise ValueError(f"the model is not ONNX, or it is truncated: it has no {missing}")
    if versions[0] not in OPSETS:
        raise NotImplementedError(
            f"opset {versions[0]} is not supported; those from {OPSETS[0]} to {OPSETS[-1]} are"
        )
    return int(versions[0])


def _in_order(graph: onnx.GraphProto, given: set[str]) -> list[onnx.NodeProto]:
    makers: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in given or makers.setdefault(name, index) != index:
                raise ValueError(f"the model defines '{name}' twice")
    read = [name for node in graph.node for name in node.input] + [x.name for x in graph.output]
    for name in filter(None, read):
        if name not in given and name not in makers:
            raise ValueError(f"the model uses '{name}', which nothing defines")
    needs = {i: [makers[x] for x in node.input if x in makers] for i, node in enumerate(graph.node)}
    try:
        return [graph.node[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise ValueError(
            f"the model has a cycle through {describe(graph.node[error.args[1][0]])}"
        ) from None


class Model:
    def __init__(self, source: Source) -> None:
        self._folder = None
        if isinstance(source, str | os.PathLike):
            self._folder = Path(source).absolute().parent
            source = Path(source).read_bytes()
        if not isinstance(source, bytes | bytearray | memoryview | onnx.ModelProto):
            raise TypeError(f"expected an ONNX model, its bytes or its path, not {source!r:.80}")
        proto = source if isinstance(source, onnx.ModelProto) else _parse(source)
        self.opset = _opset(proto)
        graph = (inliner.inline_local_functions(proto) if proto.functions else proto).graph
        if graph.sparse_initializer:
            raise NotImplementedError("sparse initializers are not supported")
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = {x.name: _input(x) for x in graph.input if x.name not in self.initializers}
        self.outputs = [output.name for output in graph.output]
        self.nodes = _in_order(graph, {*self.inputs, *self.initializers})
        for tensor in graph.initializer:
            self._check_location(tensor)

    def read(self, tensor: TensorProto) -> torch.Tensor:
        dtype = dtype_of(tensor.data_type)
        self._check_location(tensor)
        if external_data_helper.uses_external_data(tensor) and self._folder is None:
            raise ValueError(
                f"the data of '{tensor.name}' is external, so pass the model's path, "
                "or a model whose data has been loaded"
            )
        try:
            array = numpy_helper.to_array(tensor, str(self._folder or ""))
        except (ValueError, OSError, onnx.checker.ValidationError) as error:
            raise ValueError(f"the data of '{tensor.name}' cannot be read: {error}") from error
        if dtype == torch.bfloat16:  # which PyTorch does not take from NumPy
            return torch.from_numpy(array.astype(np.float32)).to(dtype)
        return torch.from_numpy(array.copy())

    def _check_location(self, tensor: TensorProto) -> None:
        folder = (self._folder or Path()).resolve()
        for entry in tensor.external_data:
            if entry.key == "location" and folder not in (folder / entry.value).resolve().parents:
                raise ValueError(
                    f"the data of '{tensor.name}' is at '{entry.value}', outside the model's folder"
                )

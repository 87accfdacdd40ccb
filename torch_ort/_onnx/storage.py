"""Takes the tensors out of a model.

What is left is a *skeleton*, in which each tensor's data is external, at `#` and then its key.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import TensorProto, external_data_helper, numpy_helper
from torch import Tensor

from torch_ort._onnx import dtypes, known, limits
from torch_ort._onnx.external import Folders
from torch_ort._onnx.nesting import graphs_in

_DATA = "raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data"


def key_of(tensor: TensorProto) -> str | None:
    locations = [x.value for x in tensor.external_data if x.key == "location"]
    return locations[0][1:] if locations and locations[0].startswith("#") else None


def point_to(tensor: TensorProto, **entries: object) -> None:
    for field in (*_DATA, "external_data"):
        tensor.ClearField(field)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def tensors_of(model: onnx.ModelProto) -> Iterator[tuple[str, TensorProto, bool]]:
    """Each initializer and constant: its name, itself, and whether it is an initializer."""
    roots: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for body in [*roots, *(graph for root in roots for graph in graphs_in(root.node))]:
        if isinstance(body, onnx.GraphProto):
            if body.sparse_initializer:
                raise NotImplementedError("sparse initializers are not supported")
            yield from ((x.name, x, True) for x in body.initializer)
        for node in body.node:
            if node.op_type == "Constant" and node.output:
                yield from ((node.output[0], x.t, False) for x in node.attribute if x.HasField("t"))


class _Reader:
    def __init__(self, folders: Folders | None) -> None:
        self._folders = folders
        self._bytes_read = Counter[Path]()

    def read(self, name: str, tensor: TensorProto) -> Tensor:
        try:
            kind = dtypes.name_of(tensor.data_type)
            limits.require_stored_shape(tensor.dims)
            is_external = external_data_helper.uses_external_data(tensor)
            array = numpy_helper.to_array(tensor, str(self._admit(tensor)) if is_external else "")
            return dtypes.bare(dtypes.typed(dtypes.from_array(array), kind))
        except NotImplementedError as error:
            raise NotImplementedError(f"in the tensor '{name}': {error}") from None
        except (ValueError, OSError, onnx.checker.ValidationError) as error:
            raise ValueError(f"the data of '{name}' cannot be read: {error}") from error

    def _admit(self, tensor: TensorProto) -> Path:
        """Points the tensor at its real file, since onnx follows no link. Returns the folder."""
        entries = external_data_helper.ExternalDataInfo(tensor)
        if self._folders is None:
            raise ValueError(
                "it is external, so pass the model's path, or a model whose data has been loaded"
            )
        path = self._folders.find(entries.location)
        size = path.stat().st_size
        length = size - (entries.offset or 0) if entries.length is None else entries.length
        most = math.prod(tensor.dims) * dtypes.dtype_of(tensor.data_type).itemsize
        limits.require_within(length, most, "its length in bytes")
        self._bytes_read[path] += max(length, 0)
        what = f"the number of bytes that tensors take from '{entries.location}'"
        limits.require_within(self._bytes_read[path], limits.EXTERNAL_READS * size, what)
        point_to(tensor, location=path.name, offset=entries.offset or 0, length=max(length, 0))
        return path.parent


def _is_literal(tensor: TensorProto) -> bool:
    is_small = math.prod(filter(None, tensor.dims)) <= known.MOST_ELEMENTS
    return is_small and not external_data_helper.uses_external_data(tensor)


def take_out(model: onnx.ModelProto, folders: Folders | None) -> dict[str, Tensor]:
    """Makes the model a skeleton. An initializer of the main graph has its name as its key."""
    graph, reader, stored = model.graph, _Reader(folders), {}
    taken = {x.name for x in graph.input} | {name for node in graph.node for name in node.output}
    numbers = itertools.count(1)
    for position, (name, tensor, is_initializer) in enumerate(tensors_of(model)):
        if not is_initializer and _is_literal(tensor):
            continue
        key = name
        while key in taken and position >= len(graph.initializer):
            key = f"{name}#{next(numbers)}"
        taken.add(key)
        stored[key] = reader.read(name, tensor)
        point_to(tensor, location=f"#{key}")
    return stored


def pointers(skeleton: onnx.ModelProto) -> Iterator[tuple[str, TensorProto]]:
    for _, tensor, _ in tensors_of(skeleton):
        if (key := key_of(tensor)) is not None:
            yield key, tensor

"""A model whose weights are still tensors, and the ways to save it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
from torch import Tensor

from torch_ort._files import FilePath, replace_file
from torch_ort._writing.graph import bytes_of
from torch_ort._writing.protos import tensor_proto

NOT_LEARNED = "not learned"  # an initializer's doc_string, by which `load_onnx` knows it
PROTOBUF_LIMIT = (1 << 31) - (1 << 24)
_LEAST_EXTERNAL = 1 << 10  # shape inference reads small constants, and only from the model itself
_PIECE = 1 << 25
_PAGE = 1 << 12  # a runtime can map a weight that starts on one


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    """A transposed weight, or one on another device, is copied a little at a time."""
    if tensor.nbytes <= _PIECE:
        yield bytes_of(tensor)
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for rows in tensor.split(max(_PIECE * len(tensor) // tensor.nbytes, 1)):
            yield from _pieces(rows)


def _stream(name: str, tensor: Tensor, file: BinaryIO, location: str) -> onnx.TensorProto:
    file.write(bytes(-file.tell() % _PAGE))
    proto = tensor_proto(name, tensor, with_data=False)
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ("location", location), ("offset", file.tell()), ("length", tensor.nbytes):
        proto.external_data.add(key=key, value=str(value))
    file.writelines(_pieces(tensor))
    return proto


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@dataclass
class Model:
    outline: onnx.ModelProto  # with no initializers
    weights: dict[str, Tensor]
    fixed: Collection[str] = ()  # those of them that are not to be trained

    def fits_one_file(self) -> bool:
        size: int = self.outline.ByteSize() + sum(x.nbytes for x in self.weights.values())
        return size < PROTOBUF_LIMIT

    def to_bytes(self) -> bytes:
        if not self.fits_one_file():
            raise ValueError("the weights exceed the 2 GB that a model without external data holds")
        return self._serialized(tensor_proto)

    def save(
        self,
        path: FilePath,
        external_data: bool | None = None,
        check: Callable[[bytes | Path], None] | None = None,
    ) -> None:
        """If a write fails, or `check` raises on the new model, the old one stays."""
        if external_data is None:
            external_data = not self.fits_one_file()
        if not external_data:
            data = self.to_bytes()
            if check:
                check(data)
            replace_file(path, data)
            return
        target = Path(path).resolve()
        data_path = target.with_name(f"{target.name}.data")
        for each in (target, data_path):
            if each.exists() and not each.is_file():
                raise ValueError(f"a model with external data needs {each} to be a regular file")
        with tempfile.TemporaryDirectory(".partial", f"{target.name}.", target.parent) as folder:
            drafts = {each: Path(folder, each.name) for each in (data_path, target)}
            self._write_pair(drafts[target], drafts[data_path])
            if check:
                check(drafts[target])
            for final, draft in drafts.items():
                if final.exists():
                    shutil.copymode(final, draft)
            # Two files cannot be replaced at once, and the old model must never meet the new data.
            if target.exists():
                target.replace(Path(folder, f"{target.name}.old"))
            for final, draft in drafts.items():
                draft.replace(final)

    def _write_pair(self, path: Path, data_path: Path) -> None:
        with _synced(data_path) as data, _synced(path) as file:

            def store(name: str, x: Tensor) -> onnx.TensorProto:
                is_small = x.nbytes < _LEAST_EXTERNAL
                return tensor_proto(name, x) if is_small else _stream(name, x, data, data_path.name)

            file.write(self._serialized(store))

    def _serialized(self, store: Callable[[str, Tensor], onnx.TensorProto]) -> bytes:
        model = onnx.ModelProto()
        model.CopyFrom(self.outline)
        for name, tensor in self.weights.items():
            model.graph.initializer.append(store(name, tensor))
            if name in self.fixed and tensor.is_floating_point() and tensor.dim() > 0:
                model.graph.initializer[-1].doc_string = NOT_LEARNED
        data: bytes = model.SerializeToString()
        return data

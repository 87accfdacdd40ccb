"""A model whose weights are still tensors, and the ways to save it."""

import mmap
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
from torch import Tensor

from torch_ort._support.files import FilePath, checked_path, locked, replace_file, replacing
from torch_ort._writing.tensors import bytes_of, tensor_proto

NOT_LEARNED = "not learned"  # an initializer's doc_string, by which `load_onnx` knows it
PROTOBUF_LIMIT = (1 << 31) - (1 << 24)
_LEAST_EXTERNAL = 1 << 10  # shape inference reads small constants, and only from the model itself
_PIECE = 1 << 25
_PAGE = 1 << 12  # a runtime can map a weight that starts on one

Check = Callable[[bytes | Path], None] | None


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


def _names(model_path: Path, data_path: Path) -> bool:
    """Whether a model may have its data there. A location is stored as it is spelled."""
    if not (model_path.exists() and data_path.exists()) or model_path.stat().st_size == 0:
        return False
    with model_path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
        return text.find(os.fsencode(data_path.name)) >= 0


@dataclass
class Model:
    outline: onnx.ModelProto  # with no initializers but small constants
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
        check: Check = None,
    ) -> None:
        """At every instant the path holds the old model or the new one. If `check` raises on the
        new one, the old one stays."""
        if external_data is None:
            external_data = not self.fits_one_file()
        if not external_data:
            data = self.to_bytes()
            if check:
                check(data)
            replace_file(path, data)
            return
        target = Path(checked_path(path)).resolve()
        data_path = target.with_name(f"{target.name}.data")
        for each in (target, data_path):
            if each.exists() and not each.is_file():
                raise ValueError(f"a model with external data needs {each} to be a regular file")
        # Two files cannot be replaced at once, and the old model must never meet the new data. So
        # if it uses that name, the new model first takes its place with its data under another.
        bridge = target.with_name(f"{target.name}.data.new")
        with locked(f"{target}.pair"):
            if data_path.exists() and not _names(target, bridge):
                self._replace_pair(target, bridge, data_path, check)
                data_path.unlink()
                check = None
            self._replace_pair(target, data_path, bridge, check)
            with locked(bridge):
                bridge.unlink(missing_ok=True)

    def _replace_pair(self, path: Path, data_path: Path, old_data: Path, check: Check) -> None:
        """The model at `path` does not use `data_path`."""
        with replacing(path) as draft:
            try:
                with replacing(data_path) as data_draft, data_draft.open("wb") as data:
                    shutil.copymode(old_data if old_data.exists() else draft, data_draft)

                    def store(name: str, x: Tensor) -> onnx.TensorProto:
                        if x.nbytes < _LEAST_EXTERNAL:
                            return tensor_proto(name, x)
                        return _stream(name, x, data, data_path.name)

                    draft.write_bytes(self._serialized(store))
                if check:
                    check(draft)
            except BaseException:
                data_path.unlink(missing_ok=True)
                raise

    def _serialized(self, store: Callable[[str, Tensor], onnx.TensorProto]) -> bytes:
        model = onnx.ModelProto()
        model.CopyFrom(self.outline)
        for name, tensor in self.weights.items():
            model.graph.initializer.append(store(name, tensor))
            if name in self.fixed and tensor.is_floating_point() and tensor.dim() > 0:
                model.graph.initializer[-1].doc_string = NOT_LEARNED
        data: bytes = model.SerializeToString()
        return data

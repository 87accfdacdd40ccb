"""PyTorch's tensors as ONNX's."""

import onnx
import torch
from onnx import TensorProto
from torch import Tensor

CODES: dict[torch.dtype, int] = {
    torch.bool: TensorProto.BOOL,
    torch.uint8: TensorProto.UINT8,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float8_e4m3fn: TensorProto.FLOAT8E4M3FN,
    torch.float8_e5m2: TensorProto.FLOAT8E5M2,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}
DTYPES = {code: dtype for dtype, code in CODES.items()}


def bytes_of(tensor: Tensor) -> memoryview:
    dense = tensor.cpu().resolve_neg().contiguous().view(-1)
    return dense.as_strided(dense.shape, [1]).view(torch.uint8).numpy().data


def tensor_proto(name: str, tensor: Tensor, with_data: bool = True) -> onnx.TensorProto:
    proto = onnx.TensorProto(name=name, dims=tensor.shape, data_type=CODES[tensor.dtype])
    if with_data:
        proto.raw_data = bytes(bytes_of(tensor))
    return proto

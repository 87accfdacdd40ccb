"""ONNX's element types, under ONNX's names, as PyTorch holds them."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from torch_ort._writing.tensors import DTYPES

_NATIVE = {TensorProto.DataType.Name(code): dtype for code, dtype in DTYPES.items()} | {
    "FLOAT8E4M3FNUZ": torch.float8_e4m3fnuz,
    "FLOAT8E5M2FNUZ": torch.float8_e5m2fnuz,
    "FLOAT8E8M0": torch.float8_e8m0fnu,
}
_NAMES = {dtype: name for name, dtype in _NATIVE.items()}
# PyTorch lacks these, or has hardly an op for them: the dtype that callers see, and the carrier.
CARRIED = {
    "UINT2": (torch.uint8, torch.uint8),
    "UINT4": (torch.uint8, torch.uint8),
    "INT2": (torch.int8, torch.int8),
    "INT4": (torch.int8, torch.int8),
    "UINT16": (torch.uint16, torch.int32),
    "UINT32": (torch.uint32, torch.int64),
    "UINT64": (torch.uint64, torch.int64),
    "FLOAT4E2M1": (torch.float16, torch.float16),
    "FLOAT6E2M3": (torch.float16, torch.float16),
    "FLOAT6E3M2": (torch.float16, torch.float16),
}


@dataclass(frozen=True)
class Carried:
    """Values of a type in `CARRIED`. Those of UINT64 from 2**63 on are carried as negative."""

    tensor: Tensor
    type: str


@functools.cache
def name_of(code: int) -> str:
    name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else str(code)
    if name not in _NATIVE and name not in CARRIED:
        raise NotImplementedError(f"the ONNX type {name} is not supported")
    return name


def type_of(x: Tensor | Carried) -> str:
    return x.type if isinstance(x, Carried) else _NAMES[x.dtype]


def dtype_named(name: str) -> torch.dtype:
    return CARRIED[name][0] if name in CARRIED else _NATIVE[name]


def dtype_of(code: int) -> torch.dtype:
    return dtype_named(name_of(code))


def is_integer(name: str) -> bool:
    return "INT" in name


def bits_of(integer: str) -> int:
    return int(integer.partition("INT")[2])


def range_of(integer: str) -> tuple[int, int]:
    count = 2 ** bits_of(integer)
    return (0, count - 1) if integer.startswith("U") else (-count // 2, count // 2 - 1)


def bare(x: Tensor | Carried) -> Tensor:
    return x.tensor if isinstance(x, Carried) else x


def typed(x: Tensor, name: str) -> Tensor | Carried:
    """For values that the type can hold."""
    return Carried(x.to(CARRIED[name][1]), name) if name in CARRIED else x.to(_NATIVE[name])


def wrapped(x: Tensor, name: str) -> Tensor | Carried:
    """An integer that is out of the type's range keeps its low bits."""
    if name in CARRIED and is_integer(name) and name != "UINT64":
        least, most = range_of(name)
        x = ((x.long() - least) & (most - least)) + least
    return typed(x, name)


def widened(x: Tensor) -> Tensor:
    """In float32, unless it is in float64."""
    return x if x.dtype == torch.float64 else x.float()


def from_array(array: np.ndarray[Any, Any]) -> Tensor:
    """A copy, in the dtype that callers see."""
    name = name_of(helper.np_dtype_to_tensor_dtype(array.dtype))
    dtype = dtype_named(name)
    if name in CARRIED:
        return torch.from_numpy(array.astype(str(dtype).removeprefix("torch.")))
    if array.dtype.isbuiltin == 1:
        # NumPy's own copy would ask for huge pages, which a busy system is slow to find.
        return torch.tensor(np.asarray(array, order="C"), device="cpu")
    return torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(dtype)


def to_array(x: Tensor, code: int) -> np.ndarray[Any, Any]:
    x, kind = x.detach().cpu().to(dtype_of(code)), helper.tensor_dtype_to_np_dtype(code)
    if name_of(code) in CARRIED or kind.isbuiltin == 1:
        return x.numpy().astype(kind, copy=False)
    return x.view(torch.uint8 if x.itemsize == 1 else torch.int16).numpy().view(kind)

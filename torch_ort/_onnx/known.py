"""Values that are known while a model is read: small constants, and sizes, which may be symbols.

They are NumPy arrays, so that `Shape` and the arithmetic after it can give `Reshape` its sizes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torch_ort._onnx import dtypes
from torch_ort._onnx.dtypes import Carried
from torch_ort._private import is_fake

Known = np.ndarray[Any, Any]
# A list is a sequence, and None an input that is left out, or an optional with no element.
Value = Tensor | Known | Carried | list[Any] | None

MOST_ELEMENTS = 64
_PLAIN = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
_DTYPES = {np.dtype(name): getattr(torch, name) for name in _PLAIN}


class NeedsValues(NotImplementedError):
    """The model cannot go on without the values of a tensor, and a trace has none."""


def fits(array: Known) -> bool:
    return array.size <= MOST_ELEMENTS and array.dtype in _DTYPES


def from_tensor(tensor: Tensor) -> Tensor | Known:
    is_small = tensor.numel() <= MOST_ELEMENTS and tensor.dtype in _DTYPES.values()
    return tensor.numpy() if is_small else tensor


def from_constant(tensor: Tensor) -> Tensor | Known:
    """The zero points of symmetric weights are known at any length, since ops can then do less."""
    are_bytes = tensor.dim() == 1 and tensor.dtype in (torch.int8, torch.uint8)
    return tensor.numpy() if are_bytes and (tensor == tensor[:1]).all() else from_tensor(tensor)


def without_float16(value: Any) -> Any:
    """With float32 in its place, in a tensor, an array or a sequence."""
    if isinstance(value, Tensor):
        return value.float() if value.dtype == torch.float16 else value
    if isinstance(value, np.ndarray):
        return value.astype(np.float32) if value.dtype == np.float16 else value
    return list(map(without_float16, value)) if isinstance(value, list) else value


@functools.lru_cache(4096)
def _from_numbers(sizes: tuple[int, ...], shape: tuple[int, ...]) -> Known:
    """Equal sizes get the same array, by which `folding.recall` knows them."""
    return np.array(sizes, np.int64).reshape(shape)


def from_sizes(sizes: Sequence[Any], shape: Sequence[int]) -> Known:
    if all(type(x) is int for x in sizes):
        return _from_numbers(tuple(sizes), tuple(shape))
    plain = [
        x if isinstance(x, torch.SymInt) and not x.node.expr.is_number else int(x) for x in sizes
    ]
    array = np.empty(len(plain), np.int64 if all(type(x) is int for x in plain) else object)
    for index, size in enumerate(plain):
        array[index] = size
    return array.reshape(shape)


def is_symbolic(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def to_tensor(value: Value, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Carried):
        return value.tensor.to(dtypes.dtype_named(value.type))
    if not isinstance(value, np.ndarray):
        raise TypeError(f"expected a tensor, not {'nothing' if value is None else 'a sequence'}")
    dtype = _DTYPES.get(value.dtype, torch.int64)
    if value.size == 1:
        return torch.full(value.shape, value.item(), dtype=dtype, device=device)
    if not is_symbolic(value):
        return torch.tensor(value.ravel().tolist(), dtype=dtype, device=device).reshape(value.shape)
    elements = [torch.full((), x, dtype=dtype, device=device) for x in value.flat]
    return torch.stack(elements).reshape(value.shape)


def to_typed(value: Value, device: torch.device) -> Tensor | Carried:
    return value if isinstance(value, Carried) else to_tensor(value, device)


def require_values(tensor: Tensor, purpose: str) -> None:
    if is_fake(tensor):
        raise NeedsValues(
            f"{purpose} must follow from sizes and from initializers that stay in the model, "
            "since the model is being traced"
        )


def read(value: Value, purpose: str) -> Known:
    """On a device, this waits for the tensor to be computed."""
    if isinstance(value, np.ndarray):
        return value
    tensor = to_tensor(value, torch.device("cpu"))
    require_values(tensor, purpose)
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


# For sizes, which are typed as ints although they may be symbolic. Neither takes a branch on one.
larger = cast(Callable[[int, int], int], torch.sym_max)
smaller = cast(Callable[[int, int], int], torch.sym_min)

"""Runs a float16 model in float32 on the CPU, as ONNX Runtime does.

PyTorch's float16 products and convolutions are tens of times slower on most processors.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor, nn
from torch.autograd import forward_ad

from torch_ort._onnx import known
from torch_ort._onnx.graph import Graph
from torch_ort._onnx.known import Value
from torch_ort._private import function_modes, is_transforming, is_unwritten, watch_for_writes

# From a weight's storage to its place in that storage, and its values in float32.
_COPIES = weakref.WeakKeyDictionary[Any, Any]()


def may_widen(graph: Graph) -> bool:
    """The outputs' types must be declared, and no op may depend on the bits of a number."""
    is_declared = all(x.tensor_type.elem_type for x in graph.output_types)
    return is_declared and all(node.op != "BitCast" for node in graph.all_nodes())


def are_slow(arguments: Sequence[Any], device: torch.device) -> bool:
    """Whether a call has float16 tensors on the CPU, and nothing traces it or chooses its types."""
    if device.type != "cpu" or torch.is_autocast_enabled("cpu") or function_modes() is None:
        return False
    has_halves = any(getattr(x, "dtype", None) is torch.float16 for x in arguments)
    return has_halves and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


class _Widened(torch.autograd.Function):
    """`x.float()`, given the result."""

    @staticmethod
    def forward(_: Any, _x: Tensor, wide: Tensor) -> Tensor:
        return wide

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Any:
        return gradient.half(), None


def widened_weight(x: Tensor) -> Tensor:
    """The copy is kept until the weight is written, which is seen even if it is through `.data`."""
    if x.dtype != torch.float16:
        return x
    is_plain = type(x) is nn.Parameter or (
        type(x) is Tensor and forward_ad.unpack_dual(x).tangent is None
    )
    if not is_plain or is_transforming():
        return x.float()
    storage, place = x.untyped_storage(), (x.storage_offset(), x.shape, x.stride())
    last_place, wide = _COPIES.get(storage, (None, None))
    if last_place != place or not is_unwritten(x):
        with torch.inference_mode(False):
            wide = x.detach().float()
        _COPIES[storage] = (place, wide) if watch_for_writes(x) else (None, None)
    if x.requires_grad and torch.is_grad_enabled():
        return _Widened.apply(x, wide) if type(x) is nn.Parameter else x.float()
    return wide  # type: ignore[no-any-return]


def narrowed(outputs: Sequence[Value], graph: Graph, device: torch.device) -> list[Value]:
    return [
        known.to_tensor(x, device).half()
        if kind.tensor_type.elem_type == TensorProto.FLOAT16
        else x
        for x, kind in zip(outputs, graph.output_types, strict=True)
    ]

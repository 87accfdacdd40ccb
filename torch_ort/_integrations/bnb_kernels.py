"""The ops of bitsandbytes for the device. Its own versions unpack a whole weight at each call."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._quantization import ops
from torch_ort._support.patching import after_import, around, target

_NESTED_BLOCK = 256  # of the scales of scales


def _dequantize_blockwise(
    codes: Tensor, scales: Tensor, levels: Tensor, block: int, dtype: torch.dtype
) -> Tensor:
    return ops.dequantize_by_table(codes, levels.float(), scales.float(), block).to(dtype)


def _dequantize_4bit(
    codes: Tensor, scales: Tensor, block: int, format: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    stored = codes.flatten().view(torch.uint8)
    return ops.dequantize_flat(stored, scales, format, block, shape).to(dtype)


def _multiply_4bit(
    x: Tensor,
    codes: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    block: int,
    format: str,
    bias: Tensor | None = None,
    *nested: Any,
) -> Tensor:
    """Nested scales are given as the scales of their blocks, and then codes, levels and a mean."""
    if nested and nested[0] is not None:
        scales = ops.dequantize_by_table(nested[0], nested[1], scales, _NESTED_BLOCK, nested[2])
    rows, columns = shape
    if columns % block:  # so blocks run on from one row into the next
        return F.linear(x, _dequantize_4bit(codes, scales, block, format, shape, x.dtype), bias)
    codes = (codes if codes.dtype == torch.uint8 else codes.view(torch.uint8)).view(rows, -1)
    return ops.linear(x, ops.CodedWeight(codes, scales.view(rows, -1), None, format, block), bias)


def _multiply_int8(a: Tensor, b: Tensor) -> Tensor:
    sums: Tensor = torch.ops.aten._int_mm(a.reshape(-1, a.size(-1)), b.t())
    return sums.view(*a.shape[:-1], b.size(0))


_library = torch.library.Library("bitsandbytes", "IMPL", "PrivateUse1")


def _add_backend(bitsandbytes: Any) -> None:
    target(bitsandbytes, "supported_torch_devices").add("ort")
    restore = target(bitsandbytes.functional, "_convert_weight_packed_for_cpu_inverse")

    # A layer that has run on the CPU may have repacked its weight, and `to` would move those bytes.
    @around(target(bitsandbytes.nn, "Params4bit"), "to")
    def _(usual: Any, weight: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_repacked = getattr(weight.quant_state, "packing_format_for_cpu", False)
        if is_repacked and torch.empty(0).to(*args, **kwargs).device.type == "ort":
            weight.data, weight.quant_state = restore(weight.data, weight.quant_state)
        return usual(weight, *args, **kwargs)

    _library.impl("dequantize_blockwise", _dequantize_blockwise)
    _library.impl("dequantize_4bit", _dequantize_4bit)
    _library.impl("gemm_4bit", _multiply_4bit)
    _library.impl("int8_linear_matmul", _multiply_int8)


def register() -> None:
    after_import("bitsandbytes", _add_backend)

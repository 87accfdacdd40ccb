"""Sends the linear layers of torchao's quantized tensors to the device's quantized products."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._quantization import ops
from torch_ort._support.patching import after_import, around, target

# It gives None for a weight that it leaves to torchao.
Linear = Callable[[Tensor, Any, Tensor | None], Tensor | None]


def _replace_linear(kind: Any, linear: Linear) -> None:
    usual = target(kind, "_TORCH_FN_TABLE")[kind][F.linear]

    def on_any_device(function: Any, types: Any, positional: Any, named: Any) -> Any:
        x, weight, bias = [*positional, named.get("bias")][:3]
        is_ours = x.device.type == "ort" and isinstance(weight, kind) and weight.dim() == 2
        y = linear(x, weight, bias) if is_ours and x.dtype != torch.float64 else None
        return usual(function, types, positional, named) if y is None else y

    kind.implements_torch_function(F.linear)(on_any_device)


def _coded(weight: Any, zeros: Tensor | None) -> ops.CodedWeight | None:
    (rows, columns), (block_rows, block) = weight.qdata.shape, weight.block_size
    if block_rows not in (1, rows) or columns % block or weight.qdata.dtype != torch.int8:
        return None

    def per_block(x: Tensor) -> Tensor:
        return x.reshape(rows // block_rows, -1).expand(rows, -1)

    zeros = None if zeros is None else per_block(zeros)
    return ops.CodedWeight(weight.qdata, per_block(weight.scale), zeros, "int8", block % columns)


def _prescaled(x: Tensor, weight: Any) -> Tensor:
    return x if weight.act_pre_scale is None else (x * weight.act_pre_scale).to(x.dtype)


def _adapt_int8(module: Any) -> None:
    def linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
        has_groups = weight.block_size[-1] < weight.size(-1)
        coded = _coded(weight, weight.zero_point if has_groups else None)
        if coded is None or weight.act_quant_kwargs is not None:
            return None
        return ops.linear(_prescaled(x, weight), coded, bias)

    _replace_linear(target(module, "Int8Tensor"), linear)


def _adapt_intx(module: Any) -> None:
    round_tokens = target(module, "_apply_int8_act_asym_per_token_quant_dequant")

    def linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
        coded, rounding = _coded(weight, weight.zero_point), weight.activation_quantization
        if coded is None or rounding not in (None, "int8_asym_per_token"):
            return None
        return ops.linear(x if rounding is None else round_tokens(x), coded, bias)

    _replace_linear(target(module, "IntxUnpackedToInt8Tensor"), linear)


def _adapt_cpu_int4(module: Any) -> None:
    """torchao insists on cpu tensors, but the device has the same op."""

    def linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
        if getattr(weight, "act_mapping_type", None) is not None:
            return None
        rows, block = _prescaled(x, weight).reshape(-1, x.size(-1)), weight.block_size[1]
        multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
        padded: Tensor = multiply(rows, weight.qdata, block, weight.scale_and_zero)
        y = padded[:, : weight.size(0)].reshape(*x.shape[:-1], weight.size(0))
        return y if bias is None else y + bias

    _replace_linear(target(module, "Int4OpaqueTensor"), linear)


def _adapt_integer_product(module: Any) -> None:
    """torchao would print the input, which runs the graph, and then multiply in int32."""

    @around(module, "safe_int_mm")
    def _(usual: Any, input: Tensor, mat2: Tensor) -> Any:
        return (torch.ops.aten._int_mm if input.device.type == "ort" else usual)(input, mat2)


def register() -> None:
    workflows = "torchao.quantization.quantize_.workflows"
    after_import(f"{workflows}.int8.int8_tensor", _adapt_int8)
    after_import(f"{workflows}.intx.intx_unpacked_to_int8_tensor", _adapt_intx)
    after_import("torchao.prototype.quantization.int4.int4_opaque_tensor", _adapt_cpu_int4)
    after_import("torchao.kernel.intmm", _adapt_integer_product)

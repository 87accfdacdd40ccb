"""ONNX Runtime's ops from quantized weights to a floating result."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._onnx import dtypes, known
from torch_ort._onnx.known import Value
from torch_ort._onnx.ops.attention import split_heads
from torch_ort._onnx.ops.fused import lengths_of, plus
from torch_ort._onnx.ops.fused_attention import attend_masked
from torch_ort._onnx.ops.indexing import gather
from torch_ort._onnx.ops.integers import multiply_integers
from torch_ort._onnx.ops.quantized import quantize_to_fit, spread
from torch_ort._onnx.ops.recurrent import memory_layer
from torch_ort._onnx.ops.shapes import checked_axis
from torch_ort._onnx.table import Context, Floats, contrib, one_of, require
from torch_ort._quantization import ops


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The numbers in the bytes of the last axis, the lowest bits first."""
    one_of("number of bits", bits, (2, 4, 8))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return packed[..., None].bitwise_right_shift(shifts).bitwise_and(2**bits - 1).flatten(-2)


def _require_sizes(*sizes: int) -> None:
    if min(sizes) < 1:  # the data of an empty weight would vouch for no size
        raise ValueError(
            "its K, N and block_size must be positive, not {}, {} and {}".format(*sizes)
        )


def _linear(
    x: Tensor,
    weight: ops.CodedWeight,
    features: int,
    bias: Tensor | None = None,
    may_round: bool = False,
) -> Tensor:
    if x.size(-1) != features:
        raise ValueError(f"its input has {x.size(-1)} features, but its K is {features}")
    return ops.linear(x, weight, bias, may_round)


@contrib("MatMulNBits")
def multiply_by_blocks(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    group_indices: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """An `accuracy_level` of 4 lets a kernel round `x` to int8."""
    _require_sizes(K, N, block_size)
    blocks, center = -(-K // block_size), 2 ** (bits - 1)
    if bits not in (4, 8):
        pairs = _unpacked(packed, bits).reshape(-1, 2)
        packed, bits = pairs[:, 0] + 16 * pairs[:, 1] + (8 - center) * 0x11, 4
    if zeros is not None:
        points = zeros.reshape(N, -1)
        is_real = points.is_floating_point()
        points = points if is_real else _unpacked(points, center.bit_length())[:, :blocks].short()
        zeros = points - center if is_real else (points - center).to(torch.int8)
    codes, scales = packed.reshape(N, blocks * block_size * bits // 8), scales.reshape(N, blocks)
    if group_indices is not None:  # from GPTQ's reordering: the block of each column
        levels = _unpacked(codes, bits)[:, :K].float() - 2 ** (bits - 1)
        owners = group_indices[:K].long()
        levels = levels if zeros is None else levels - zeros[:, owners]
        return F.linear(x, (levels * scales[:, owners]).to(x.dtype), bias)
    weight = ops.CodedWeight(codes, scales, zeros, f"uint{bits}", block_size)
    return _linear(x, weight, K, bias, may_round=accuracy_level == 4)


@contrib("MatMulBnb4")
def multiply_by_code_book(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    _require_sizes(K, N, block_size)
    one_of("quant_type", quant_type, (0, 1))
    format = "nf4" if quant_type else "fp4"
    if transB and K % block_size == 0:
        codes, scales = packed.reshape(N, K // 2), scales.reshape(N, K // block_size)
        return _linear(x, ops.CodedWeight(codes, scales, None, format, block_size), K)
    weight = ops.dequantize_flat(packed, scales, format, block_size, (N, K)).to(x.dtype)
    return x @ (weight.t() if transB else weight)


@contrib("GatherBlockQuantized")
def gather_blocks(
    table: Value,
    index: Tensor,
    scales: Tensor,
    zeros: Value = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    context: Context,
) -> Tensor:
    typed = known.to_typed(table, context.device)
    rank, kind = dtypes.bare(typed).dim(), dtypes.type_of(typed)
    one_of("type", kind, ("UINT8", "UINT4", "INT4"))
    axis, blocked = checked_axis(gather_axis, rank), checked_axis(quantize_axis, rank)
    require(kind != "UINT8" or blocked == rank - 1, "packed bytes in blocks along an inner axis")
    # Only the chosen rows are dequantized, unless the blocks run across the rows.
    chosen = None if axis == blocked else index.flatten()

    def rows(value: Value, is_packed: bool = kind == "UINT8") -> Tensor:
        whole = dtypes.bare(known.to_typed(value, context.device))
        part = whole if chosen is None else gather(whole, chosen, axis=axis)
        return (_unpacked(part, bits) if is_packed else part).float()

    steps = rows(table)
    usual = 2 ** (bits - 1) if kind == "UINT8" else 0
    steps = steps - (usual if zeros is None else spread(rows(zeros), steps, blocked, block_size))
    y = (steps * spread(rows(scales, False), steps, blocked, block_size)).to(scales.dtype)
    if chosen is None:
        return gather(y, index, axis=axis)
    return y.reshape(y.shape[:axis] + index.shape + y.shape[axis + 1 :])


@contrib("MatMulIntegerToFloat")
def multiply_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Value = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = multiply_integers(a, b, a_zero, b_zero).float() * (a_scale.float() * b_scale.float())
    return plus(y.to(a_scale.dtype), bias)


@contrib("DynamicQuantizeMatMul")
def quantize_and_multiply(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Value = None, bias: Tensor | None = None
) -> Tensor:
    steps, scale, zero = quantize_to_fit(a)
    return multiply_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


@contrib("QAttention")
def attend_quantized(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Value = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    parts = multiply_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    heads = [split_heads(part, num_heads) for part in parts.chunk(3, -1)]
    y, *present = attend_masked(heads, past, mask, None, unidirectional, mask_filter_value, scale)
    return y, torch.stack(present)


@contrib("DynamicQuantizeLSTM")
def quantized_memory_layer(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *factors: Tensor,
    activations: Sequence[str] = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
) -> Any:
    """The input is rounded to bytes. ONNX Runtime rounds the state too, at each step, but here
    it stays in float32, so that the layer is one op."""

    def real(weight: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        shape = weight.size(0), -1, 1
        return (weight.mT.float() - zero.reshape(shape)) * scale.reshape(shape)

    w_scale, w_zero, r_scale, r_zero = factors
    steps, scale, zero = quantize_to_fit(x)
    return memory_layer(
        (steps.float() - zero) * scale,
        real(w, w_scale, w_zero),
        real(r, r_scale, r_zero),
        *(bias, lengths, hidden, memory, peepholes),
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        direction=direction,
        input_forget=input_forget,
    )


@contrib("QEmbedLayerNormalization")
def embed_quantized(
    ids: Tensor, segment_ids: Tensor | None = None, *rest: Value, epsilon: float = 1e-12
) -> Any:
    """`rest` has three tables, the norm's weight and bias, a mask, five scales and five zeros."""
    given = [None if x is None else known.to_tensor(x, ids.device) for x in rest]
    weights, mask, scales, zeros = given[:5], given[5], given[6:11], given[11:]

    def real(which: int, index: Tensor | None = None) -> Tensor:
        codes, scale, zero = weights[which], scales[which], zeros[which]
        if codes is None or scale is None or zero is None:
            raise ValueError("a weight, a scale or a zero point is missing")
        return ((codes if index is None else F.embedding(index, codes)).float() - zero) * scale

    total = real(0, ids) + real(1, torch.arange(ids.size(1), device=ids.device))
    total = total if segment_ids is None else total + real(2, segment_ids)
    return F.layer_norm(total, total.shape[-1:], real(3), real(4), epsilon), lengths_of(ids, mask)

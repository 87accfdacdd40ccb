"""Casts, which to the types of 8 bits and fewer have rules of their own."""

import math

import torch
from torch import Tensor

from torch_ort._onnx import dtypes, known
from torch_ort._onnx.dtypes import Carried
from torch_ort._onnx.known import Value
from torch_ort._onnx.table import Context, one_of, op, require

# The bits of the mantissa, the least exponent, and the greatest value. None has infinity or NaN.
_SMALL_FLOATS = {"FLOAT4E2M1": (1, 0, 6.0), "FLOAT6E2M3": (3, 0, 7.5), "FLOAT6E3M2": (2, -2, 28.0)}
_LAST_E4M3FN = 464.0  # the greatest number that rounds to its greatest, 448


def _to_small_float(x: Tensor, kind: str) -> Tensor:
    bits, least_exponent, most = _SMALL_FLOATS[kind]
    x = dtypes.widened(x).nan_to_num(-0.0).clamp(-most, most)
    step = torch.full_like(x, 2.0 ** (least_exponent - bits))
    for exponent in range(least_exponent + 1, int(math.log2(most)) + 1):
        step = torch.where(x.abs() >= 2.0**exponent, 2.0 ** (exponent - bits), step)
    return (x / step).round() * step


def _to_power_of_two(x: Tensor, saturate: int, round_mode: str) -> Tensor:
    one_of("round_mode", round_mode, ("up", "down", "nearest"))
    x = dtypes.widened(x).abs()
    fraction, exponent = torch.frexp(x)  # the fraction is from 1/2 to 1
    rises = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": fraction > 1}[round_mode]
    code = torch.where(x == 0, 0, exponent + 126 + rises).clamp(0, 254 if saturate else 255)
    return torch.where(x.isfinite(), code, 255).to(torch.uint8).view(torch.float8_e8m0fnu)


def convert(
    value: Tensor | Carried, kind: str, saturate: int = 1, round_mode: str = "up"
) -> Tensor | Carried:
    source, x = dtypes.type_of(value), dtypes.bare(value)
    if source == kind:
        return value
    if source.startswith("FLOAT8"):
        x = x.float()
    elif source == "UINT64" and not dtypes.is_integer(kind):
        x = (x.bitwise_right_shift(32) & 0xFFFFFFFF).double() * 2.0**32 + (x & 0xFFFFFFFF)
    if kind == "UINT64" and x.is_floating_point():
        x = dtypes.widened(x)
        x = torch.where(x >= 2.0**63, x - 2.0**64, x).long()
    elif kind.endswith(("INT2", "INT4")) and x.is_floating_point():
        least, most = dtypes.range_of(kind)  # past which it is undefined, and ONNX's tests have 0
        x = torch.where((x > least - 1) & (x < most + 1), x, 0)
    if kind in _SMALL_FLOATS:
        x = _to_small_float(x, kind)
    elif kind == "FLOAT8E8M0":
        x = _to_power_of_two(x, saturate, round_mode)
    elif kind.startswith("FLOAT8"):
        limit = torch.finfo(dtypes.dtype_named(kind)).max
        x = dtypes.widened(x).clamp(-limit, limit) if saturate else dtypes.widened(x)
        if kind == "FLOAT8E4M3FN" and not saturate:  # PyTorch's newer versions would saturate
            x = torch.where(x.abs() > _LAST_E4M3FN, math.nan, x)
    return dtypes.wrapped(x, kind)


@op("Cast")
def cast(
    x: Value, *, to: int, saturate: int = 1, round_mode: str = "up", context: Context
) -> Value:
    return _cast(x, dtypes.name_of(to), saturate, round_mode, context)


@op("CastLike")
def cast_like(
    x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up", context: Context
) -> Value:
    kind = dtypes.type_of(known.to_typed(like, context.device))
    return _cast(x, kind, saturate, round_mode, context)


def _cast(x: Value, kind: str, saturate: int, round_mode: str, context: Context) -> Value:
    typed = known.to_typed(x, context.device)
    if kind.endswith("FNUZ") and context.opset < 24 and dtypes.type_of(typed) != kind:
        wide = dtypes.bare(convert(typed, "DOUBLE"))
        typed = torch.where(wide.isinf(), math.nan, wide)  # which did not saturate then
    return convert(typed, kind, saturate, round_mode)


@op("BitCast")
def reinterpret(x: Value, *, to: int, context: Context) -> Value:
    typed, kind = known.to_typed(x, context.device), dtypes.name_of(to)
    is_packed = any(
        name in dtypes.CARRIED and name not in ("UINT16", "UINT32", "UINT64")
        for name in (dtypes.type_of(typed), kind)
    )
    require(not is_packed, "a type of fewer than 8 bits")
    plain, dtype = known.to_tensor(typed, context.device), dtypes.dtype_named(kind)
    if plain.itemsize != dtype.itemsize:
        raise ValueError(f"{dtypes.type_of(typed)} and {kind} differ in width")
    return dtypes.typed(plain.view(dtype), kind)

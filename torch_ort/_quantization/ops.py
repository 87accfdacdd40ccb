"""The ops of runtime/graph/quantized.h, for tensors on any device."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._native import classes, ops

Result = tuple[torch.dtype, tuple[int, ...]]


class CodedWeight(NamedTuple):
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    format: str  # a name in runtime/graph/code_format.h
    block: int  # 0 for a whole row

    def dequantize(self) -> Tensor:
        """In float32, with the columns that fill up the last block."""
        rows: Tensor = ops.dequantize_rows(*self)
        return rows


def dequantize_by_table(
    codes: Tensor, levels: Tensor, scales: Tensor, block: int, offset: Tensor | None = None
) -> Tensor:
    values: Tensor = ops.dequantize_by_table.default(codes, levels, scales, block, offset)
    return values


def dequantize_flat(
    codes: Tensor, scales: Tensor, format: str, block: int, shape: Sequence[int]
) -> Tensor:
    """For codes of 4 bits whose blocks run on from one row into the next."""
    rows = F.pad(codes.flatten(), (0, scales.numel() * block // 2 - codes.numel())).view(
        -1, block // 2
    )
    values = CodedWeight(rows, scales.view(-1, 1), None, format, 0).dequantize()
    return values.flatten()[: math.prod(shape)].view(*shape)


def result_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    is_cast = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else x.dtype


def linear(
    x: Tensor, weight: CodedWeight, bias: Tensor | None = None, may_round: bool = False
) -> Tensor:
    """`F.linear`. `may_round` lets `x` be rounded to int8, which its gradient ignores."""
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"a quantized layer takes float32, bfloat16 or float16, not {x.dtype}")
    if (dtype := result_dtype(x)) != x.dtype:
        x = x.to(dtype)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        summed: Tensor = _Product.apply(x, *weight, may_round)
        return summed if bias is None else summed + bias.to(x.dtype)
    y: Tensor = ops.quantized_linear.default(x, *weight, bias, may_round)
    return y


def integer_convolution(x: Tensor, weight: Tensor, zero: Tensor, *window: Sequence[int]) -> Tensor:
    """Of `x - zero` in uint8 with int8 filters. The window is the stride, padding and dilation."""
    sums: Tensor = ops.integer_convolution(x, weight, zero, *window)
    return sums


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        format: str,
        block: int,
        may_round: bool,
    ) -> Tensor:
        y: Tensor = ops.quantized_linear(x, codes, scales, zeros, format, block, None, may_round)
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:4])
        ctx.format, ctx.block, ctx.features = inputs[4], inputs[5], inputs[0].size(-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        weight = ops.dequantize_rows(*ctx.saved_tensors, ctx.format, ctx.block)[:, : ctx.features]
        return gradient @ weight.to(gradient.dtype), None, None, None, None, None, None


def _dequantized(codes: Tensor, _scales: Any, _zeros: Any, format: str, _block: int) -> Result:
    return torch.float32, (codes.size(0), codes.size(1) * (2 if format.endswith("4") else 1))


def _multiplied(x: Tensor, codes: Tensor, *_: Any) -> Result:
    return x.dtype, (*x.shape[:-1], codes.size(0))


def _convolved(x: Tensor, weight: Tensor, _zero: Tensor, *window: Sequence[int]) -> Result:
    axes = zip(x.shape[2:], weight.shape[2:], *window, strict=True)
    sizes = ((n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in axes)
    return torch.int32, (x.size(0), weight.size(0), *sizes)


class _Form(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def _graph_of(name: str, forms: tuple[Any, ...], result: Result, device: torch.device) -> Any:
    """None if the op does not take such arguments."""
    lowering = classes.Lowering([])
    operands = tuple(
        ("value", lowering.input((x.dtype, ("list", *x.shape)))) if isinstance(x, _Form) else x
        for x in forms
    )
    kind = result[0], ("list", *result[1])
    handles = lowering.call(name, operands, (kind,))
    if handles is None:
        return None
    lowering.output(handles[0], [*range(len(result[1]))])
    strides = "list", *torch.empty(result[1], device="meta").stride()
    returned = sum(isinstance(x, _Form) for x in forms), *kind, strides, 0, strides, False
    return classes.CompiledGraph(lowering, (returned,), device, "", False)


def _form_of(x: Any) -> Any:
    if isinstance(x, Tensor):
        return _Form(x.dtype, tuple(x.shape))
    return ("list", *x) if isinstance(x, list) else x


def _register(name: str, result_of: Callable[..., Result]) -> None:
    """On cpu and cuda tensors, the op is a graph of one node."""

    def fake(*arguments: Any) -> Any:
        dtype, shape = result_of(*arguments)
        return arguments[0].new_empty(shape, dtype=dtype)

    def run(*arguments: Any) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if len(devices := {x.device for x in tensors}) > 1:
            raise RuntimeError(f"{name} needs its tensors on one device, but they are on {devices}")
        forms = tuple(map(_form_of, arguments))
        graph = _graph_of(name, forms, result_of(*arguments), tensors[0].device)
        if graph is None:
            given = ", ".join(f"{x.dtype} {list(x.shape)}" for x in tensors)
            raise RuntimeError(f"the sizes or dtypes of these tensors do not fit {name}: {given}")
        return graph.run(tensors, [])[0]

    torch.library.register_fake(name, fake)
    torch.library.impl(name, ("cpu", "cuda"), run)


_register("torch_ort::dequantize_rows", _dequantized)
_register("torch_ort::dequantize_by_table", lambda codes, *_: (torch.float32, tuple(codes.shape)))
_register("torch_ort::quantized_linear", _multiplied)
_register("torch_ort::integer_convolution", _convolved)

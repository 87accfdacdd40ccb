"""The op table's `head_loss` in a compiled graph.

Its blocks depend on how many targets are ignored, so it is a graph of its own, which runs once
those have been counted.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ort._native import classes, ops

NAME = "torch_ort::counted_head_loss"
ROWS, BLOCK_ROWS = ("symbol", 0), ("symbol", 1)


@functools.lru_cache(maxsize=64)
def _compiled(
    like: tuple[torch.device, torch.dtype, int, int],
    has_bias: bool,
    settings: tuple[Any, ...],
    blocks: int,
    wanted: tuple[bool, ...],
    executor: str,
) -> Any:
    device, dtype, classes_count, features = like
    lowering = classes.Lowering([2, 2])
    shapes = (ROWS, features), (classes_count, features), (classes_count,)

    def operand(dtype: torch.dtype, shape: Sequence[Any]) -> tuple[str, int]:
        return "value", lowering.input((dtype, ("list", *shape)))

    hidden, weight = operand(dtype, shapes[0]), operand(dtype, shapes[1])
    target = operand(torch.int64, [ROWS])
    bias = operand(dtype, shapes[2]) if has_bias else None
    types = tuple((torch.float32, ("list", *shape)) for shape in ((), *shapes))
    arguments = hidden, weight, bias, target, *settings, blocks, BLOCK_ROWS
    handles = lowering.call("torch_ort::head_loss", arguments, types)
    strides = ("list",), ("list", features, 1), ("list", features, 1), ("list", 1)
    returns: list[Any] = []
    for i in (i for i, is_wanted in enumerate((True, *wanted)) if is_wanted):
        lowering.output(handles[i], [*range(len(strides[i]) - 1)])
        returns.append((3 + has_bias + len(returns), *types[i], strides[i], 0, strides[i], False))
    return classes.CompiledGraph(lowering, tuple(returns), device, executor, False)


@torch.library.custom_op(NAME, mutates_args=())
def _sum_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    live_rows: Tensor,
    ignore_index: int,
    settings: list[float],
    wanted: list[bool],
    executor: str,
) -> list[Tensor]:
    """The sum of the losses, and its wanted gradients."""
    blocks, block_rows = ops.choose_head_blocks(int(live_rows), hidden.size(1), hidden.itemsize)
    like = hidden.device, hidden.dtype, *weight.shape
    graph = _compiled(
        like, bias is not None, (ignore_index, *settings), blocks, tuple(wanted), executor
    )
    inputs = [hidden, weight, target, *([] if bias is None else [bias])]
    return list(graph.run(inputs, [len(hidden), block_rows]))


@_sum_and_gradients.register_fake
def _(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    shapes = hidden.shape, weight.shape, weight.shape[:1]
    kept = (shape for shape, is_wanted in zip(shapes, rest[-2], strict=True) if is_wanted)
    return [hidden.new_empty(shape, dtype=torch.float32) for shape in ((), *kept)]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, executor = arguments
        total, *gradients = _sum_and_gradients(*operands, [*ctx.needs_input_grad[:3]], executor)
        ctx.save_for_backward(*gradients)
        summed: Tensor = total
        return summed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        saved = iter(ctx.saved_tensors)
        return tuple(next(saved) * gradient if needs else None for needs in ctx.needs_input_grad)


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    averages: bool,
    ignore_index: int,
    smoothing: float,
    scale: float,
    cap: float,
    executor: str,
) -> Tensor:
    """In float32. aten_ops/rules/head.h says what `scale` and `cap` are."""
    live_rows = (target != ignore_index).sum()
    operands = hidden.reshape(-1, hidden.size(-1)), weight, bias, target, live_rows
    summing: Any = _Sum.apply
    total: Tensor = summing(*operands, ignore_index, [smoothing, scale, cap], executor)
    # With no row to count, PyTorch's mean is NaN and its gradients are zeros.
    return (total / live_rows.clamp(min=1)).where(live_rows > 0, torch.nan) if averages else total

"""Reductions, running totals and softmax."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ort._onnx.dtypes import widened
from torch_ort._onnx.table import OPS, Context, Ints, op


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axes: Ints = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes and (noop_with_empty_axes or x.dim() == 0):
            return function(x[None], [0], False).to(x.dtype)
        return function(x, list(axes or range(x.dim())), bool(keepdims)).to(x.dtype)

    return run


def _real(x: Tensor) -> Tensor:
    return widened(x) if x.is_floating_point() else x.double()


def extremes_of(dtype: torch.dtype) -> tuple[Any, Any]:
    if dtype == torch.bool:
        return False, True
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _extreme(function: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def run(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        if any(statically_known_true(x.size(axis) == 0) for axis in axes):
            return x.new_full(x.sum(axes, keep).shape, extremes_of(x.dtype)[neutral])
        return function(x, axes, keep)

    return run


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if statically_known_true(x.numel() == 0):  # in ONNX Runtime, the mean of nothing is 0
        return x.sum(axes, keep)
    if x.is_floating_point():
        return x.mean(axes, keep)
    return torch.div(x.sum(axes, keep), math.prod(map(x.size, axes)), rounding_mode="trunc")


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted((axis % x.dim() for axis in axes), reverse=True):
        x = x.prod(axis, keep)
    return x


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if statically_known_true(x.numel() == 0):
            return x.sum(axis, bool(keepdims), dtype=torch.int64)
        if select_last_index:
            return x.size(axis) - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return run


def _along_rows(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def guarded(x: Tensor, axis: int) -> Tensor:
        """A row that is all -inf still gives NaN, but passes no gradient back."""
        if statically_known_true(x.numel() == 0):
            return function(x, axis)
        fixed = x.detach()
        return function(torch.where(fixed.amax(axis, keepdim=True) == -math.inf, fixed, x), axis)

    def run(
        x: Tensor, axis: int | None = None, *, is_guarded: bool = False, context: Context
    ) -> Tensor:
        """`is_guarded` is no attribute of a file's: `gradients.py` sets it."""
        chosen = guarded if is_guarded and torch.is_grad_enabled() else function
        if context.opset >= 13:
            return chosen(x, -1 if axis is None else axis)
        rows = x.flatten(1 if axis is None else axis)
        return chosen(x, -1) if rows.dim() == x.dim() else chosen(rows, -1).reshape(x.shape)

    return run


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """PyTorch's adds 1 before the logarithm, so a logarithm that is near 0 loses all its digits."""
    if statically_known_true(x.numel() == 0):
        return x
    shifted = widened(x) - widened(x).detach().amax(axis, keepdim=True)
    ones = (shifted == 0).to(shifted.dtype)
    rest = (shifted.exp() - ones).sum(axis, keepdim=True) + (ones.sum(axis, keepdim=True) - 1)
    y = shifted - rest.log1p()
    return y if torch.is_autocast_enabled(x.device.type) else y.to(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if statically_known_true(x.numel() == 0):
        return x
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def _running(function: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        terms = x.flip(axis) if reverse else x
        if exclusive and not statically_known_true(x.numel() == 0):
            first = torch.full_like(terms.narrow(axis, 0, 1), neutral)
            terms = torch.cat([first, terms], axis).narrow(axis, 0, x.size(axis))
        totals = function(terms, axis, dtype=x.dtype)
        return totals.flip(axis) if reverse else totals

    return run


_REDUCTIONS: dict[str, Any] = {
    "ReduceL1": lambda x, *how: x.abs().sum(*how),
    "ReduceL2": lambda x, *how: torch.linalg.vector_norm(_real(x), 2, *how),
    "ReduceLogSum": lambda x, *how: _real(x).sum(*how).log(),
    "ReduceLogSumExp": lambda x, *how: _real(x).logsumexp(*how),
    "ReduceMax": _extreme(torch.amax, 0),
    "ReduceMean": _mean,
    "ReduceMin": _extreme(torch.amin, 1),
    "ReduceProd": _product,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, *how: (x * x).sum(*how),
}
OPS.update({name: _reduction(function) for name, function in _REDUCTIONS.items()})
OPS.update(ArgMax=_position(torch.argmax), ArgMin=_position(torch.argmin))
OPS.update(CumSum=_running(torch.cumsum, 0), CumProd=_running(torch.cumprod, 1))
OPS.update(
    Softmax=_along_rows(torch.softmax),
    LogSoftmax=_along_rows(log_softmax),
    Hardmax=_along_rows(_hardmax),
)


@op("LogCumSumExp")
def running_log_sum(x: Tensor, *, axis: int = 0) -> Tensor:
    return widened(x).logcumsumexp(axis).to(x.dtype)

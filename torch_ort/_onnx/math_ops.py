"""Elementwise ops, reductions and products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ort._onnx.model import dtype_of
from torch_ort._onnx.table import OPS, Context, Ints, op, require


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor) -> Tensor:
        return function(x)

    return run


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def run(*operands: Tensor) -> Tensor:
        return functools.reduce(function, operands)

    return run


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axes: Ints = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes and (noop_with_empty_axes or x.dim() == 0):
            return function(x[None], [0], False).to(x.dtype)
        return function(x, list(axes or range(x.dim())), bool(keepdims)).to(x.dtype)

    return run


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _extreme(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axes: Ints, keep: bool) -> Tensor:
        require(not any(statically_known_true(x.size(i) == 0) for i in axes), "an empty axis")
        return function(x, axes, keep)

    return run


def _product(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    for axis in sorted((axis % x.dim() for axis in axes), reverse=True):
        x = x.prod(axis, keep)
    return x


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.size(axis) - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return run


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int | None = None, *, context: Context) -> Tensor:
        if context.opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return run


_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Neg Reciprocal "
    "Relu Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
)
_UNARY: dict[str, Any] = {name: getattr(torch, name.lower()) for name in _SAME_NAME.split()} | {
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "Mish": F.mish,
    "Not": torch.logical_not,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
}
_FOLDED: dict[str, Any] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "Div": _divide,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Sub": torch.sub,
    "Sum": torch.add,
    "Xor": torch.logical_xor,
}
_REDUCTIONS: dict[str, Any] = {
    "ReduceL1": lambda x, *how: x.abs().sum(*how),
    "ReduceL2": lambda x, *how: torch.linalg.vector_norm(x, 2, *how),
    "ReduceLogSum": lambda x, *how: _widened(x).sum(*how).log(),
    "ReduceLogSumExp": lambda x, *how: _widened(x).logsumexp(*how),
    "ReduceMax": _extreme(torch.amax),
    "ReduceMean": torch.mean,
    "ReduceMin": _extreme(torch.amin),
    "ReduceProd": _product,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, *how: (x * x).sum(*how),
}
OPS.update({name: _unary(function) for name, function in _UNARY.items()})
OPS.update({name: _folded(function) for name, function in _FOLDED.items()})
OPS.update({name: _reduction(function) for name, function in _REDUCTIONS.items()})
OPS.update(ArgMax=_position(torch.argmax), ArgMin=_position(torch.argmin))
OPS.update(Softmax=_softmax(torch.softmax), LogSoftmax=_softmax(torch.log_softmax))


@op("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(dtype_of(to))  # the other attributes are about float8


@op("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


@op("Pow")
def power(x: Tensor, exponent: Tensor | float) -> Tensor:
    return torch.pow(x, exponent).to(x.dtype)


@op("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@op("Mean")
def mean(*operands: Tensor) -> Tensor:
    return functools.reduce(torch.add, operands) / len(operands)


@op("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@op("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    raised = x if min is None else x.clamp_min(min)
    return raised if max is None else raised.clamp_max(max)


@op("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x == -math.inf) & bool(detect_negative) | (x == math.inf) & bool(detect_positive)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@op("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return gamma * F.elu(x, alpha)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@op("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@op("CumSum")
def running_sum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    terms = x.flip(axis) if reverse else x
    if exclusive:
        zeros = torch.zeros_like(terms.narrow(axis, 0, 1))
        terms = torch.cat([zeros, terms], axis).narrow(axis, 0, x.size(axis))
    sums = terms.cumsum(axis, dtype=x.dtype)
    return sums.flip(axis) if reverse else sums


@op("TopK")
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """Of equal elements, ONNX takes the first."""
    ranked = x.sort(dim=axis, descending=bool(largest), stable=True)
    return tuple(each.narrow(axis, 0, k) for each in ranked)


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(a.dim() == b.dim() == 2, "an operand that is not a matrix")
    a, b = a.t() if transA else a, b.t() if transB else b
    if c is not None:
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    return a @ b if alpha == 1 else alpha * (a @ b)


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)

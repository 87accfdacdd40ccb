"""Arithmetic, logic and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._onnx import dtypes, known
from torch_ort._onnx.known import Value
from torch_ort._onnx.table import OPS, Context, one_of, op
from torch_ort._private import is_fake


def _divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return torch.div(a, b)
    if a.is_cpu and a.itemsize >= 4 and not is_fake(a):  # the least integer over -1 is a SIGFPE
        negates = b == -1
        a, b = torch.where(negates, -a, a), torch.where(negates, 1, b)
    return torch.div(a, b, rounding_mode="trunc")


def _sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign()


def _testable(x: Tensor) -> Tensor:
    """Float8 has no comparisons."""
    return x.float() if x.itemsize == 1 else x


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor) -> Tensor:
        return function(x)

    return run


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def run(*operands: Tensor) -> Tensor:
        return functools.reduce(function, operands)

    return run


_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log Log1p Neg Reciprocal "
    "Relu Round Sigmoid Sin Sinh Sqrt Tan Tanh"
)
_UNARY: dict[str, Any] = {name: getattr(torch, name.lower()) for name in _SAME_NAME.split()} | {
    "BitwiseNot": torch.bitwise_not,
    "Erf": lambda x: x.erf().to(x.dtype),
    "HardSwish": F.hardswish,
    "IsNaN": lambda x: _testable(x).isnan(),
    "Mish": F.mish,
    "Not": torch.logical_not,
    "Sign": _sign,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
}
_FOLDED: dict[str, Any] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Div": _divide,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Sub": torch.sub,
    "Sum": torch.add,
    "Xor": torch.logical_xor,
}
OPS.update({name: _unary(function) for name, function in _UNARY.items()})
OPS.update({name: _folded(function) for name, function in _FOLDED.items()})


@op("Pow")
def power(x: Tensor, exponent: Tensor | float) -> Tensor:
    is_mixed = not x.is_floating_point() and torch.result_type(x, exponent).is_floating_point
    return torch.pow(x.double() if is_mixed else x, exponent).to(x.dtype)


@op("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    one_of("fmod", fmod, (0, 1))
    if fmod:
        return torch.fmod(a, b)
    rest = torch.remainder(a, b)
    if not rest.is_floating_point():
        return rest
    return torch.where(b < 0, -rest.abs(), rest.abs())  # a zero too has the sign of b


@op("BitShift")
def shift(x: Value, amount: Value, *, direction: str, context: Context) -> Value:
    one_of("direction", direction, ("LEFT", "RIGHT"))
    typed = known.to_typed(x, context.device)
    kind, a = dtypes.type_of(typed), dtypes.bare(typed).long()
    b = dtypes.bare(known.to_typed(amount, context.device)).long()
    is_past, b = (b < 0) | (b >= dtypes.bits_of(kind)), b.clamp(0, 63)
    if direction == "LEFT":
        shifted = torch.where(is_past, 0, a << b)
    elif kind.startswith("U"):  # the mask clears the copies of the carrier's sign
        shifted = torch.where(is_past, 0, (a >> b) & ~(torch.full_like(b, -2) << (63 - b)))
    else:
        shifted = a >> torch.where(is_past, 63, b)
    return dtypes.wrapped(shifted, kind)


@op("Mean")
def mean(*operands: Tensor) -> Tensor:
    return functools.reduce(torch.add, operands) / len(operands)


@op("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@op("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    if x.is_floating_point():  # a float16 file may spell "no bound" as float32's largest number
        most = torch.finfo(x.dtype).max
        min, max = (
            math.copysign(math.inf, y) if isinstance(y, float) and abs(y) > most else y
            for y in (min, max)
        )
    raised = x if min is None else x.clamp_min(min)
    return raised if max is None else raised.clamp_max(max)


@op("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = _testable(x)
    return (x == -math.inf) & bool(detect_negative) | (x == math.inf) & bool(detect_positive)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return alpha * F.elu(x / alpha)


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

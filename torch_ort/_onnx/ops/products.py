"""Products of matrices, and losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._native import ops
from torch_ort._onnx.dtypes import widened
from torch_ort._onnx.ops.reductions import log_softmax
from torch_ort._onnx.table import op, require

_MOST_THIN_ROWS = 4


def _wants_packing(x: Tensor, weight: Tensor) -> bool:
    return (
        type(weight) is torch.nn.Parameter
        and weight.device.type == "ort"
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("ort"))
        and (weight.dim(), weight.dtype) == (2, torch.float32)
        and x.numel() > _MOST_THIN_ROWS * weight.size(0) > 0
        and ops.executor(weight.device.index) == "cpu"
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """ONNX's weights are [inputs, outputs], which the `cpu` executor would pack at every run.

    It packs a convolution's only once, so there the product is written as one.
    """
    if not _wants_packing(x, weight):
        return torch.matmul(x, weight) if bias is None else F.linear(x, weight.t(), bias)
    image = x.reshape(1, -1, 1, x.size(-1)).permute(0, 3, 1, 2)
    y = torch.conv2d(image, weight.t().view(*weight.shape[::-1], 1, 1), bias)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], weight.size(1))


@op("MatMul")
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return linear(a, b)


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
    require(b.dim() == 2, "a second operand that is not a matrix")
    is_layer = c is not None and c.shape == (b.size(0 if transB else 1),) and alpha == beta == 1
    if is_layer and not transA and a.is_floating_point():
        return F.linear(a, b, c) if transB else linear(a, b, c)
    a, b = a.mT if transA and a.dim() > 1 else a, b.t() if transB else b
    if c is not None and a.dim() == 2 and a.is_floating_point():
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    y = a @ b
    if not y.is_floating_point():
        require(alpha.is_integer() and beta.is_integer(), "a fractional factor for integers")
        alpha, beta = int(alpha), int(beta)
    y = y if alpha == 1 else alpha * y
    return y if c is None or beta == 0 else y + beta * c.to(y.dtype)


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    y = torch.einsum(equation, *operands)
    return y if y.is_floating_point() else y.to(operands[0].dtype)


@op("Det")
def determinant(x: Tensor) -> Tensor:
    return torch.det(widened(x)).to(x.dtype)


@op("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    return F.nll_loss(x, target.long(), weight, ignore_index=ignore_index, reduction=reduction)


@op("SoftmaxCrossEntropyLoss")
def cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, **how: Any) -> Any:
    logarithms, weight = log_softmax(widened(x), 1), None if weight is None else widened(weight)
    loss = negative_log_likelihood(logarithms, target, weight, **how)
    # Under autocast, the scores may be in a half type that the model does not know of.
    dtype = logarithms.dtype if torch.is_autocast_enabled(x.device.type) else x.dtype
    return loss.to(dtype), logarithms.to(dtype)

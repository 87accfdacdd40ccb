"""Products of matrices, and losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._onnx.dtypes import widened
from torch_ort._onnx.ops.reductions import log_softmax
from torch_ort._onnx.table import op, require


@op("MatMul")
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b)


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
        return F.linear(a, b if transB else b.t(), c)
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

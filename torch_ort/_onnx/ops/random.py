"""Random ops. The draws come from the device's generator or from a session, and not from `seed`."""

from typing import Any

import torch
from torch import Tensor

from torch_ort._onnx import limits
from torch_ort._onnx.dtypes import dtype_of
from torch_ort._onnx.table import Context, Ints, op


@op("Dropout", folds=False)
def dropout(
    x: Tensor, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0, context: Context
) -> Any:
    if training_mode and context.training and ratio != 0:
        return torch.native_dropout(x, ratio, True)
    if len(context.outputs) == 1:
        return x
    return x, torch.ones_like(x, dtype=torch.bool if context.opset >= 10 else x.dtype)


@op("RandomUniformLike", folds=False)
def uniform_like(
    x: Tensor, *, low: float = 0.0, high: float = 1.0, dtype: int = 0, seed: float = 0
) -> Tensor:
    return low + (high - low) * torch.rand_like(x, dtype=dtype_of(dtype) if dtype else None)


@op("RandomNormalLike", folds=False)
def normal_like(
    x: Tensor, *, mean: float = 0.0, scale: float = 1.0, dtype: int = 0, seed: float = 0
) -> Tensor:
    return mean + scale * torch.randn_like(x, dtype=dtype_of(dtype) if dtype else None)


def _blank(shape: Ints, dtype: int, context: Context) -> Tensor:
    limits.require_shape(shape)
    return torch.zeros((), dtype=dtype_of(dtype), device=context.device).expand(shape)


@op("RandomUniform", folds=False)
def uniform(*, shape: Ints, dtype: int = 1, context: Context, **how: Any) -> Tensor:
    return uniform_like(_blank(shape, dtype, context), **how)


@op("RandomNormal", folds=False)
def normal(*, shape: Ints, dtype: int = 1, context: Context, **how: Any) -> Tensor:
    return normal_like(_blank(shape, dtype, context), **how)


@op("Bernoulli", folds=False)
def bernoulli(x: Tensor, *, dtype: int = 0, seed: float = 0) -> Tensor:
    return torch.bernoulli(x.detach()).to(dtype_of(dtype) if dtype else x.dtype)


@op("Multinomial", folds=False)
def multinomial(x: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float = 0) -> Tensor:
    limits.require_shape([x.size(0), sample_size])
    return torch.multinomial(x.softmax(-1), sample_size, replacement=True).to(dtype_of(dtype))

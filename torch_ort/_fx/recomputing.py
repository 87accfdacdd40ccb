"""For the CUDA executor, on which it costs less to compute cheap values again than to save them."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._ops import OpOverload

aten = torch.ops.aten


def _nll_loss_backward(grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> Any:
    """Only the input's sizes matter, so this keeps it from being saved."""
    if not any(x.stride()):
        return NotImplemented
    return aten.nll_loss_backward(grad, grad.new_zeros(()).expand(x.shape), *rest)


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """Into the ops that PyTorch's partitioner knows to be cheap."""
    log_softmax = [aten._log_softmax.default, aten._log_softmax_backward_data.default]
    table: dict[Any, Callable[..., Any]] = get_decompositions(log_softmax)
    table[aten.detach.default] = aten.alias.default
    table[aten.nll_loss_backward.default] = _nll_loss_backward
    return table

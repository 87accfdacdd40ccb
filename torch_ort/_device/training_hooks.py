"""Gives each optimizer step a graph of its own, and keeps a bad batch out of the model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_ort._native import ops
from torch_ort._private import tree_leaves


def _outside_dynamo(hook: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(hook)
    def run(*arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            hook(*arguments)

    return run


def _is_lost(value: object) -> bool:
    tensors = [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]
    return bool(tensors) and ops.is_lost(tensors)


def _forget_what_is_lost(optimizer: Optimizer) -> None:
    """What an earlier error left without a value. The optimizer makes missing state anew."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if _is_lost(parameter.grad):
                parameter.grad = None
            if _is_lost(optimizer.state.get(parameter)):
                del optimizer.state[parameter]


@_outside_dynamo
def _before_step(optimizer: Optimizer, *_: object) -> None:
    ops.begin_optimizer_step()
    if ops.is_any_tensor_lost():
        _forget_what_is_lost(optimizer)


@_outside_dynamo
def _after_step(optimizer: Optimizer, *_: object) -> None:
    try:
        ops.end_optimizer_step()
    except torch.OutOfMemoryError:
        _forget_what_is_lost(optimizer)
        raise


@_outside_dynamo
def _before_new_buffer(_module: torch.nn.Module, _name: str, buffer: torch.Tensor | None) -> None:
    if buffer is not None and buffer.device.type == "ort":
        ops.begin_replacing_buffer()


def register() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    register_module_buffer_registration_hook(_before_new_buffer)

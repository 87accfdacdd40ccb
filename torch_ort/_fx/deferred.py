"""A result of a compiled call that is computed only if someone reads it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ort._private import follow_view_in_place, tensor_without_memory, tree_map_only

Compute = Callable[..., Tensor]


def _outside_autocast(compute: Compute, operands: Sequence[Tensor]) -> Tensor:
    with torch.autocast(operands[0].device.type, enabled=False):
        return compute(*operands)


class DeferredTensor(Tensor):
    """Every op gets its value, and gives plain tensors."""

    value: Callable[[], Tensor]

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, _types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        plain, named = tree_map_only(cls, lambda x: x.value(), (arguments, keywords or {}))
        result = op(*plain, **named)
        if torch.Tag.inplace_view in op.tags and isinstance(arguments[0], cls):
            return follow_view_in_place(op, arguments, keywords or {}, result)
        return result

    def tolist(self) -> Any:
        return self.value().tolist()

    def data_ptr(self) -> int:
        return self.value().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.value().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.view_as(self))


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Compute, *operands: Tensor) -> Tensor:
        ctx.compute = compute
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        values = [x.detach() for x in operands]
        example = _layout(compute, *((x.shape, x.dtype) for x in operands))
        result = tensor_without_memory(DeferredTensor, example, operands[0].device)

        @functools.cache
        @torch.inference_mode(False)
        def value() -> Tensor:
            return _outside_autocast(compute, values)

        result.value = value
        deferred: Tensor = result
        return deferred

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        pull: Any = torch.func.vjp(
            lambda *xs: _outside_autocast(ctx.compute, xs), *ctx.saved_tensors
        )[1]
        return None, *pull(gradient)


@functools.lru_cache(maxsize=64)
def _layout(compute: Compute, *types: tuple[torch.Size, torch.dtype]) -> Tensor:
    return compute(*(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in types))


def defer(compute: Compute, operands: Sequence[Tensor]) -> Tensor:
    """`compute(*operands)`, with its gradients. Nothing else may write to the operands."""
    deferring: Any = _Defer.apply
    result: Tensor = deferring(compute, *operands)
    return result

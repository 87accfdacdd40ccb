"""A result of a compiled call that is computed only if someone reads it."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ort._private import (
    follow_view_in_place,
    take_memory,
    tensor_without_memory,
    tree_map_only,
)

Compute = Callable[..., Tensor]


def _outside_autocast(compute: Compute, operands: Sequence[Tensor]) -> Tensor:
    with torch.autocast(operands[0].device.type, enabled=False):
        return compute(*operands)


class DeferredTensor(Tensor):
    """Every op gets its value, and gives plain tensors."""

    make_value: Callable[[], Tensor]

    @functools.cached_property
    def value(self) -> Tensor:
        with torch.inference_mode(False):
            value: Tensor = torch.compiler.disable(self.make_value)()
        del self.make_value
        take_memory(self, value)  # for compiled code, which reads it by its pointer
        return value

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, op: Any, _types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        plain, named = tree_map_only(cls, lambda x: x.value, (arguments, keywords or {}))
        result = op(*plain, **named)
        if torch.Tag.inplace_view in op.tags and isinstance(arguments[0], cls):
            follow_view_in_place(op, arguments, keywords or {}, result)
            take_memory(arguments[0], plain[0])
        return result

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """With this, Dynamo takes it as an argument, and its guards compute the value."""
        return ["value"], None

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], *_layout: Any) -> Any:
        value = inner["value"]
        result = tensor_without_memory(DeferredTensor, value, value.device)
        result.value = value
        return result

    # The rest do not go through the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.value.data

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError("compiled logits must keep their shape, dtype and device")
        self.value.data.copy_(value.detach())

    def numpy(self, *, force: bool = False) -> Any:
        return self.view_as(self).numpy(force=force)

    def tolist(self) -> Any:
        return self.value.tolist()

    def data_ptr(self) -> int:
        return self.value.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.value.untyped_storage()

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.view_as(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.view_as(self))


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Compute, *operands: Tensor) -> Any:
        ctx.compute = compute
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        example = _layout(compute, *((x.shape, x.dtype) for x in operands))
        result = tensor_without_memory(DeferredTensor, example, operands[0].device)
        values = [x.detach() for x in operands]
        result.make_value = functools.partial(_outside_autocast, compute, values)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            operands = [x.view_as(x) for x in ctx.saved_tensors]
            value = _outside_autocast(ctx.compute, operands)
        wanted = [x for x in operands if x.requires_grad]
        found = iter(torch.autograd.grad(value, wanted, gradient, create_graph=creates_graph))
        return None, *(next(found) if x.requires_grad else None for x in operands)


@functools.lru_cache(maxsize=64)
def _layout(compute: Compute, *types: tuple[torch.Size, torch.dtype]) -> Tensor:
    return compute(*(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in types))


def defer(compute: Compute, operands: Sequence[Tensor]) -> Tensor:
    """`compute(*operands)`, with its gradients. Nothing else may write to the operands."""
    deferring: Any = _Defer.apply
    result: Tensor = deferring(compute, *operands)
    return result

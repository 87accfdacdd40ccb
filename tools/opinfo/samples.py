"""Samples are made on the CPU, and each side of a comparison gets a copy of its own."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

Call = tuple[tuple[Any, ...], dict[str, Any]]
Function = Callable[..., Any]

# Entries whose arguments after the first stay on the CPU, whatever the device.
HOST_ARGUMENTS = {"tensor_split"}


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def spread(items: Iterable[Any], count: int | None) -> list[Any]:
    """At most `count` of the items, evenly spaced."""
    every = list(items)
    if count is None or len(every) <= count:
        return every
    return [every[(2 * i + 1) * len(every) // (2 * count)] for i in range(count)]


def call_of(sample: Any) -> Call:
    return (sample.input, *sample.args), sample.kwargs


def copy_call(op: Any, call: Call, device: str) -> Call:
    """Strides, offsets and the sharing of storages all stay."""
    storages: dict[int, Any] = {}

    def copy(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return device if isinstance(x, str) and x == "cpu" else x
        if x.is_cuda:  # where there is a GPU, `to` has such a target
            return x
        if x.layout != torch.strided:
            return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)
        source = x.untyped_storage()
        if source._cdata not in storages:
            whole = torch.empty(0, dtype=torch.uint8).set_(source)
            storages[source._cdata] = whole.to(device, copy=True).untyped_storage()
        moved = torch.empty(0, dtype=x.dtype, device=device)
        moved.set_(storages[source._cdata], x.storage_offset(), x.shape, x.stride())
        torch._C._set_conj(moved, x.is_conj())
        torch._C._set_neg(moved, x.is_neg())
        return moved.requires_grad_(x.requires_grad)

    args, kwargs = call
    moving = 1 if op.name in HOST_ARGUMENTS else len(args)
    kwargs = tree_map(copy, kwargs)
    if kwargs.get("device") is not None:
        kwargs["device"] = device
    return (*tree_map(copy, args[:moving]), *args[moving:]), kwargs


def in_double_precision(call: Call) -> Any:
    def wider(dtype: torch.dtype) -> torch.dtype:
        if dtype.is_complex:
            return torch.complex128
        return torch.float64 if dtype.is_floating_point else dtype

    def widen(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.detach().to(wider(x.dtype)).requires_grad_(x.requires_grad)
        return wider(x) if isinstance(x, torch.dtype) else x

    return tree_map(widen, call)


def with_gaps(call: Call) -> Any:
    return tree_map_only(
        torch.Tensor, lambda x: noncontiguous_like(x) if x.layout == torch.strided else x, call
    )

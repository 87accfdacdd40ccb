"""Samples are made on the CPU, and each side of a comparison gets a copy of its own."""

import torch
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# Entries whose arguments after the first stay on the CPU, whatever the device.
HOST_ARGUMENTS = {"tensor_split"}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def spread(items, count):
    """At most `count` of the items, evenly spaced."""
    items = list(items)
    if count is None or len(items) <= count:
        return items
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def call_of(sample):
    return (sample.input, *sample.args), sample.kwargs


def copy_call(op, call, device):
    """Strides, offsets and the sharing of storages all stay."""
    storages = {}

    def copy(x):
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


def in_double_precision(call):
    def wider(dtype):
        if dtype.is_complex:
            return torch.complex128
        return torch.float64 if dtype.is_floating_point else dtype

    def widen(x):
        if isinstance(x, torch.Tensor):
            return x.detach().to(wider(x.dtype)).requires_grad_(x.requires_grad)
        return wider(x) if isinstance(x, torch.dtype) else x

    return tree_map(widen, call)


def with_gaps(call):
    return tree_map_only(
        torch.Tensor, lambda x: noncontiguous_like(x) if x.layout == torch.strided else x, call
    )

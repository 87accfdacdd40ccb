"""Steers tracing toward ops that have rules. It lowers nothing itself."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ort._native import ops
from torch_ort._private import (
    DisableTorchFunction,
    DispatchKey,
    OpOverload,
    all_op_names,
    call_kernel,
    core_decompositions,
    fma,
    schema_of,
)

aten = torch.ops.aten


def _is_reshape(x: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: Any) -> bool:
    """Whether a strided view shows all of a contiguous tensor, in order."""
    count = 1
    for length, step in zip(reversed(size), reversed(stride), strict=True):
        if not (statically_known_true(length == 1) or statically_known_true(step == count)):
            return False
        count *= length
    same_start = offset is None or statically_known_true(offset == x.storage_offset())
    return same_start and x.is_contiguous() and statically_known_true(count == x.numel())


# A rule cannot know what strides mean, since graph values have none. These two cover what global
# average pooling does in the channels-last layout.
def _as_strided(x: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    return x.view(size) if _is_reshape(x, size, stride, storage_offset) else NotImplemented


def _as_strided_scatter(
    x: torch.Tensor, source: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None
) -> Any:
    if not _is_reshape(x, size, stride, storage_offset):
        return NotImplemented
    return source.to(x.dtype).clone(memory_format=torch.contiguous_format).view(x.shape)


def _cudnn_grid_sampler(x: torch.Tensor, grid: torch.Tensor) -> Any:
    """PyTorch chooses it for bilinear sampling with zero padding and aligned corners."""
    return aten.grid_sampler_2d(x, grid, 0, 0, True)


# PyTorch chooses these on a GPU as on the device, whose kernels are written in ops that have rules.
_FUSED_CELLS = {
    aten._thnn_fused_lstm_cell.default: ops.lstm_cell.default,
    aten._thnn_fused_lstm_cell_backward_impl.default: ops.lstm_cell_backward.default,
    aten._thnn_fused_gru_cell.default: ops.gru_cell.default,
    aten._thnn_fused_gru_cell_backward.default: ops.gru_cell_backward.default,
}


def _in_pieces(op: OpOverload, /, *arguments: Any, **keywords: Any) -> Any:
    with DisableTorchFunction():  # a mode would be handed the whole op
        return call_kernel(op, DispatchKey.CompositeImplicitAutograd, *arguments, **keywords)


def _cell_in_pieces(cell: OpOverload, *arguments: Any) -> Any:
    """Our ops have no defaults, and those of PyTorch's are None."""
    missing = len(schema_of(cell).arguments) - len(arguments)
    return _in_pieces(cell, *arguments, *[None] * missing)


def _foreach_loops() -> dict[OpOverload, Callable[..., Any]]:
    """Each `_foreach` op as a loop over its tensors, which is PyTorch's kernel for any device."""
    loops: dict[OpOverload, Callable[..., Any]] = {}
    for name in all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::_foreach_"):
            op = getattr(getattr(aten, packet), overload or "default")
            reads_values = packet.startswith("_foreach_addc") and overload == "Tensor"
            if not schema_of(op).is_mutable and not reads_values:
                key = DispatchKey.CompositeExplicitAutograd
                loops[op] = functools.partial(call_kernel, op, key)
    # The kernels of these two write in place, which a traced graph may not.
    loops[aten._foreach_zero.default] = lambda xs: [torch.zeros_like(x) for x in xs]
    loops[aten._foreach_copy.default] = lambda xs, sources, _non_blocking=False: [
        aten.copy(x, source) for x, source in zip(xs, sources, strict=True)
    ]
    return loops


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """PyTorch's own decompositions, of the ops that have no rule."""
    table = {
        op: decomposition
        for op, decomposition in core_decompositions().items()
        if isinstance(op, OpOverload) and not ops.has_rule(op.name())
    }
    table[aten.as_strided.default] = _as_strided
    table[aten.as_strided_scatter.default] = _as_strided_scatter
    # Tracing does not take a composite op apart where the device has a kernel for it.
    table[aten.linear.default] = functools.partial(_in_pieces, aten.linear.default)
    table[aten.cudnn_grid_sampler.default] = _cudnn_grid_sampler
    table[fma] = lambda a, b, c: a * b + c  # Dynamo writes `addcmul_` and its like with it
    for op, cell in _FUSED_CELLS.items():
        table[op] = functools.partial(_cell_in_pieces, cell)
    return table | _foreach_loops()


def unify_casts(module: fx.GraphModule) -> None:
    """Changing Python floats become tensors after decomposition, with a cast from outside ATen,
    and a division under another name."""
    for node in module.graph.find_nodes(op="call_function", target=aten.true_divide.Tensor):
        node.target = aten.div.Tensor
    target = torch.ops.prims.convert_element_type.default
    for node in module.graph.find_nodes(op="call_function", target=target):
        node.target = aten._to_copy.default
        node.args, node.kwargs = node.args[:1], {"dtype": node.args[1]}

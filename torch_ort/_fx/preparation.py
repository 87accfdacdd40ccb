"""Steers tracing toward ops that have rules. It lowers nothing itself."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import _core_aten_decompositions_post_autograd
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ort._native import ops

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


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """PyTorch's own decompositions, of the ops that have no rule."""
    table = {
        op: decomposition
        for op, decomposition in _core_aten_decompositions_post_autograd().items()
        if isinstance(op, OpOverload) and not ops.has_rule(op.name())
    }
    table[aten.as_strided.default] = _as_strided
    table[aten.as_strided_scatter.default] = _as_strided_scatter
    return table


def unify_casts(module: fx.GraphModule) -> None:
    """Changing Python floats become tensors after decomposition, with a cast from outside ATen."""
    target = torch.ops.prims.convert_element_type.default
    for node in module.graph.find_nodes(op="call_function", target=target):
        node.target = aten._to_copy.default
        node.args, node.kwargs = node.args[:1], {"dtype": node.args[1]}


@contextlib.contextmanager
def plain_cpu_ops() -> Iterator[None]:
    """Keeps a trace from depending on sizes, or using private ops, for the sake of a library."""
    without_mkldnn = torch.backends.mkldnn.flags(False, None, None, None)
    with without_mkldnn, torch.backends.nnpack.flags(False):
        yield

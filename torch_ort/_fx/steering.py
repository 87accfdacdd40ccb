"""Steers the traces that become ONNX models, in which no op can be left to PyTorch."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import traceback

from torch_ort._explain import user_line
from torch_ort._fx.attention import UnifiedAttention
from torch_ort._private import (
    FunctionalTensor,
    SymbolicArguments,
    is_functionalizing,
    pooled_sizes_from,
    symbolic_builtins,
    tensor_from_pieces,
    tree_any_only,
    unchecked_distributions,
    without_dispatch_modes,
)

_SET = Tensor.set_


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """PyTorch's own would fix the length."""
    if return_indices:
        return NotImplemented
    window = (kernel_size, stride or kernel_size, padding, dilation)
    size, step, pad, gap = (
        (n, x if isinstance(x, int) else x[0]) for n, x in zip((1, 1, 0, 1), window, strict=True)
    )
    return F.max_pool2d(input.unsqueeze(-2), size, step, pad, gap, ceil_mode).squeeze(-2)


def _lstm(input: Tensor, state: Any, *arguments: Any) -> Any:
    """PyTorch's own formula for tracing returns the states with an axis too many."""
    if isinstance(state, Tensor):  # the lengths of a packed sequence
        return NotImplemented
    output, *finals = torch.lstm(input, state, *arguments)
    return output, *(x.reshape(first.shape) for x, first in zip(finals, state, strict=True))


def _pooled_size(
    size: Any, kernel: int, left: int, right: int, stride: int, dilation: int, ceil_mode: bool
) -> Any:
    """With no branch on the size. In ceil mode, the last window must start before the padding."""
    reach = right - dilation * (kernel - 1) - 1
    return (size + left + (min(reach + stride - 1, -1) if ceil_mode else reach)) // stride + 1


def _root(number: Any, plain: Callable[[Any], float] = math.sqrt) -> Any:
    is_dynamic = isinstance(number, torch.SymInt | torch.SymFloat)
    return torch.sym_sqrt(number) if is_dynamic else plain(number)


def _tolist(x: Tensor) -> Any:
    return x.item() if x.dim() == 0 else [_tolist(row) for row in x.unbind()]


# PyTorch's own use the tensor inside the traced one, which would be taken for the user's.
_WITHOUT_INNER_TENSOR: dict[str, Any] = {
    "tolist": _tolist,
    "to_dense": Tensor.to_dense,
    "layout": Tensor.layout,
}


def _tensor(data: Any, **options: Any) -> Any:
    """PyTorch's own would read the memory of each tensor in a list."""
    has_tensors = not isinstance(data, Tensor) and tree_any_only(Tensor, lambda _: True, data)
    return tensor_from_pieces(data, **options) if has_tensors else NotImplemented


def _set(x: Tensor, *given: Any, **named: Any) -> Any:
    """PyTorch's own is not shown to a function mode."""
    if not is_functionalizing():
        return _SET(x, *given, **named)
    if named or len(given) != 1 or not isinstance(given[0], Tensor):
        raise NotImplementedError(f"the set_() at {user_line()} can only be given a tensor")
    x.data = given[0]
    return x


def _mapped(convert: Callable[[Any], Any], x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)([_mapped(convert, each) for each in x])
    return convert(x)


# Each returns NotImplemented for a call that it leaves to the function itself.
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.max_pool1d: _max_pool1d,
    torch.max_pool1d: _max_pool1d,
    torch.lstm: _lstm,
    torch.tensor: _tensor,
}


class Steering(torch.overrides.TorchFunctionMode):
    """Notes the user's line, and brings along the tensors that are no arguments."""

    def __init__(self) -> None:
        super().__init__()
        self._successors: dict[int, tuple[Tensor, Tensor]] = {}  # of those whose `data` was set

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with (
            pooled_sizes_from(_pooled_size),
            mock.patch("math.sqrt", _root),
            mock.patch.multiple(FunctionalTensor, **_WITHOUT_INNER_TENSOR),
            mock.patch.object(Tensor, "set_", _set),
            unchecked_distributions(),  # whose checks of arguments are branches on values
            symbolic_builtins(),
            traceback.preserve_node_meta(),
            SymbolicArguments(),
            UnifiedAttention(),
            self,
        ):
            yield

    def operand(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or x.is_cpu:
            return x
        with without_dispatch_modes():
            return x.detach().cpu()

    def current(self, x: Any) -> Any:
        x = self.operand(x)
        while id(x) in self._successors:
            x = self._successors[id(x)][1]
        return x

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            if args[0].requires_grad:  # PyTorch's backward would see the new values, too
                raise NotImplementedError(
                    f"the code at {user_line()} sets the data of a tensor that needs a gradient; "
                    "write x + (new - x).detach() instead"
                )
            self._successors[id(args[0])] = args[0], args[1].detach()
            return None
        result = _REPLACEMENTS[func](*args, **kwargs) if func in _REPLACEMENTS else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # What C++ code calls, as TorchScript does, comes by only on its way through the tracer.
        if not is_functionalizing():
            return func(*args, **(kwargs or {}))
        traceback.set_stack_trace([user_line()])
        convert = functools.partial(_mapped, self.current)
        return self.call(func, convert(args), {k: convert(x) for k, x in (kwargs or {}).items()})

"""Steers the traces that become ONNX models, in which no op can be left to PyTorch."""

import builtins
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

from torch_ort._diagnostics.explain import user_line
from torch_ort._fx import resampling
from torch_ort._fx.attention import UnifiedAttention
from torch_ort._integrations import hf_attention
from torch_ort._private import (
    FunctionalTensor,
    SymbolicArguments,
    is_functionalizing,
    pooled_sizes_from,
    reshaping_to_given_sizes,
    size_functions,
    symbolic_extreme,
    tensor_from_pieces,
    tree_any_only,
    unchecked_distributions,
    without_dispatch_modes,
)
from torch_ort._support.thread_patches import redirected, replaced
from torch_ort._tracing.decisions import Decisions, cuts_dynamic_axis, may_run_user_code
from torch_ort._tracing.size_free import size_free

_ATTENTION = F.scaled_dot_product_attention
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
        (n, x[0] if isinstance(x, list | tuple) else x)
        for n, x in zip((1, 1, 0, 1), window, strict=True)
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


def _power(base: Any, exponent: Any, plain: Callable[[Any, Any], float] = math.pow) -> Any:
    is_dynamic = any(
        isinstance(x, torch.SymInt | torch.SymFloat | Tensor) for x in (base, exponent)
    )
    return base**exponent if is_dynamic else plain(base, exponent)


def _divmod(a: Any, b: Any, plain: Callable[[Any, Any], Any] = divmod) -> Any:
    is_dynamic = isinstance(a, torch.SymInt) or isinstance(b, torch.SymInt)
    return (a // b, a % b) if is_dynamic else plain(a, b)


def _in_written_order(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """SymPy would regroup `n * 0.29 * 100` as `n * (0.29 * 100)`, which rounds differently."""

    def grouped(x: Any) -> Any:
        if not isinstance(x, SymNode) or x.pytype is not float:
            return x
        if not (x.expr.is_Add or x.expr.is_Mul):
            return x
        return SymNode(size_functions.Identity(x.expr), x.shape_env, float, x.hint)

    # The proxy mode notes the call, and then repeats it with the mode turned off.
    return lambda a, b: method(a, b) if get_proxy_mode() else method(grouped(a), grouped(b))


# Python's own would branch on dynamic sizes and on the values of tensors.
_MAX = functools.partial(symbolic_extreme, real_callable=max, tensor_callable=torch.maximum)
_MIN = functools.partial(symbolic_extreme, real_callable=min, tensor_callable=torch.minimum)


def _check_squeeze(decisions: Decisions, input: Tensor, dim: Any = None) -> None:
    """Evaluates `size == 1`, so that decisions.py records the branch."""
    axes = range(input.dim()) if dim is None else dim if isinstance(dim, list | tuple) else [dim]
    sizes = [input.size(axis) for axis in axes] if input.dim() else []
    with decisions.recording():
        if any(not isinstance(size, int) and size == 1 for size in sizes):
            raise ValueError("a dynamic axis cannot be squeezed")


def _attend(decisions: Decisions, /, *args: Any, **kwargs: Any) -> Tensor:
    """`is_causal=length > 1 and ...` can be symbolic, which PyTorch's parser refuses."""
    if isinstance(kwargs.get("is_causal"), torch.SymBool):
        with decisions.recording():
            kwargs["is_causal"] = bool(kwargs["is_causal"])
    return _ATTENTION(*args, **kwargs)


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
    F.interpolate: resampling.as_one_op,
    torch.lstm: _lstm,
    torch.tensor: _tensor,
}


class Steering(torch.overrides.TorchFunctionMode):
    """Notes the user's line and branches, and brings along the tensors that are no arguments."""

    def __init__(self, decisions: Decisions) -> None:
        super().__init__()
        self.decisions = decisions
        self.line = ""  # of the user's call that is being traced
        self._successors: dict[int, tuple[Tensor, Tensor]] = {}  # of those whose `data` was set
        self._substitutes: dict[int, Tensor] = {}  # by the ids of real tensors

    def _patches(self) -> Iterator[contextlib.AbstractContextManager[Any]]:
        """None of them is seen by another thread."""
        yield pooled_sizes_from(_pooled_size)
        yield reshaping_to_given_sizes()
        yield replaced(math, "sqrt", _root)
        yield replaced(math, "pow", _power)
        yield redirected(builtins, "max", _MAX)
        yield redirected(builtins, "min", _MIN)
        yield redirected(builtins, "divmod", _divmod)
        for name in ("add", "sub", "mul"):
            yield replaced(SymNode, name, _in_written_order(getattr(SymNode, name)))
        for name, member in _WITHOUT_INNER_TENSOR.items():
            yield replaced(FunctionalTensor, name, member)
        yield replaced(Tensor, "set_", _set)
        yield replaced(F, _ATTENTION.__name__, functools.partial(_attend, self.decisions))
        for name in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():
            yield replaced(BackwardCFunction, name, self._steered(getattr(BackwardCFunction, name)))
        yield unchecked_distributions()  # whose checks of arguments are branches on values
        yield hf_attention.without_idle_branches(lambda: self.decisions.recording(False))
        yield self.decisions.watching_comparisons()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for patch in self._patches():
                stack.enter_context(patch)
            with SymbolicArguments(), UnifiedAttention(), self, self.decisions.recording():
                yield

    def _steered(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For the user's code that autograd calls, where this mode is off."""

        def run(*arguments: Any) -> Any:
            with self, self.decisions.recording():
                return function(*arguments)

        return run

    def restart(self) -> None:
        """Precedes each call of the traced function, of which one trace may have several."""

    def operand(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or x.is_cpu:
            return x
        with without_dispatch_modes():
            return x.detach().cpu()

    @contextlib.contextmanager
    def substituting(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
        """The code finds the second tensor of each pair wherever a module holds the first. Unlike
        `functional_call`, this leaves the modules as they are for other threads."""
        self._substitutes = {id(real): traced for real, traced in pairs}
        get = nn.Module.__getattr__

        def listing(name: str) -> Any:
            members = getattr(nn.Module, name)
            return replaced(
                nn.Module,
                name,
                lambda *a, **k: ((key, self._substitute(x)) for key, x in members(*a, **k)),
            )

        with (
            replaced(nn.Module, "__getattr__", lambda *a: self._substitute(get(*a))),
            listing("named_parameters"),
            listing("named_buffers"),
        ):
            yield

    def _substitute(self, x: Any) -> Any:
        return self._substitutes.get(id(x), x)

    def current(self, x: Any) -> Any:
        x = self.operand(self._substitute(x))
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
        if func is Tensor.register_hook and len(args) == 2:
            return func(args[0], self._steered(args[1]))
        if func in (torch.squeeze, Tensor.squeeze, torch.squeeze_copy, Tensor.squeeze_):
            _check_squeeze(self.decisions, *args, **kwargs)
        if (result := size_free(func, args, kwargs)) is not NotImplemented:
            return result
        if cuts_dynamic_axis(func, args, kwargs):
            with self.decisions.recording(in_cut=True):
                return func(*args, **kwargs)
        result = _REPLACEMENTS[func](*args, **kwargs) if func in _REPLACEMENTS else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result

    def _is_recorded(self, func: Any) -> bool:
        """Whether the questions on sizes that this function asks are the user's."""
        return func in (torch.sym_max, torch.sym_min) or may_run_user_code(func)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # What C++ code calls, as TorchScript does, comes by only on its way through the tracer.
        if not is_functionalizing():
            with self.decisions.recording(False):
                return func(*args, **(kwargs or {}))
        self.line = user_line()
        convert = functools.partial(_mapped, self.current)
        with self.decisions.recording(self._is_recorded(func)):
            named = {name: convert(x) for name, x in (kwargs or {}).items()}
            return self.call(func, convert(args), named)

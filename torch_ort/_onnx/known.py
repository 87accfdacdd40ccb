"""Values that are known while a model is read: small constants, and sizes, which may be symbols.

They are NumPy arrays, so that `Shape` and the arithmetic after it can give `Reshape` its sizes.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

Known = np.ndarray[Any, Any]
Value = torch.Tensor | Known

MOST_ELEMENTS = 64
# These only move the elements of their first input, or for Concat of all inputs.
MOVES = {
    "Concat",
    "Expand",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Unsqueeze",
}


class Undecided(Exception):
    """The result depends on the values that the symbols will have."""


def from_tensor(tensor: torch.Tensor) -> Value:
    is_small = tensor.numel() <= MOST_ELEMENTS and tensor.dtype != torch.bfloat16
    return tensor.numpy() if is_small else tensor


def from_sizes(sizes: Sequence[Any], shape: Sequence[int]) -> Known:
    plain = [
        x if isinstance(x, torch.SymInt) and not x.node.expr.is_number else int(x) for x in sizes
    ]
    array = np.empty(len(plain), np.int64 if all(type(x) is int for x in plain) else object)
    for index, size in enumerate(plain):
        array[index] = size
    return array.reshape(shape)


def is_symbolic(value: Value | None) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def to_tensor(value: Value, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    dtype = torch.int64 if is_symbolic(value) else getattr(torch, value.dtype.name)
    if value.size == 1:
        return torch.full(value.shape, value.item(), dtype=dtype, device=device)
    if not is_symbolic(value):
        return torch.tensor(value.tolist(), dtype=dtype, device=device).reshape(value.shape)
    elements = [torch.full((), x, dtype=dtype, device=device) for x in value.flat]
    return torch.stack(elements).reshape(value.shape)


def _decide(condition: Any) -> bool:
    if statically_known_true(condition):
        return True
    if statically_known_true(torch.sym_not(condition)):
        return False
    raise Undecided


def _on_naturals(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """For negative numbers, Python's division is not ONNX's."""

    def checked(a: Any, b: Any) -> Any:
        if not (_decide(a >= 0) and _decide(b > 0)):
            raise Undecided
        return function(a, b)

    return checked


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _on_naturals(operator.floordiv),
    "Mod": _on_naturals(operator.mod),
    "Min": lambda *sizes: functools.reduce(torch.sym_min, sizes),
    "Max": lambda *sizes: functools.reduce(torch.sym_max, sizes),
    "Equal": lambda a, b: _decide(a == b),
    "Where": lambda condition, a, b: a if condition else b,
}


def arithmetic(op: str, operands: Sequence[Known]) -> Known:
    if op not in _ARITHMETIC:
        raise Undecided
    arrays = np.broadcast_arrays(*operands)
    results = list(map(_ARITHMETIC[op], *(x.ravel().tolist() for x in arrays)))
    known = from_sizes(results, arrays[0].shape)
    return known.astype(bool) if op == "Equal" else known


def move(run: Callable[[list[Known]], Sequence[Value]], operands: Sequence[Known]) -> list[Value]:
    """Runs an op that only moves elements on their positions, and then looks those up."""
    elements: list[Any] = []
    positions = []
    for operand in operands:
        positions.append(np.arange(operand.size).reshape(operand.shape) + len(elements))
        elements += operand.ravel().tolist()
    moved = [np.asarray(result) for result in run(positions)]
    return [from_sizes([elements[i] for i in x.flat], x.shape) for x in moved]

"""Arithmetic on sizes that are symbols."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_ort._onnx.known import Known, Value, from_sizes
from torch_ort._private import ValueRanges, bound_sympy, int_oo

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


def _bounds(size: Any, least: int) -> tuple[Any, Any]:
    """PyTorch's own bounds take each symbol to be at least 2, which a written model cannot."""
    if not isinstance(size, torch.SymInt):
        return size, size
    expression = size.node.expr
    ranges = dict.fromkeys(expression.free_symbols, ValueRanges(least, int_oo))
    found = bound_sympy(expression, ranges)
    return found.lower, found.upper


def _equal(a: Any, b: Any) -> bool:
    lower, upper = _bounds(a - b, 0)
    if lower <= 0 <= upper and lower != upper:
        raise Undecided
    return bool(lower == upper == 0)


def _on_naturals(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """For negative numbers, Python's division is not ONNX's."""

    def checked(a: Any, b: Any) -> Any:
        if _bounds(a, 1)[0] < 0 or _bounds(b, 1)[1] <= 0 or _bounds(b, 1)[0] < 0:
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
    "Equal": _equal,
    "Where": lambda condition, a, b: a if condition else b,
}
_COMPARISONS = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}


def arithmetic(op: str, operands: Sequence[Known], guarded: bool) -> Known:
    """If `guarded`, the caller traces again for sizes that would compare otherwise."""
    functions = _ARITHMETIC | _COMPARISONS if guarded else _ARITHMETIC
    if op not in functions:
        raise Undecided
    arrays = np.broadcast_arrays(*operands)
    results = list(map(functions[op], *(x.ravel().tolist() for x in arrays)))
    if op in _COMPARISONS:
        return np.array(list(map(bool, results)), bool).reshape(arrays[0].shape)
    return from_sizes(results, arrays[0].shape)


def move(run: Callable[[list[Known]], Sequence[Value]], operands: Sequence[Known]) -> list[Value]:
    """Runs an op that only moves elements on their positions, and then looks those up."""
    elements: list[Any] = []
    positions = []
    for operand in operands:
        positions.append((np.arange(operand.size) + len(elements)).reshape(operand.shape))
        elements += operand.ravel().tolist()
    moved = [np.asarray(result) for result in run(positions)]
    return [from_sizes([elements[i] for i in x.flat], x.shape) for x in moved]

"""Traces branches and loops in line with the rest. runtime/export/scopes.h nests them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ort._fx.symbols import expression
from torch_ort._private import tree_flatten, tree_unflatten
from torch_ort._tracing.markers import have_one_type, onnx_node, template


def _as_tensor(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return torch.scalar_tensor(x, dtype=torch.int64 if _is_integer(x) else torch.bool)


def _is_integer(x: Any) -> bool:
    return isinstance(x, int | torch.SymInt) and not isinstance(x, bool)


def _condition(x: Any) -> Tensor:
    return _as_tensor(x).reshape(()).to(torch.bool)


def _like(tensors: Sequence[Tensor], originals: Sequence[Any]) -> list[Any]:
    return [
        x if isinstance(y, Tensor) else x.item() for x, y in zip(tensors, originals, strict=True)
    ]


def cond(condition: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    (first, structure), (second, other) = (tree_flatten(f(*operands)) for f in (if_true, if_false))
    a, b = ([_as_tensor(x) for x in each if x is not None] for each in (first, second))
    if structure != other or not have_one_type(a, b):
        raise ValueError("the branches of torch.cond must return tensors of one dtype and rank")
    are_alike = (
        [expression(m) == expression(n) for m, n in zip(x.shape, y.shape, strict=True)]
        for x, y in zip(a, b, strict=True)
    )
    unknown = [[axis for axis, same in enumerate(each) if not same] for each in are_alike]
    like = [template(x.shape, x.dtype) for x in b]
    chosen = iter(onnx_node("If", [_condition(condition), *a, *b], like, unknown))
    return tree_unflatten(
        [x if x is None else _like([next(chosen)], [x])[0] for x in first], structure
    )


def while_loop(
    goes_on: Callable[..., Any],
    step: Callable[..., Any],
    carried: Sequence[Any],
    more: Sequence[Any],
) -> tuple[Any, ...]:
    first = _condition(goes_on(*carried, *more))
    starts = [_as_tensor(x) for x in carried]
    like = [template(x.shape, x.dtype) for x in starts]
    variables = [onnx_node("LoopVariable", [x], [y])[0] for x, y in zip(starts, like, strict=True)]
    updated = tree_flatten(step(*_like(variables, carried), *more))[0]
    again = _condition(goes_on(*updated, *more))
    nexts = [_as_tensor(x) for x in updated]
    if not have_one_type(starts, nexts) or any(
        x.shape != y.shape for x, y in zip(starts, nexts, strict=True)
    ):
        raise ValueError("the body of torch.while_loop must keep each value's dtype and shape")
    return tuple(_like(onnx_node("Loop", [first, again, *variables, *nexts], like), carried))

"""Computes what is known from what is known."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from torch_ort._onnx import known, sizes
from torch_ort._onnx.graph import Node
from torch_ort._onnx.known import Value
from torch_ort._onnx.table import Context
from torch_ort._private import DisableTorchFunction, without_dispatch_modes

_CPU = torch.device("cpu")
_MOST_REMEMBERED = 512


def recall(node: Node, inputs: Sequence[Any]) -> Sequence[Value] | None:
    """The results of the node's last fold, if that had these very arrays, which never change."""
    last = node.last_fold
    return last[1] if last and all(map(operator.is_, inputs, last[0])) else None


def fold(
    node: Node, inputs: Sequence[Any], context: Context, guarded: bool
) -> Sequence[Value] | None:
    """The node's results, if its inputs and they are known."""
    for x in inputs:
        if x is not None and not isinstance(x, np.ndarray):
            return None
    if not any(map(known.is_symbolic, inputs)):
        results = _of_numbers(node, inputs, context)
        node.last_fold = (inputs, results) if results else None
        return results
    with contextlib.suppress(sizes.Undecided):
        return _of_symbols(node, inputs, context, guarded)
    return None


def _of_numbers(node: Node, inputs: Sequence[Any], context: Context) -> Sequence[Value] | None:
    """A model does the same arithmetic on its sizes at each call, so the results are remembered."""
    key = tuple(x if x is None else (x.dtype, x.shape, x.tobytes()) for x in inputs)
    if (remembered := node.memory.get(key, key)) is not key:
        return remembered  # type: ignore[no-any-return]
    assert node.binding is not None
    with (
        without_dispatch_modes(),
        DisableTorchFunction(),
        torch.autocast("cpu", enabled=False),
    ):
        results = node.binding.call(inputs, context._replace(device=_CPU))
        folded = [known.from_tensor(x) if isinstance(x, Tensor) else x for x in results]
    found = folded if all(isinstance(x, np.ndarray) for x in folded) else None
    if len(node.memory) >= _MOST_REMEMBERED:
        node.memory.clear()
    node.memory[key] = found
    return found


def _of_symbols(
    node: Node, inputs: Sequence[Any], context: Context, guarded: bool
) -> Sequence[Value] | None:
    if node.op == "Cast" and node.attributes["to"] == onnx.TensorProto.INT64:
        return inputs
    if node.op in ("Shape", "Size"):
        return _of_numbers(node, [np.zeros(inputs[0].shape)], context)
    if node.op not in sizes.MOVES:
        return [sizes.arithmetic(node.op, inputs, guarded)]
    count = len(inputs) if node.op == "Concat" else 1
    if any(map(known.is_symbolic, inputs[count:])):
        return None

    def moved(positions: list[Any]) -> Sequence[Value]:
        results = _of_numbers(node, [*positions, *inputs[count:]], context)
        if results is None:
            raise sizes.Undecided
        return results

    return sizes.move(moved, inputs[:count])

"""Sequences, which are lists, and optionals, which are their element or None."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ort._onnx import dtypes, known, limits
from torch_ort._onnx.known import Known, Value
from torch_ort._onnx.ops.shapes import pieces_of
from torch_ort._onnx.table import Context, op


def _elements(sequence: Value) -> list[Any]:
    if not isinstance(sequence, list):
        raise TypeError("its input is no sequence")
    return sequence


def joined(join: Any, values: list[Value], axis: int, device: torch.device) -> Value:
    """With `torch.cat` or `torch.stack`."""
    typed = [known.to_typed(x, device) for x in values]
    return dtypes.typed(join(list(map(dtypes.bare, typed)), axis), dtypes.type_of(typed[0]))


@op("SequenceEmpty")
def empty(*, dtype: int = 1) -> Value:
    return []


@op("SequenceConstruct")
def construct(*elements: Value) -> Value:
    return list(elements)


@op("SequenceLength")
def length(sequence: Value) -> Known:
    return np.array(len(_elements(sequence)), np.int64)


@op("SequenceAt")
def element(sequence: Value, position: int) -> Any:
    return _elements(sequence)[position]


@op("SequenceInsert")
def insert(sequence: Value, x: Value, position: int | None = None) -> Value:
    elements = _elements(sequence)
    position = len(elements) if position is None else position
    if abs(position) > len(elements):
        raise IndexError(f"there is no position {position} in {len(elements)} elements")
    return [*elements[:position], x, *elements[position:]]


@op("SequenceErase")
def erase(sequence: Value, position: int = -1) -> Value:
    elements = list(_elements(sequence))
    del elements[position]
    return elements


@op("ConcatFromSequence")
def concat(sequence: Value, *, axis: int, new_axis: int = 0, context: Context) -> Value:
    return joined(torch.stack if new_axis else torch.cat, _elements(sequence), axis, context.device)


@op("SplitToSequence")
def split(
    x: Value, sizes: Value = None, *, axis: int = 0, keepdims: int = 1, context: Context
) -> Value:
    typed = known.to_typed(x, context.device)
    whole: Tensor = dtypes.bare(typed)
    lengths = np.array(1) if sizes is None else known.read(sizes, "the sizes of its pieces")
    if lengths.ndim > 0:
        pieces = pieces_of(whole, lengths.ravel().tolist(), axis)
    else:
        length = min(lengths.item(), limits.ELEMENTS)
        limits.require_trips(whole.size(axis) // max(length, 1), "pieces")
        pieces = whole.unbind(axis) if sizes is None and not keepdims else whole.split(length, axis)
    return [dtypes.typed(piece, dtypes.type_of(typed)) for piece in pieces]


@op("SequenceMap", folds=False)
def map_over(first: Value, *others: Value, body: Any, context: Context) -> Any:
    count = len(_elements(first))
    columns = [x if isinstance(x, list) else [x] * count for x in (first, *others)]
    rows = [context.run(body, inputs) for inputs in zip(*columns, strict=True)]
    return tuple([row[i] for row in rows] for i in range(len(context.outputs)))


@op("Optional")
def optional(x: Value = None, *, type: Any = None) -> Value:
    return x


@op("OptionalHasElement")
def has_element(x: Value = None) -> Known:
    return np.array(x is not None)


@op("OptionalGetElement")
def get_element(x: Value) -> Value:
    if x is None:
        raise ValueError("the optional has no element")
    return x

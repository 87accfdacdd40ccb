"""Branches and loops. A trace unrolls them, so it must know their conditions and counts."""

from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from torch_ort._onnx import dtypes, known, limits
from torch_ort._onnx.known import Value
from torch_ort._onnx.ops.sequences import joined
from torch_ort._onnx.table import Context, Ints, op, require


def _holds(condition: Value) -> bool:
    return bool(known.read(condition, "its condition").item())


def _stacked(pieces: list[Value], axis: int, declared: onnx.TypeProto, context: Context) -> Value:
    if pieces:
        return joined(torch.stack, pieces, axis, context.device)
    kind = declared.tensor_type
    require(kind.elem_type, "no trip at all, for an output of no declared type,")
    shape = [0, *(x.dim_value for x in kind.shape.dim)]
    limits.require_shape(shape)
    empty = torch.empty(shape, device=context.device)
    return dtypes.typed(empty.movedim(0, axis), dtypes.name_of(kind.elem_type))


@op("If", folds=False)
def branch(condition: Value, *, then_branch: Any, else_branch: Any, context: Context) -> Any:
    return tuple(context.run(then_branch if _holds(condition) else else_branch, []))


@op("Loop", folds=False)
def loop(
    most: int | None = None, condition: Value = None, *initial: Value, body: Any, context: Context
) -> Any:
    """As in ONNX Runtime, the body can stop a loop that was given no condition."""
    state, rows = list(initial), list[list[Value]]()
    going: Value = np.array(True) if condition is None else condition
    while (most is None or len(rows) < most) and _holds(going):
        limits.require_trips(len(rows) + 1)
        going, *results = context.run(body, [np.array(len(rows), np.int64), going, *state])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    scanned = enumerate(body.output_types[1 + len(state) :])
    return *state, *(_stacked([row[i] for row in rows], 0, x, context) for i, x in scanned)


@op("Scan", folds=False)
def scan(
    *inputs: Value,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    context: Context,
) -> Any:
    state, columns, rows = list(inputs[:-num_scan_inputs]), [], []
    for i, value in enumerate(inputs[-num_scan_inputs:]):
        x = known.to_typed(value, context.device)
        axis = scan_input_axes[i] if scan_input_axes else 0
        limits.require_trips(dtypes.bare(x).size(axis))
        pieces = dtypes.bare(x).unbind(axis)
        step = -1 if scan_input_directions and scan_input_directions[i] else 1
        columns.append([dtypes.typed(piece, dtypes.type_of(x)) for piece in pieces[::step]])
    for elements in zip(*columns, strict=True):
        results = context.run(body, [*state, *elements])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    scanned = []
    for i, declared in enumerate(body.output_types[len(state) :]):
        step = -1 if scan_output_directions and scan_output_directions[i] else 1
        axis = scan_output_axes[i] if scan_output_axes else 0
        scanned.append(_stacked([row[i] for row in rows[::step]], axis, declared, context))
    return *state, *scanned


@op("Scan of a batch", folds=False)
def scan_each_sample(
    lengths: Ints = (),
    *inputs: Tensor,
    body: Any,
    num_scan_inputs: int,
    directions: Ints = (),
    context: Context,
) -> Any:
    """Opset 8's form. Each input has a batch axis, and short results are filled with zeros."""
    count, (batch, steps) = len(inputs) - num_scan_inputs, inputs[-1].shape[:2]
    limits.require_trips(batch)
    how = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
    rows = []
    for i, length in enumerate(lengths or [steps] * batch):
        given = [x[i] if j < count else x[i].narrow(0, 0, length) for j, x in enumerate(inputs)]
        results = scan(*given, body=body, context=context, **how)  # type: ignore[arg-type]
        row = [known.to_tensor(x, context.device) for x in results]
        padded = (torch.cat([x, x.new_zeros(steps - length, *x.shape[1:])]) for x in row[count:])
        rows.append([*row[:count], *padded])
    return tuple(map(torch.stack, zip(*rows, strict=True)))

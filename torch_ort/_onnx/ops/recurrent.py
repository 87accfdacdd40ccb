"""RNN, GRU and LSTM: PyTorch's own layers where those fit, and otherwise loops over cells."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._onnx import limits
from torch_ort._onnx.ops.activations import Activation, named
from torch_ort._onnx.ops.indexing import reverse_sequences
from torch_ort._onnx.table import Floats, one_of, op
from torch_ort._private import is_fake

State = list[Tensor]
# From the activations, the weights of one direction, the input's part of the gates, and the state.
Cell = Callable[[Sequence[Activation], Sequence[Any], Tensor, State], State]


def _run(
    cell: Cell,
    usual: list[str],
    x: Tensor,
    weights: Sequence[Any],
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> Any:
    one_of("direction", direction, ("forward", "reverse", "bidirectional"))
    reversals = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    functions = named(activations or usual * 2, activation_alpha, activation_beta)
    x, outputs, finals = x.transpose(0, 1) if layout else x, [], []
    limits.require_trips(x.size(0), "steps")

    def turned(y: Tensor) -> Tensor:
        return y.flip(0) if lengths is None else reverse_sequences(y, lengths)

    for d, is_reversed in enumerate(reversals):
        own: list[Any] = [None if each is None else each[d] for each in weights]
        w, r, bias, *rest = own
        input_bias, state_bias = (None, None) if bias is None else bias.chunk(2)
        zeros = x.new_zeros(x.size(1), r.size(1))
        state = [zeros if each is None else each.select(layout, d) for each in initial]
        steps = []
        for time, gates in enumerate(F.linear(turned(x) if is_reversed else x, w, input_bias)):
            new = cell(functions[d * len(usual) :], [r, state_bias, *rest], gates, state)
            if lengths is None:
                state = new
                steps.append(new[0])
            else:
                is_running = (lengths > time)[:, None]
                state = [torch.where(is_running, a, b) for a, b in zip(new, state, strict=True)]
                steps.append(torch.where(is_running, new[0], 0))
        if not steps:
            state = [zeros] * len(state)
        y = torch.stack(steps) if steps else zeros[None][:0]
        outputs.append(turned(y) if is_reversed else y)
        is_empty = None if lengths is None else (lengths == 0)[:, None]
        finals.append(state if is_empty is None else [y.masked_fill(is_empty, 0) for y in state])
    y = torch.stack(outputs, 1)
    states = (torch.stack(each, layout) for each in zip(*finals, strict=True))
    return y.permute(2, 0, 1, 3) if layout else y, *states


def _as_one_op(
    gates: Sequence[int],
    usual: list[str],
    x: Tensor,
    weights: Sequence[Any],
    initial: Sequence[Tensor | None],
    how: dict[str, Any],
) -> Any:
    """By `torch.lstm` or `torch.gru`, whose graph does not grow with the length, or else None.

    `gates` gives ONNX's position of each of PyTorch's gates.
    """
    w, r, bias = weights
    direction, layout = how.get("direction", "forward"), how.get("layout", 0)
    count = {"forward": 1, "bidirectional": 2}.get(direction, 0)
    is_usual = list(how.get("activations") or usual * count) == usual * count
    if not (count and is_usual) or layout or x.is_cuda or is_fake(x) or x.numel() == 0:
        return None
    limits.require_trips(x.size(0), "steps")
    size = r.size(-1)
    rows, state_shape = len(gates) * size, (count, x.size(1), size)
    states = [x.new_zeros(state_shape) if each is None else each for each in initial]
    wanted = [(count, rows, x.size(2)), (count, rows, size), (count, 2 * rows)]
    pairs = [*zip(weights, wanted, strict=True), *((each, state_shape) for each in states)]
    if size == 0 or any(y is not None and (y.shape, y.dtype) != (z, x.dtype) for y, z in pairs):
        return None  # PyTorch's kernels do not check these
    flat = [
        torch.cat([each.narrow(0, gate * size, size) for gate in gates])
        for d in range(count)
        for each in (w[d], r[d], *(() if bias is None else bias[d].chunk(2)))
    ]
    settings = bias is not None, 1, 0.0, torch.is_grad_enabled(), count == 2, False
    if len(states) == 2:
        y, *finals = torch.lstm(x, states, flat, *settings)
    else:
        y, *finals = torch.gru(x, states[0], flat, *settings)
    return y.unflatten(2, (count, size)).transpose(1, 2), *finals


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else x.clamp(-clip, clip)


@op("RNN")
def plain_layer(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    clip: float | None = None,
    **how: Any,
) -> Any:
    def cell(f: Sequence[Activation], weights: Sequence[Any], gates: Tensor, state: State) -> State:
        return [f[0](_clipped(gates + F.linear(state[0], *weights), clip))]

    return _run(cell, ["Tanh"], x, [w, r, bias], lengths, [hidden], **how)


@op("GRU")
def gated_layer(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    clip: float | None = None,
    linear_before_reset: int = 0,
    **how: Any,
) -> Any:
    def cell(f: Sequence[Activation], weights: Sequence[Any], gates: Tensor, state: State) -> State:
        [h], cut = state, 2 * state[0].size(1)
        first, last = zip(
            *((y, y) if y is None else (y[:cut], y[cut:]) for y in weights), strict=True
        )
        update, reset = f[0](_clipped(gates[:, :cut] + F.linear(h, *first), clip)).chunk(2, 1)
        old = reset * F.linear(h, *last) if linear_before_reset else F.linear(reset * h, *last)
        return [(1 - update) * f[1](_clipped(gates[:, cut:] + old, clip)) + update * h]

    usual, weights = ["Sigmoid", "Tanh"], [w, r, bias]
    is_plain = linear_before_reset and lengths is None and clip is None
    results = _as_one_op((1, 0, 2), usual, x, weights, [hidden], how) if is_plain else None
    return results or _run(cell, usual, x, weights, lengths, [hidden], **how)


@op("LSTM")
def memory_layer(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    clip: float | None = None,
    input_forget: int = 0,
    **how: Any,
) -> Any:
    def cell(f: Sequence[Activation], weights: Sequence[Any], gates: Tensor, state: State) -> State:
        def gate(which: int, c: Tensor) -> Tensor:
            peep = 0 if weights[2] is None else weights[2].chunk(3)[which] * c
            return f[0](_clipped(parts[which] + peep, clip))

        h, c = state
        parts = (gates + F.linear(h, *weights[:2])).chunk(4, 1)  # input, output, forget, cell
        taken = gate(0, c)
        kept = 1 - taken if input_forget else gate(2, c)
        c = kept * c + taken * f[1](_clipped(parts[3], clip))
        return [gate(1, c) * f[2](c), c]

    usual, initial = ["Sigmoid", "Tanh", "Tanh"], [hidden, memory]
    is_plain = not input_forget and lengths is None and peepholes is None and clip is None
    results = _as_one_op((0, 2, 3, 1), usual, x, [w, r, bias], initial, how) if is_plain else None
    return results or _run(cell, usual, x, [w, r, bias, peepholes], lengths, initial, **how)

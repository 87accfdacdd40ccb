"""Functions that PyTorch would trace as their pieces, and for which ONNX has one op.

Each returns NotImplemented for a call on which that op would differ, or that PyTorch refuses.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._private import FunctionalTensor, check
from torch_ort._tracing.markers import onnx_node, template


def are_plain(*tensors: Any) -> bool:
    """Whether the tensors are float32, and PyTorch would neither cast them nor track gradients."""
    return not torch.is_autocast_enabled("cpu") and all(
        type(x) is FunctionalTensor
        and x.dtype == torch.float32
        and not (x.requires_grad and torch.is_grad_enabled())
        and not any(isinstance(size, int) and size == 0 for size in x.shape)
        for x in tensors
    )


def _matmul(input: Tensor, other: Tensor, **options: Any) -> Any:
    if options or not are_plain(input, other) or min(input.dim(), other.dim()) < 2:
        return NotImplemented
    a, b = input.shape, other.shape
    check(a[-1] == b[-2], lambda: f"shapes {[*a]} and {[*b]} cannot be multiplied")
    shape = [*torch.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1]]
    return onnx_node("MatMul", [input, other], [template(shape)])[0]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if input.dim() < 3 or weight.dim() != 2 or not (bias is None or are_plain(bias)):
        return NotImplemented
    product = _matmul(input, weight.t())
    return product if bias is None or product is NotImplemented else product + bias


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    product = (torch.einsum("...i,oij->...oj", input1, weight) * input2.unsqueeze(-2)).sum(-1)
    return product if bias is None else product + bias


def _with_samples(x: Tensor) -> Tensor:
    """An empty batch aborts ONNX Runtime's recurrent kernels. This Reshape fails on it first."""
    shape = torch.tensor([-1, 0, x.size(2)])  # 0 keeps the batch's size
    return onnx_node("Reshape", [x, shape], [template(x.shape)])[0]


def _recurrent(op: str, gates: Sequence[int], options: dict[str, Any], *args: Any) -> Any:
    """`gates` has PyTorch's position of each of ONNX's gates."""
    if isinstance(args[3], list | tuple):  # a packed sequence
        return NotImplemented
    x, state, weights, has_bias, layers, dropout, is_training, is_two_way, batch_first = args
    states, ways = list(state) if op == "LSTM" else [state], 1 + is_two_way
    each = 4 if has_bias else 2
    has_projections = len(weights) != layers * ways * each
    if has_projections or (dropout and is_training) or not are_plain(x, *states, *weights):
        return NotImplemented
    hidden = weights[1].size(1)
    options = {
        key: value * ways if key == "activations" else value for key, value in options.items()
    }
    direction = "bidirectional" if is_two_way else "forward"
    x, finals = x.transpose(0, 1) if batch_first else x, []
    if not isinstance(x.size(1), int):
        x = _with_samples(x)
    for layer in range(layers):
        own = weights[layer * ways * each :][: ways * each]
        ordered = [torch.cat([w[i * hidden : (i + 1) * hidden] for i in gates]) for w in own]
        w, r, *biases = (torch.stack(ordered[i::each]) for i in range(each))
        firsts = [s[layer * ways : (layer + 1) * ways] for s in states]
        steps, batch = x.shape[:2]
        like = [template([steps, ways, batch, hidden]), *(template(s.shape) for s in firsts)]
        operands = [x, w, r, torch.cat(biases, 1) if biases else None, None, *firsts]
        y, *last = onnx_node(op, operands, like, hidden_size=hidden, direction=direction, **options)
        x = y.transpose(1, 2).reshape(steps, batch, ways * hidden) if is_two_way else y[:, 0]
        finals.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    hop, length = hop_length or n_fft // 4, win_length or n_fft
    window = torch.ones(length) if window is None else window
    is_valid = input.dim() in (1, 2) and return_complex is not None and window.shape == (length,)
    if not is_valid or length > n_fft or align_to_window or not are_plain(input, window):
        return NotImplemented
    signals = input if input.dim() == 2 else input[None]
    if center:
        signals = F.pad(signals[:, None], [n_fft // 2] * 2, pad_mode)[:, 0]
    window = F.pad(window, [(n_fft - length) // 2, (n_fft - length + 1) // 2])
    is_halved = onesided is not False
    frames, bins = (signals.size(1) - n_fft) // hop + 1, n_fft // 2 + 1 if is_halved else n_fft
    operands = [signals[..., None], torch.tensor(hop), window]
    like = template([signals.size(0), frames, bins, 2])
    pairs = onnx_node("STFT", operands, [like], onesided=int(is_halved))[0].transpose(1, 2)
    pairs = pairs * n_fft**-0.5 if normalized else pairs
    pairs = pairs if input.dim() == 2 else pairs[0]
    return torch.view_as_complex(pairs) if return_complex else pairs


LAYERS: dict[Any, Any] = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    F.linear: _linear,
    F.bilinear: _bilinear,
    torch.lstm: functools.partial(_recurrent, "LSTM", (0, 3, 1, 2), {}),
    torch.gru: functools.partial(_recurrent, "GRU", (1, 0, 2), {"linear_before_reset": 1}),
    torch.rnn_tanh: functools.partial(_recurrent, "RNN", (0,), {}),
    torch.rnn_relu: functools.partial(_recurrent, "RNN", (0,), {"activations": ["Relu"]}),
    **dict.fromkeys((torch.stft, Tensor.stft), _stft),
}

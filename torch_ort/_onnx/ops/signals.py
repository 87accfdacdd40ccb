"""Fourier transforms. A last axis of 1 holds real numbers, and one of 2 complex ones."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._onnx import limits
from torch_ort._onnx.dtypes import name_of, typed, widened
from torch_ort._onnx.known import Value
from torch_ort._onnx.ops.shapes import checked_axis
from torch_ort._onnx.table import Context, one_of, op, require

PHASE_TANGENT = "the tangent of a phase"  # no op of a file
_LONGEST_PRODUCT = 512  # a longer frame is faster by the fallback to an FFT


def _transform(x: Tensor, length: int | None, axis: int, inverse: int, onesided: int) -> Tensor:
    one_of("size of the last axis", int(x.size(-1)), (1, 2))
    is_real, wide = x.size(-1) == 1, widened(x)
    require(is_real or inverse or not onesided, "one side of a complex signal")
    signal = wide[..., 0] if is_real else torch.complex(wide[..., 0], wide[..., 1])
    limits.require_shape([*signal.movedim(axis, 0).shape[1:], length or signal.size(axis)])
    if 0 in signal.movedim(axis, 0).shape[1:]:  # which PyTorch 2.11's transforms refuse
        one = x.new_zeros(signal.size(axis), x.size(-1))
        sizes = [*signal.shape]
        sizes[axis], parts = _transform(one, length, 0, inverse, onesided).shape
        return x.new_zeros(*sizes, parts)
    if inverse and onesided:
        return torch.fft.irfft(signal, length, axis)[..., None].to(x.dtype)  # type: ignore[no-any-return]
    function = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(function(signal, length, axis).resolve_conj()).to(x.dtype)


def _as_product(frames: Tensor, bins: int) -> Tensor:
    """The transform of short real frames, by a matrix of waves. The device has no FFT."""
    length = frames.size(-1)
    steps = torch.arange(length, device=frames.device)
    angles = steps.double() * (2 * math.pi / length)
    waves = torch.stack([angles.cos(), -angles.sin()], -1)
    waves = torch.where(waves.abs() < 1e-12, 0, waves).to(widened(frames).dtype)  # as at pi
    matrix = F.embedding(steps[:, None] * steps[:bins] % length, waves).flatten(1)
    with torch.autocast("ort", enabled=False):
        return torch.unflatten(widened(frames) @ matrix, -1, (bins, 2)).to(frames.dtype)


@op("DFT")
def fourier(
    x: Tensor,
    length: int | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    context: Context,
) -> Tensor:
    if axis is None:
        axis = -2 if context.opset >= 20 else 1
    return _transform(x, length, checked_axis(axis, x.dim()), inverse, onesided)


@op("STFT")
def short_time_fourier(
    x: Tensor,
    step: int,
    window: Tensor | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if length is None:
        length = x.size(1) if window is None else window.size(0)
    limits.require_settings("frame_step", step)
    frames = (x if x.dim() == 3 else x[..., None]).unfold(1, length, step)
    frames = frames if window is None else frames * window
    if x.device.type == "ort" and frames.size(2) == 1 and 0 < length <= _LONGEST_PRODUCT:
        return _as_product(frames.squeeze(2), length // 2 + 1 if onesided else length)
    return _transform(frames.mT, None, 2, 0, onesided)


@op(PHASE_TANGENT)
def phase_tangent(imaginary: Tensor, real: Tensor) -> Tensor:
    """A bin that is exactly zero has the phase 0, as in `torch.angle`."""
    return imaginary / torch.where((real == 0) & (imaginary == 0), 1, real)


@op("MelWeightMatrix")
def mel_filters(
    count: int,
    length: int,
    rate: int,
    lowest: float,
    highest: float,
    *,
    output_datatype: int = 1,
    context: Context,
) -> Value:
    """Triangles whose corners are rounded down to whole bins."""
    limits.require_shape([length // 2 + 1, count + 2])
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in (lowest, highest))
    steps = torch.arange(count + 2, dtype=torch.float64, device=context.device)
    frequencies = 700 * (10 ** ((low + steps * ((high - low) / (count + 2))) / 2595) - 1)
    corners = ((length + 1) * frequencies / rate).floor()
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = torch.arange(length // 2 + 1, device=context.device)[:, None]
    sides = torch.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return typed(torch.where(bins == peak, 1, sides.clamp_min(0)), name_of(output_datatype))

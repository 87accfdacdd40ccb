"""Fourier transforms. A last axis of 1 holds real numbers, and one of 2 complex ones."""

import torch
from torch import Tensor

from torch_ort._onnx import limits
from torch_ort._onnx.dtypes import widened
from torch_ort._onnx.ops.shapes import checked_axis
from torch_ort._onnx.table import Context, one_of, op, require


def _transform(x: Tensor, length: int | None, axis: int, inverse: int, onesided: int) -> Tensor:
    one_of("size of the last axis", int(x.size(-1)), (1, 2))
    is_real, wide = x.size(-1) == 1, widened(x)
    require(is_real or inverse or not onesided, "one side of a complex signal")
    signal = wide[..., 0] if is_real else torch.complex(wide[..., 0], wide[..., 1])
    limits.require_shape([*signal.movedim(axis, 0).shape[1:], length or signal.size(axis)])
    if inverse and onesided:
        return torch.fft.irfft(signal, length, axis)[..., None].to(x.dtype)  # type: ignore[no-any-return]
    function = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(function(signal, length, axis).resolve_conj()).to(x.dtype)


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
    return _transform((frames if window is None else frames * window).mT, None, 2, 0, onesided)

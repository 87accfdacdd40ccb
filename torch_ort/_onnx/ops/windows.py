"""Convolution and pooling."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._onnx import limits
from torch_ort._onnx.dtypes import widened
from torch_ort._onnx.known import larger, smaller
from torch_ort._onnx.ops.indexing import along
from torch_ort._onnx.ops.reductions import extremes_of
from torch_ort._onnx.ops.shapes import pad_last
from torch_ort._onnx.table import Context, Ints, one_of, op, require

_MOST_TAPS = 2**16


def _require_channel(sizes: Ints, input_sizes: Ints) -> None:
    most = max(limits.PIXELS, limits.GROWTH * math.prod(input_sizes))
    limits.require_within(math.prod(sizes), most, "the size of a channel with its pads and strides")


class Window:
    """The attributes that convolution and pooling share, with their defaults."""

    def __init__(
        self,
        sizes: Ints,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        dilations: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
        ceil_mode: int = 0,
        convolves: bool = False,
    ) -> None:
        one_of("auto_pad", auto_pad, ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
        self.rank = rank = len(kernel_shape)
        self._convolves = convolves
        self.sizes, self.kernel, self.ceil_mode = sizes, list(kernel_shape), bool(ceil_mode)
        self.dilations, self.strides = list(dilations or [1] * rank), list(strides or [1] * rank)
        if {len(sizes), len(self.dilations), len(self.strides)} != {rank}:
            raise ValueError(f"its window, strides and dilations must have {len(sizes)} axes")
        if len(pads) not in (0, 2 * rank):
            raise ValueError(f"it needs {2 * rank} pads, not {len(pads)}")
        limits.require_settings("window's sizes", *self.kernel)
        limits.require_settings("dilations", *self.dilations)
        limits.require_settings("strides", *self.strides)
        limits.require_settings("pads", *pads, least=-limits.SETTING)
        self.reaches = [(k - 1) * d for k, d in zip(self.kernel, self.dilations, strict=True)]
        pads = () if auto_pad == "VALID" else pads
        self.before, self.after = list(pads[:rank] or [0] * rank), list(pads[rank:] or [0] * rank)
        for axis in range(rank if auto_pad.startswith("SAME") else 0):
            total = self.reaches[axis] - (sizes[axis] - 1) % self.strides[axis]
            self.divide(axis, larger(total, 0), auto_pad)
            if self.strides[axis] > self.reaches[axis] + 2:
                # ONNX Runtime crops an input that the windows do not cover, rounding like this.
                cut = larger(-total - (auto_pad == "SAME_LOWER") - convolves, 0) // 2
                self.before[axis] -= cut
                self.after[axis] = total - self.before[axis]

    def divide(self, axis: int, padding: int, auto_pad: str) -> None:
        self.before[axis] = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
        self.after[axis] = padding - self.before[axis]

    def require_modest(self, batch: int, channels: int) -> None:
        """Checks the padded input, which some kernels make, and a result with these first sizes."""
        sizes = [sum(each) for each in zip(self.before, self.sizes, self.after, strict=True)]
        if all(type(size) is int for size in (*sizes, *self.reaches)):
            spans = [reach + 1 for reach in self.reaches]
            if min(self.counts(), default=1) < 0 or (self._convolves and not self.fits()):
                raise ValueError(f"its window spans {spans}, and the padded input only {sizes}")
            _require_channel(list(map(max, sizes, spans)), self.sizes)
            limits.require_shape([batch, channels, *self.counts()])

    def has_plain_padding(self, pools: bool) -> bool:
        """Whether PyTorch's op takes it."""
        return self.fits() and all(
            type(a) is int and type(b) is int and a == b >= 0 and not (pools and 2 * a > size)
            for a, b, size in zip(self.before, self.after, self.kernel, strict=True)
        )

    def room(self, axis: int) -> int:
        """How far the window can move in the padded input."""
        return self.before[axis] + self.sizes[axis] + self.after[axis] - self.reaches[axis] - 1

    def fits(self) -> bool:
        return not any(type(x) is int and x < 0 for x in map(self.room, range(self.rank)))

    def counts(self) -> list[int]:
        """How many windows there are along each axis. None starts in the padding at the end.

        As in ONNX Runtime, there is one if the window is longer than the input by under a stride.
        """
        counts = []
        for i, stride in enumerate(self.strides):
            room = self.room(i)
            last = -(-room // stride) if type(room) is int and room < 0 else room // stride
            if self.ceil_mode:
                last = (room + stride - 1) // stride
                last -= int(bool(last * stride >= self.before[i] + self.sizes[i]))
            counts.append(last + 1)
        return counts

    def padded(self, x: Tensor, value: float = 0, overhang: float | None = None) -> Tensor:
        """With `ceil_mode`, or in a short input, a last window may hang over the padding."""
        x = pad_last(x, self.before, self.after, value)
        if not self.ceil_mode and self.fits():
            return x
        axes = zip(self.counts(), self.strides, self.reaches, x.shape[2:], strict=True)
        more = [(count - 1) * stride + reach + 1 - size for count, stride, reach, size in axes]
        return pad_last(x, [0] * self.rank, more, value if overhang is None else overhang)

    def taps(self, padded: Tensor) -> Tensor:
        """The elements of each window, along a new axis after the channels."""
        limits.require_within(math.prod(self.kernel), _MOST_TAPS, "the size of the window")
        limits.require_shape([*padded.shape[:2], math.prod(self.kernel), *self.counts()])
        axes = zip(self.counts(), self.strides, self.reaches, self.dilations, strict=True)
        slices: list[Any] = [
            [slice(i, i + (count - 1) * stride + 1, stride) for i in range(0, reach + 1, dilation)]
            for count, stride, reach, dilation in axes
        ]
        taps: list[Any] = [(..., *each) for each in itertools.product(*slices)]
        return torch.stack([padded[tap] for tap in taps], 2)


def window_of(x: Tensor, weight: Tensor, attributes: dict[str, Any]) -> Window:
    window = Window(x.shape[2:], **{"kernel_shape": weight.shape[2:], **attributes}, convolves=True)
    if window.kernel != list(weight.shape[2:]):
        raise ValueError(
            f"its kernel_shape is {window.kernel}, but its weight {list(weight.shape)}"
        )
    return window


def _no_windows(x: Tensor, window: Window) -> Tensor | None:
    """The result of a pooling, if it is empty."""
    window.require_modest(x.size(0), x.size(1))
    is_empty = not window.fits() and 0 in window.counts()
    return x.new_zeros(*x.shape[:2], *window.counts()) if is_empty else None


@op("Conv")
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **rest: Any
) -> Tensor:
    window = window_of(x, weight, rest)
    limits.require_settings("number of groups", group)
    window.require_modest(x.size(0), weight.size(0))
    zeros = [0] * window.rank
    x, padding = (
        (x, window.before) if window.has_plain_padding(False) else (window.padded(x), zeros)
    )
    return torch.convolution(
        x, weight, bias, window.strides, padding, window.dilations, False, zeros, group
    )


@op("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **rest: Any,
) -> Tensor:
    window = window_of(x, weight, {**rest, "auto_pad": auto_pad})
    limits.require_settings("number of groups", group)
    axes = zip(window.sizes, window.strides, window.reaches, strict=True)
    sizes = [size * stride + reach for size, stride, reach in axes]
    if all(type(size) is int for size in sizes):
        _require_channel(sizes, window.sizes)
        limits.require_shape([x.size(0), weight.size(1) * group, *sizes])
    zeros = [0] * window.rank
    whole = torch.convolution(
        x, weight, None, window.strides, zeros, window.dilations, True, zeros, group
    )
    whole = pad_last(whole, zeros, output_padding or zeros)
    for axis in range(window.rank if output_shape or auto_pad.startswith("SAME") else 0):
        size = window.sizes[axis] * window.strides[axis]
        excess = whole.size(2 + axis) - (output_shape[axis - window.rank] if output_shape else size)
        window.divide(axis, larger(excess, 0), auto_pad)
        window.after[axis] += smaller(excess, 0) if output_shape else 0
    y = pad_last(whole, [-size for size in window.before], [-size for size in window.after])
    return y if bias is None else y + along(bias, 1, y.dim()).to(y.dtype)


def _pool(kind: str, rank: int) -> Any:
    require(rank <= 3, "pooling over more than 3 axes")
    if rank > 1:
        return getattr(F, f"{kind}{rank}d")

    def as_image(x: Tensor, *settings: Any) -> Any:
        """PyTorch's ops for one axis take its size for a constant."""
        neutral = 1, 1, 0, 1  # for the kernel, the strides, the padding and the dilations
        widened = [[neutral[i], *x] if isinstance(x, list) else x for i, x in enumerate(settings)]
        return _pool(kind, 2)(x.unsqueeze(2), *widened).squeeze(2)

    return as_image


def _positions(x: Tensor, column_major: bool) -> Tensor:
    numbers = torch.arange(x.numel(), device=x.device)
    order = [0, 1, *reversed(range(2, x.dim()))] if column_major else list(range(x.dim()))
    return numbers.reshape([x.size(axis) for axis in order]).permute(order)


@op("MaxPool")
def max_pool(x: Tensor, *, storage_order: int = 0, context: Context, **rest: Any) -> Any:
    window, least = Window(x.shape[2:], **rest), extremes_of(x.dtype)[0]
    if (empty := _no_windows(x, window)) is not None:
        return empty, empty.long()
    if len(context.outputs) > 1 or not x.is_floating_point():
        taps = window.taps(window.padded(x, least))
        positions = window.taps(window.padded(_positions(x, bool(storage_order)), -1))
        is_best = ((taps == taps.amax(2, keepdim=True)) | (taps != taps)) & (positions >= 0)
        first = is_best.to(torch.uint8).argmax(2, keepdim=True)
        return taps.gather(2, first).squeeze(2), positions.gather(2, first).squeeze(2)
    pool, sizes = _pool("max_pool", window.rank), (window.kernel, window.strides)
    if window.has_plain_padding(True):
        return pool(x, *sizes, window.before, window.dilations, window.ceil_mode)
    return pool(window.padded(x, least), *sizes, [0] * window.rank, window.dilations)


def _means(window: Window, padded: Tensor) -> Any:
    if set(window.dilations) == {1}:
        return _pool("avg_pool", window.rank)(padded, window.kernel, window.strides)
    return window.taps(padded).mean(2)


@op("AveragePool")
def average_by_opset(x: Tensor, *, count_include_pad: int = 0, context: Context, **how: Any) -> Any:
    """Before opset 19, ONNX Runtime counts the whole of a window that is longer than the input."""
    counts_all = count_include_pad and context.opset < 19 and not how.get("ceil_mode")
    if counts_all and not Window(x.shape[2:], **how).fits():
        return average_whole_windows(x, **how)
    return average_pool(x, count_include_pad=count_include_pad, **how)


def average_pool(x: Tensor, *, count_include_pad: int = 0, **rest: Any) -> Any:
    window = Window(x.shape[2:], **rest)
    if (empty := _no_windows(x, window)) is not None:
        return empty
    fits = window.rank < 3 or all(a >= b for a, b in zip(window.sizes, window.kernel, strict=True))
    if window.has_plain_padding(True) and set(window.dilations) == {1} and fits:
        settings = window.before, window.ceil_mode, bool(count_include_pad)
        return _pool("avg_pool", window.rank)(x, window.kernel, window.strides, *settings)
    # ONNX's tests count what a dilated window has past the padding, and ONNX Runtime does not.
    counted = window.padded(torch.ones_like(x[:1, :1]), bool(count_include_pad), 0)
    share = _means(window, counted)  # which is 0 if a dilated window misses the input
    return _means(window, window.padded(x)) / torch.where(share == 0, 1, share)


def average_whole_windows(x: Tensor, **how: Any) -> Any:
    """What is outside the input counts as zeros, even past the padding."""
    window = Window(x.shape[2:], **how)
    empty = _no_windows(x, window)
    return _means(window, window.padded(x)) if empty is None else empty


@op("LpPool")
def norm_pool(x: Tensor, *, p: int = 2, **rest: Any) -> Any:
    window = Window(x.shape[2:], **rest)
    if (empty := _no_windows(x, window)) is not None:
        return empty
    return torch.linalg.vector_norm(window.taps(window.padded(widened(x))), p, 2).to(x.dtype)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x[..., None].mean(list(range(2, x.dim() + 1)), keepdim=True).squeeze(-1)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x[..., None].amax(list(range(2, x.dim() + 1)), keepdim=True).squeeze(-1)


@op("GlobalLpPool")
def global_norm_pool(x: Tensor, *, p: int = 2) -> Any:
    axes = list(range(2, x.dim() + 1))
    return torch.linalg.vector_norm(widened(x)[..., None], p, axes, True).squeeze(-1).to(x.dtype)


@op("MaxUnpool")
def max_unpool(x: Tensor, positions: Tensor, shape: Ints = (), **rest: Any) -> Tensor:
    w = Window(x.shape[2:], **rest)
    axes = zip(w.sizes, w.strides, w.kernel, w.before, w.after, strict=True)
    shape = shape or [*x.shape[:2], *((n - 1) * s + k - a - b for n, s, k, a, b in axes)]
    limits.require_shape(shape)
    return x.new_zeros(math.prod(shape)).scatter(0, positions.flatten(), x.flatten()).view(shape)


@op("Col2Im")
def add_up_windows(x: Tensor, image_shape: Ints, block_shape: Ints, **rest: Any) -> Tensor:
    window = Window(image_shape, block_shape, **rest)
    sizes = list(map(sum, zip(window.before, image_shape, window.after, strict=True)))
    blocks = x.unflatten(1, (-1, math.prod(block_shape)))
    limits.require_shape([*blocks.shape[:2], *sizes])
    numbers = torch.arange(math.prod(sizes), device=x.device).view(1, 1, *sizes)
    image = x.new_zeros(*blocks.shape[:2], math.prod(sizes))
    image = image.index_add(2, window.taps(numbers).flatten(), blocks.flatten(2))
    cut = [-size for size in window.before], [-size for size in window.after]
    return pad_last(image.unflatten(2, sizes), *cut)


@op("MaxRoiPool")
def pool_regions(
    x: Tensor, regions: Tensor, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> Tensor:
    """A region is an image's number and two corners. A bin with no pixel gives 0."""
    limits.require_settings("pooled_shape", *pooled_shape)
    sizes = list(map(max, pooled_shape, x.shape[2:]))
    limits.require_shape([regions.size(0), x.size(1), *sizes, max(pooled_shape)])
    scaled = regions[:, 1:].detach().float() * spatial_scale
    corners = (scaled.abs() + 0.5).floor() * scaled.sign()
    y = x.index_select(0, regions[:, 0].long())
    for axis, count in zip((2, 3), pooled_shape, strict=True):
        first, last = corners[:, 3 - axis, None, None], corners[:, 5 - axis, None, None]
        step = (last - first + 1).clamp_min(1) / count
        bins = torch.arange(count, device=x.device)[:, None]
        pixels = torch.arange(x.size(axis), device=x.device) - first
        inside = (pixels >= (bins * step).floor()) & (pixels < ((bins + 1) * step).ceil())
        lines = y.movedim(axis, -1).unsqueeze(-2)
        y = torch.where(inside[:, None, None], lines, -math.inf).amax(-1).movedim(-1, axis)
    return torch.where(y == -math.inf, 0, y)

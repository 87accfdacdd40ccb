"""ONNX's own ops for the layers of float32 networks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_ort._writing.direct import Entry, direct
from torch_ort._writing.graph import Type, needed
from torch_ort._writing.sizes import SizedGraph

aten = torch.ops.aten


def layer(*ops: Any) -> Callable[[Entry], Entry]:
    """Like `direct`, for float32 results that have elements."""

    def register(entry: Entry) -> Entry:
        @functools.wraps(entry)
        def checked(g: SizedGraph, result: Any, x: str, *arguments: Any) -> Any:
            first = result[0] if isinstance(result, list) else result
            kinds = first, g.types[x]
            if all(each.dtype == torch.float32 and 0 not in each.shape for each in kinds):
                return entry(g, first, x, *arguments)
            return None

        direct(*ops)(checked)
        return entry

    return register


def _real(g: SizedGraph, number: float) -> str:
    return g.constant(number, torch.float32)


def _are_static(*numbers: Any) -> bool:
    return not any(isinstance(each, sympy.Basic) for each in numbers)


def _per_axis(given: list[int], count: int) -> list[int]:
    return given * count if len(given) == 1 else given


@layer(aten.silu.default)
def _silu(g: SizedGraph, result: Type, x: str) -> Any:
    return g.add("Mul", x, g.add("Sigmoid", x))


@layer(aten.hardswish.default)
def _hardswish(g: SizedGraph, result: Type, x: str) -> Any:
    return g.add("HardSwish", x)


@layer(aten.hardsigmoid.default)
def _hardsigmoid(g: SizedGraph, result: Type, x: str) -> Any:
    return g.add("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@layer(aten.leaky_relu.default)
def _leaky_relu(g: SizedGraph, result: Type, x: str, slope: Any) -> Any:
    return g.add("LeakyRelu", x, alpha=float(slope)) if _are_static(slope) else None


@layer(aten.hardtanh.default, aten.clamp.default)
def _clip(g: SizedGraph, result: Type, x: str, low: Any, high: Any) -> Any:
    if None in (low, high) or not _are_static(low, high) or not low <= high:
        return None
    return g.add("Clip", x, _real(g, low), _real(g, high))


@layer(aten.mean.dim)
def _mean(g: SizedGraph, result: Type, x: str, dims: Any, keepdim: bool, dtype: Any) -> Any:
    shape = g.types[x].shape
    if not shape or not dims:
        return None
    axes = sorted(axis % len(shape) - len(shape) for axis in dims)
    count, is_innermost = math.prod(shape[axis] for axis in axes), axes[0] == -len(axes)
    # Longer ones are summed in float64, as runtime/ort/workarounds.cpp explains.
    is_short = sympy.sympify(count).is_Number and count < (32768 if is_innermost else 2048)
    is_pooling = is_innermost and len(axes) == len(shape) - 2 == 2
    if not is_short:
        # Only the rule gives NaN for no terms. A convolution has refused an image with none.
        has_pixels = any(node.op == "Conv" for node in needed(g.nodes, [x]))
        if not is_pooling or not has_pixels or free_unbacked_symbols(count):
            return None
        wide = g.add(
            "ReduceMean", g.cast(x, torch.float64), g.constant(axes), keepdims=int(keepdim)
        )
        return g.cast(wide, torch.float32)
    if is_pooling:
        return g.reshape(g.typed(g.add("GlobalAveragePool", x), _pooled(shape)), result.shape)
    return g.add("ReduceMean", x, g.constant(axes), keepdims=int(keepdim))


def _pooled(shape: tuple[Any, ...]) -> Type:
    return Type(torch.float32, (*shape[:2], sympy.S.One, sympy.S.One))


@layer(aten.avg_pool2d.default, aten.avg_pool3d.default)
def _average_pool(g: SizedGraph, result: Type, x: str, *window: Any) -> Any:
    kernel, stride, padding, ceil_mode, counts_padding, divisor = window
    if len(kernel) != result.rank - 2 or divisor or not _are_static(*kernel, *stride, *padding):
        return None
    stride, padding = (_per_axis(each, len(kernel)) for each in (stride or kernel, padding))
    may_drop_a_window = any(k < p + s for k, p, s in zip(kernel, padding, stride, strict=True))
    counts_padding = counts_padding and any(padding)
    if ceil_mode and (counts_padding or may_drop_a_window):
        return None
    return g.add(
        "AveragePool",
        x,
        kernel_shape=kernel,
        strides=stride,
        pads=padding * 2,
        ceil_mode=int(ceil_mode),
        count_include_pad=int(counts_padding),
    )


@layer(aten._adaptive_avg_pool2d.default)
def _adaptive_average_pool(g: SizedGraph, result: Type, x: str, _: Any) -> Any:
    ratios = [a / b for a, b in zip(g.types[x].shape[-2:], result.shape[-2:], strict=True)]
    if result.rank != 4 or not all(each.is_Integer for each in ratios):
        return None
    kernel = [*map(int, ratios)]
    return x if kernel == [1, 1] else g.add("AveragePool", x, kernel_shape=kernel, strides=kernel)


@layer(aten.convolution.default)
def _transposed_convolution(g: SizedGraph, result: Type, x: str, *arguments: Any) -> Any:
    weight, bias, stride, padding, dilation, transposed, extra, groups = arguments
    stride, padding, dilation, extra = (
        _per_axis(each, result.rank - 2) for each in (stride, padding, dilation, extra)
    )
    if not transposed:
        return None
    window = {"strides": stride, "dilations": dilation, "group": groups}
    if all(e < s for e, s in zip(extra, stride, strict=True)):
        operands = filter(None, (x, weight, bias))
        return g.add("ConvTranspose", *operands, pads=padding * 2, output_padding=extra, **window)
    # ONNX Runtime refuses so much output padding, so the whole result is padded and then cut.
    whole = g.add("ConvTranspose", x, weight, **window)
    padded = g.add("Pad", whole, g.constant([0] * (result.rank + 2) + extra))
    ends = [p + size for p, size in zip(padding, result.shape[2:], strict=True)]
    y = g.add("Slice", padded, *map(g.vector, (padding, ends, range(2, result.rank))))
    return g.add("Add", y, g.reshape(bias, [result.shape[1], *[1] * len(extra)])) if bias else y


def _antialiased(mode: str) -> Entry:
    def resize(
        g: SizedGraph, result: Type, x: str, _: Any, align_corners: bool, *scales: Any
    ) -> Any:
        if align_corners or any(scales):
            return None
        options = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
        return g.add("Resize", x, "", "", g.vector(result.shape), mode=mode, **options)

    return resize


layer(aten._upsample_bilinear2d_aa.default)(_antialiased("linear"))
layer(aten._upsample_bicubic2d_aa.default)(_antialiased("cubic"))


@layer(aten.native_group_norm.default)
def _group_norm(g: SizedGraph, result: Type, x: str, weight: Any, bias: Any, *sizes: Any) -> Any:
    """The form that runtimes know. GroupNormalization's own body loses digits to a large mean."""
    batch, channels, positions, groups, epsilon = sizes
    may_be_empty = any(map(free_unbacked_symbols, result.shape))
    if may_be_empty or all(size.is_Number for size in result.shape):
        grouped = g.reshape(x, [batch, groups, channels // groups * positions])
        shape = g.vector(result.shape)
    else:
        grouped, shape = g.add("Reshape", x, g.constant([0, groups, -1])), g.add("Shape", x)
    ones, zeros = (g.constant([n] * groups, torch.float32) for n in (1, 0))
    y = g.add("InstanceNormalization", grouped, ones, zeros, epsilon=float(epsilon))
    y = g.add("Reshape", y, shape, allowzero=int(may_be_empty))
    for op, operand in (("Mul", weight), ("Add", bias)):
        if operand is not None:
            y = g.add(op, y, g.reshape(operand, [channels, *[1] * (result.rank - 2)]))
    return [y]


def _above_lowest(g: SizedGraph, mask: str) -> str:
    """ONNX Runtime takes the lowest number for -inf, so that a row of it would give zeros."""
    kind, choice = g.types[mask], g.made_by("Where", mask)
    lowest = torch.tensor(torch.finfo(kind.dtype).min, dtype=kind.dtype, device="cpu")
    values = [g.constants.get(x) for x in (choice.inputs[1:] if choice else [mask])]
    if all(x is not None and not (x == lowest).any() for x in values):
        return mask
    is_lowest = g.add("Equal", mask, g.constant(lowest, None))
    higher = g.constant(lowest.nextafter(torch.zeros_like(lowest)), None)
    return g.typed(g.add("Where", is_lowest, higher, mask), kind)


@layer(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention(g: SizedGraph, result: Type, query: str, key: str, value: str, *rest: Any) -> Any:
    _, is_causal, mask, scale = rest
    if g.opset < 23 or not _are_static(scale) or (scale is not None and scale <= 0):
        return None
    options: dict[str, Any] = {} if scale is None else {"scale": float(scale)}
    if mask is None:
        return [g.add("Attention", query, key, value, is_causal=int(is_causal), **options)]
    mask = _above_lowest(g, mask)
    # The op broadcasts a mask over batches and heads only.
    lengths = result.shape[2], g.types[key].shape[2]
    mask = g.expand(mask, [*g.types[mask].shape[:-2], *lengths])
    return [g.add("Attention", query, key, value, mask, **options)]


@layer(aten.grid_sampler_2d.default)
def _grid_sample(g: SizedGraph, result: Type, x: str, grid: str, *options: Any) -> Any:
    interpolation, padding, align_corners = options
    if interpolation != 0 or padding == 2:
        return None
    mode = "linear" if g.opset >= 20 else "bilinear"
    outside = ("zeros", "border")[padding]
    return g.add(
        "GridSample", x, grid, mode=mode, padding_mode=outside, align_corners=int(align_corners)
    )

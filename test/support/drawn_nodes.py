"""Draws single ONNX nodes whose sizes and attributes are at the edges of what an op allows."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

LARGEST = 2**63 - 1
MS = "com.microsoft."
REALS = (torch.float32,)
NUMBERS = torch.float32, torch.float32, torch.float64, torch.int32, torch.int64
ANY = *NUMBERS, torch.uint8, torch.int8, torch.bool, torch.float16


class Drawn(NamedTuple):
    op: str
    inputs: list[Tensor | None]
    attributes: dict[str, Any]
    opset: int
    outputs: int
    tolerance: float


def node(
    op: str, *inputs: Any, opset: int = 21, outputs: int = 1, tolerance: float = 0, **how: Any
) -> Drawn:
    """Lists and numbers among the inputs become tensors. An attribute of None is left out."""
    tensors = [
        x if x is None or isinstance(x, Tensor) else torch.tensor(x) if x != [] else EMPTY
        for x in inputs
    ]
    while tensors[-1] is None:
        tensors.pop()
    given = {name: x for name, x in how.items() if x is not None and x != []}
    return Drawn(op, tensors, given, opset, outputs, tolerance)


EMPTY = torch.zeros(0, dtype=torch.int64)


class Dice(random.Random):
    def one(self, *choices: Any) -> Any:
        return self.choice(choices)

    def maybe(self, x: Any) -> Any:
        return self.one(x, None)

    def some(self, count: int, *choices: Any) -> list[Any]:
        return self.choices(choices, k=count)

    def size(self, least: int = 0) -> int:
        return max(self.one(0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 7), least)

    def shape(self, ranks: Sequence[int] = (0, 1, 2, 3, 4), least: int = 0) -> list[int]:
        return [self.size(least) for _ in range(self.choice(ranks))]

    def part_of(self, shape: Sequence[int]) -> list[int]:
        """A shape that broadcasts to this one."""
        return [self.one(size, size, 1) for size in shape[self.randint(0, len(shape)) :]]

    def axis(self, rank: int) -> int:
        return self.randrange(-rank, rank)

    def axes(self, rank: int, least: int = 0) -> list[int]:
        chosen = self.sample(range(rank), self.randint(min(least, rank), rank))
        return [self.one(axis, axis - rank) for axis in chosen]

    def integers(self, shape: Sequence[int], least: int, most: int) -> Tensor:
        values = [self.randint(least, most) for _ in range(math.prod(shape))]
        return torch.tensor(values, dtype=torch.int64).reshape(shape)

    def tensor(self, shape: Sequence[int], dtypes: Sequence[torch.dtype] = REALS) -> Tensor:
        """Floats are multiples of 1/4, so there are ties, zeros and halves."""
        dtype = self.choice(dtypes)
        x = self.integers(shape, 0 if dtype in (torch.uint8, torch.bool) else -12, 12)
        return (x / 4 if dtype.is_floating_point else x % 2 if dtype == torch.bool else x).to(dtype)

    def like(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return self.tensor(shape, [x.dtype])

    def bytes(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> Tensor:
        """Signed ones have 7 bits, since without VNNI ONNX Runtime's products of 8 saturate."""
        return self.integers(shape, *((0, 255) if dtype == torch.uint8 else (-64, 63))).to(dtype)

    def window(self, rank: int, dilates: bool = True) -> dict[str, Any]:
        how = {"kernel_shape": self.some(rank, 1, 2, 3, 4), "strides": self.some(rank, 1, 1, 2, 5)}
        if self.one(0, 0, 1):
            return how | {"auto_pad": self.one("VALID", "SAME_UPPER", "SAME_LOWER")}
        how["dilations"] = self.maybe(self.some(rank, 1, 2, 3)) if dilates else None
        return how | {"pads": self.maybe(self.some(2 * rank, 0, 0, 1, 1, 2, 3))}

    def image(self, rank: int, channels: int | None = None) -> list[int]:
        return [self.size(), channels or self.size(1), *self.some(rank, 1, 2, 3, 5, 6, 9)]


FAMILIES: dict[str, Callable[[Dice], Drawn]] = {}


def family(draw: Callable[[Dice], Drawn]) -> Callable[[Dice], Drawn]:
    FAMILIES[draw.__name__] = draw
    return draw


@family
def unary(d: Dice) -> Drawn:
    ops = "Abs Ceil Erf Exp Floor HardSwish Log Mish Neg Reciprocal Relu Round Sigmoid Sign Sqrt"
    op = d.choice(f"{ops} Softplus Softsign Tanh Atanh Acos IsNaN IsInf Gelu Selu".split())
    return node(op, d.tensor(d.shape(), NUMBERS))


@family
def activations(d: Dice) -> Drawn:
    x, alpha = d.tensor(d.shape()), d.one(None, 0.0, 1.0, -0.5, 2.0)
    return d.one(
        node(d.one("LeakyRelu", "Elu", "HardSigmoid", "ThresholdedRelu"), x, alpha=alpha),
        node("Celu", x, alpha=d.one(0.5, 2.0)),
        node("Shrink", x, lambd=d.one(0.0, 0.5), bias=alpha),
        node("PRelu", x, d.tensor(d.part_of(x.shape))),
    )


@family
def binary(d: Dice) -> Drawn:
    ops = "Add Sub Mul Div Mod Pow Min Max Sum Mean Equal Less GreaterOrEqual"
    op = d.choice(ops.split())
    shape = d.shape()
    a = d.tensor(d.part_of(shape), (*NUMBERS, torch.uint8, torch.int8))
    b = d.like(a, d.part_of(shape))
    if op in ("Div", "Mod") and not b.is_floating_point():
        b = torch.where(b == 0, 1, b)
    if op == "Pow":  # the results must fit the type
        b = d.integers(b.shape, -2 if a.is_floating_point() else 0, 3).to(d.choice(NUMBERS))
    return node(op, a, b, fmod=d.one(0, 1) if op == "Mod" else None)


@family
def clips(d: Dice) -> Drawn:
    x = d.tensor(d.shape(), ANY)
    if d.one(0, 1):
        bounds = None, 0.0, -1.0, 2.0, 3.4028234e38, -3.4028234e38
        return node("Clip", x, opset=10, min=d.choice(bounds), max=d.choice(bounds))
    return node("Clip", x, d.maybe(d.like(x, [])), d.maybe(d.like(x, [])))


@family
def casts(d: Dice) -> Drawn:
    x, to = d.tensor(d.shape(), ANY), d.one(1, 2, 3, 5, 6, 7, 9, 10, 11)
    return node("Cast", x.abs() if to == 2 and x.is_floating_point() else x, to=to)


@family
def reductions(d: Dice) -> Drawn:
    kinds = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
    op = "Reduce" + d.choice(kinds.split())
    is_real = op[6:] in ("LogSum", "LogSumExp", "Prod")
    x, keepdims = d.tensor(d.shape(), REALS if is_real else NUMBERS), d.one(0, 1, None)
    axes = d.maybe(d.axes(x.dim()))
    if d.one(0, 1):
        return node(op, x, opset=11, axes=axes, keepdims=keepdims)
    return node(op, x, axes, keepdims=keepdims, noop_with_empty_axes=d.one(0, 1))


@family
def along_an_axis(d: Dice) -> Drawn:
    x = d.tensor(d.shape((1, 2, 3, 4)))
    axis, flags = d.axis(x.dim()), d.some(2, 0, 1)
    rows = d.one("Softmax", "LogSoftmax", "Hardmax")
    k = d.one(0, min(1, x.size(axis)), x.size(axis))
    return d.one(
        node(rows, x, opset=d.one(11, 13), axis=d.maybe(axis)),
        node(
            d.one("ArgMax", "ArgMin"), x, axis=axis, keepdims=flags[0], select_last_index=flags[1]
        ),
        node("CumSum", x, d.one(axis, [axis]), exclusive=flags[0], reverse=flags[1]),
        node("TopK", x, [k], axis=axis, largest=flags[0], outputs=2),
        node("LpNormalization", x, axis=axis, p=d.one(1, 2)),
        node("Flatten", x, axis=d.one(axis, x.dim())),
    )


@family
def slices(d: Dice) -> Drawn:
    x = d.tensor(d.shape((1, 2, 3)), ANY)
    axes = d.axes(x.dim(), 1)
    bounds = 0, 1, -1, 2, -2, 3, 7, -7, 8, -8, 2**31 - 1, -(2**31), LARGEST, -LARGEST, -LARGEST - 1
    starts, ends = d.some(len(axes), *bounds), d.some(len(axes), *bounds)
    if d.one(0, 0, 1):
        return node("Slice", x, opset=9, starts=starts, ends=ends, axes=axes)
    steps = d.some(len(axes), 1, -1, -1, 2, -2, 9, -9, 2**31 - 1, LARGEST, -LARGEST)
    return node("Slice", x, starts, ends, d.one(axes, axes, None), d.one(steps, steps, None))


@family
def pads(d: Dice) -> Drawn:
    x, mode = d.tensor(d.shape((1, 2, 3)), ANY), d.one("constant", "edge", "reflect", "wrap")
    axes = d.maybe(d.axes(x.dim(), 1))
    sides = d.some(2 * len(axes or x.shape), 0, 0, 0, 1, 1, 2, 6, -1, -2)
    if axes is None and d.one(0, 1):
        return node("Pad", x, opset=10, pads=sides, mode=mode, value=d.maybe(1.5))
    return node("Pad", x, sides, d.maybe(d.like(x, d.one([], [1]))), axes, mode=mode)


@family
def reshapes(d: Dice) -> Drawn:
    x = d.tensor(d.shape(), ANY)
    shape = [d.one(size, size, size, 0, -1) for size in x.shape] + d.one([], [1])
    ones = [axis for axis in d.axes(x.dim()) if x.size(axis) == 1]
    bounds = None, 0, 1, -1, 9, -9, LARGEST
    return d.one(
        node("Reshape", x, d.one(shape, shape, [-1], []), allowzero=d.one(0, 1)),
        node("Squeeze", x, d.maybe(ones)),
        node("Unsqueeze", x, d.sample(range(-x.dim() - 2, x.dim() + 2), 2)),
        node("Transpose", x, perm=d.maybe(d.sample(range(x.dim()), x.dim()))),
        node("Expand", x, d.one([], [d.size()]) + [d.one(1, n, d.size()) for n in x.shape]),
        node("Tile", x, d.some(x.dim(), 0, 1, 1, 2)),
        node("Shape", x, start=d.choice(bounds), end=d.choice(bounds)),
        node("Size", x),
    )


@family
def pieces(d: Dice) -> Drawn:
    x = d.tensor(d.shape((1, 2, 3)), ANY)
    axis, count = d.axis(x.dim()), d.one(1, 2, 3)
    cut, shape = d.randint(0, x.size(axis)), list(x.shape)
    shape[axis] = d.size()
    other = d.like(x, d.one(shape, shape, shape, [0] * x.dim(), [*shape[:-1], 0]))
    return d.one(
        node("Split", x, [cut, x.size(axis) - cut], axis=axis, outputs=2),
        node("Split", x, axis=axis, outputs=count, num_outputs=count),
        node("Split", x, axis=axis, outputs=count, opset=d.one(9, 13)),
        node("Concat", *d.sample([x, other, x], count), axis=axis),
    )


@family
def makers(d: Dice) -> Drawn:
    x, dtype = d.tensor(d.shape((2, 2, 3)), NUMBERS), d.choice(NUMBERS)
    k = d.one(0, 1, -1, 9, -9, 2**40, -(2**40))
    start, limit, step = d.tensor([3], [dtype])
    index = d.integers(d.shape((0, 1, 2)), -5, 5)
    axis = d.axis(index.dim() + 1)
    return d.one(
        node("Trilu", x, d.maybe(k), upper=d.one(0, 1)),
        node("EyeLike", x, k=k),
        node("Range", start, limit, step),
        node("ConstantOfShape", d.shape()),
        node("OneHot", index, d.one(1, 3, [4]), d.tensor([2]), axis=axis, opset=d.one(9, 11)),
    )


@family
def gathers(d: Dice) -> Drawn:
    x = d.tensor(d.shape((1, 2, 3)), ANY)
    axis, depth = d.axis(x.dim()), d.randint(1, x.dim())

    def index(shape: Sequence[int], size: int) -> Tensor:
        return d.integers(shape, -size, max(size - 1, 0))

    shape, count = [d.randint(min(n, 1), n) for n in x.shape], d.shape((0, 1, 2))
    shape[axis] = d.size()
    places = index(shape, x.size(axis))
    batch = d.randint(0, depth - 1)
    points = torch.stack([index([*x.shape[:batch], *count], n) for n in x.shape[batch:depth]], -1)
    rows = torch.stack([index(count, n) for n in x.shape[:depth]], -1)
    how = {"reduction": d.one("add", "mul", "max", "min")}
    return d.one(
        node(
            "Gather", x, index(count, x.size(axis)).to(d.one(torch.int32, torch.int64)), axis=axis
        ),
        node("GatherElements", x, places, axis=axis),
        node("GatherND", x, points, batch_dims=batch),
        node("ScatterElements", x, places, d.like(x, shape), axis=axis, **how),
        node("ScatterND", x, rows, d.like(x, [*count, *x.shape[depth:]]), **how),
    )


@family
def selections(d: Dice) -> Drawn:
    x = d.tensor(d.shape((0, 1, 2, 3)))
    axis = d.maybe(d.axis(x.dim() or 1))
    boxes, count = d.size(), d.one(0, 1, 3, LARGEST)
    return d.one(
        node("NonZero", x),
        node("Compress", x, d.tensor([d.size()], [torch.bool]), axis=axis),
        node("Unique", x, axis=axis if x.numel() else None, sorted=d.one(0, 1), outputs=4),
        node("Where", d.tensor(d.part_of(x.shape), [torch.bool]), x, d.tensor(d.part_of(x.shape))),
        node(
            "NonMaxSuppression",
            *(d.tensor([2, boxes, 4]), torch.randn(2, d.size(), boxes), [count]),
            *([d.one(0.0, 0.3, 1.0)], d.maybe([0.0])),
        ),
    )


@family
def products(d: Dice) -> Drawn:
    m, k, n = d.size(), d.size(), d.size()
    batch, flags = d.shape((0, 1, 2)), d.some(2, 0, 1)
    a = d.tensor(d.one([k], [*d.part_of(batch), m, k]), NUMBERS)
    left, right = d.tensor([k, m] if flags[0] else [m, k]), d.tensor([n, k] if flags[1] else [k, n])
    how = {"alpha": d.one(None, 0.0, 2.0), "beta": d.one(None, 0.0, -1.0)}
    bias = d.maybe(d.tensor(d.part_of([m, n])))
    return d.one(
        node("MatMul", a, d.like(a, d.one([k], [*d.part_of(batch), k, n]))),
        node("Gemm", left, right, bias, transA=flags[0], transB=flags[1], **how),
        node("Einsum", d.tensor([2, m, k]), d.tensor([k, n]), equation="...ij,jk"),
    )


@family
def convolutions(d: Dice) -> Drawn:
    rank, group, inputs, outputs = d.one(1, 2, 2, 3), d.one(1, 1, 2), d.size(1), d.size(1)
    x, how = d.tensor(d.image(rank, group * inputs)), d.window(rank)
    weight = d.tensor([group * outputs, inputs, *how["kernel_shape"]])
    return node("Conv", x, weight, d.maybe(d.tensor([group * outputs])), group=group, **how)


@family
def transposed_convolutions(d: Dice) -> Drawn:
    rank, group, inputs, outputs = d.one(1, 1, 2), d.one(1, 1, 2), d.size(1), d.size(1)
    x, how = d.tensor(d.image(rank, group * inputs)), d.window(rank)
    weight = d.tensor([group * inputs, outputs, *how["kernel_shape"]])
    how["output_padding"] = d.maybe([d.randrange(stride) for stride in how["strides"]])
    if d.one(0, 0, 1):
        sizes = zip(x.shape[2:], how["strides"], strict=True)
        how["output_shape"] = [size * stride + d.one(-1, 0, 1, 2) for size, stride in sizes]
    bias = d.maybe(d.tensor([group * outputs]))
    return node("ConvTranspose", x, weight, bias, group=group, **how)


@family
def pools(d: Dice) -> Drawn:
    rank = d.one(1, 2, 2, 3)
    x, how = d.tensor(d.image(rank)), d.window(rank) | {"ceil_mode": d.one(0, 1)}
    return d.one(
        node("MaxPool", d.tensor(x.shape, (torch.float32, torch.uint8, torch.int8)), **how),
        node("MaxPool", x, outputs=2, storage_order=d.one(0, 1), **how),
        node("AveragePool", x, count_include_pad=d.one(0, 1), opset=d.one(11, 19), **how),
        node("AveragePool", x, count_include_pad=d.one(0, 1), opset=19, **how),
        node("LpPool", x, p=d.one(1, 2, 3), **how),
        node(d.one("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), x),
    )


@family
def resizes(d: Dice) -> Drawn:
    mode = d.one("nearest", "linear", "cubic")
    dtypes = REALS if mode == "cubic" else (torch.float32, torch.float32, torch.uint8, torch.int8)
    x = d.tensor(d.image(2), dtypes)
    scales = [1.0, 1.0, *d.some(2, 1.0, 1.0, 1.1, 0.5, 0.7, 1.5, 2.0, 3.0)]
    sizes = [*x.shape[:2], *(d.one(size, size, 1, 2, 4, 7) for size in x.shape[2:])]
    # An interpolated integer is truncated, so it may land a step away.
    how: dict[str, Any] = {"mode": mode, "tolerance": int(mode == "linear" and x.itemsize == 1)}
    if d.one(0, 0, 0, 1):
        op, opset = d.one(("Upsample", 9), ("Resize", 10))
        return node(op, x, scales, opset=opset, **how)
    transforms = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"
    transform = d.one(*transforms, "asymmetric", "tf_crop_and_resize")
    roi = [0.0, 0.0, *d.some(2, 0.0, 0.3, -0.3), 1.0, 1.0, *d.some(2, 1.0, 0.6, 1.4)]
    how["nearest_mode"] = d.one(None, "floor", "ceil", "round_prefer_ceil")
    # ONNX Runtime's antialiasing takes signed bytes for unsigned ones.
    how["antialias"] = d.one(0, 0, 1) if mode != "nearest" and x.dtype != torch.int8 else None
    how["exclude_outside"] = d.one(0, 1) if mode == "cubic" else None
    how["coordinate_transformation_mode"] = transform
    given = d.one((scales, None), (None, sizes))
    if transform == "tf_crop_and_resize":
        return node("Resize", x, roi, *given, extrapolation_value=7.0, **how)
    if given[0] is None and d.one(0, 1):
        policy = d.one("stretch", "not_larger", "not_smaller")
        how |= {"axes": [2, 3], "keep_aspect_ratio_policy": policy}
        given = None, sizes[2:]
    return node("Resize", x, None, *given, **how)


@family
def norms(d: Dice) -> Drawn:
    x = d.tensor(d.image(d.one(0, 1, 2)))
    weights, axis = d.tensor([4, x.size(1)]).abs(), d.axis(x.dim())
    scale = d.tensor(d.one(x.shape[axis:], d.part_of(x.shape[axis:])))
    elements = d.tensor([4, *x.shape[1:]]).abs()
    how = {"epsilon": 0.01}
    return d.one(
        node("BatchNormalization", x, *weights, opset=d.one(7, 9, 15), **how),
        node("BatchNormalization", x, *elements, opset=7, spatial=0, **how),
        node("InstanceNormalization", x, *weights[:2], **how),
        node("LayerNormalization", x, scale, d.maybe(scale), axis=axis, outputs=d.one(1, 3), **how),
        node("RMSNormalization", x, scale, axis=axis, opset=23, **how),
        node("LRN", d.tensor(d.image(2)), size=d.one(1, 3, 9), alpha=0.5),
    )


@family
def images(d: Dice) -> Drawn:
    x, block = d.tensor(d.image(2, 4)), d.one(1, 2)
    count, batch = d.size(), max(x.size(0), 1)
    boxes, owners = d.tensor([count, 4]) * 2.1 + 2, d.integers([count], 0, batch - 1)
    grid = d.tensor([x.size(0), d.size(), d.size(), 2]) * 0.47
    sampling = {"mode": d.one("linear", "nearest", "cubic"), "align_corners": d.one(0, 1)}
    bins = {"output_height": d.size(1), "output_width": 2, "sampling_ratio": d.one(0, 1, 2)}
    regions = torch.cat([owners[:, None].float(), boxes], 1)
    return d.one(
        node("DepthToSpace", x, blocksize=block, mode=d.one("DCR", "CRD")),
        node("SpaceToDepth", x, blocksize=block),
        node(
            "GridSample", x, grid, padding_mode=d.one("zeros", "border", "reflection"), **sampling
        ),
        node("RoiAlign", x, boxes, owners, mode=d.one("avg", "max"), opset=d.one(10, 16), **bins),
        node("MaxRoiPool", x, regions, pooled_shape=[d.size(1), 2], spatial_scale=d.one(1.0, 0.5)),
    )


@family
def recurrences(d: Dice) -> Drawn:
    op, gates = d.one(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction = d.one("forward", "reverse", "bidirectional")
    count, size = 1 + (direction[0] == "b"), d.size(1)
    least = 0 if op == "RNN" else 1  # ONNX Runtime aborts on an empty GRU or LSTM
    steps, batch = d.size(least), d.size(least)
    x = d.tensor([steps, batch, d.size(1)])
    w, r = (d.tensor([count, gates * size, n]) / 4 for n in (x.size(2), size))
    lengths = d.one(None, None, d.integers([batch], 0, steps).int())
    states = [d.maybe(d.tensor([count, batch, size])) for _ in range(1 + (op == "LSTM"))]
    how = {"direction": direction, "hidden_size": size, "outputs": 1 + len(states)}
    how["linear_before_reset"] = d.one(0, 1) if op == "GRU" else None
    bias = d.maybe(d.tensor([count, 2 * gates * size]))
    return node(op, x, w, r, bias, lengths, *states, **how)


@family
def signals(d: Dice) -> Drawn:
    x, length = d.tensor([d.size(), d.one(1, 4, 9, 20), d.one(1, 1, 2)]), d.one(1, 3, 4, 9)
    onesided, window = d.one(0, x.size(2) == 1), d.maybe(d.tensor([length]))
    edges = d.one(0.0, 300.0), d.one(2000.0, 4000.0)
    return d.one(
        node("DFT", x, d.maybe(length), inverse=d.one(0, not onesided), onesided=onesided),
        node("STFT", x[..., :1], d.one(1, 2, 30), window, length, onesided=onesided),
        node(d.one("HannWindow", "HammingWindow", "BlackmanWindow"), length + 1, periodic=onesided),
        node("MelWeightMatrix", d.size(1), d.one(8, 16, 50), 8000, *edges),
    )


@family
def quantizers(d: Dice) -> Drawn:
    x, dtype = d.tensor(d.shape((0, 1, 2, 3))), d.one(torch.uint8, torch.int8)
    axis = d.axis(x.dim() or 1)
    shape, block = d.one([], [1], list(x.shape[axis:][:1])), None
    if x.dim() and d.one(0, 0, 1):
        shape, block = list(x.shape), d.one(2, 3, 16)
        shape[axis] = -(-shape[axis] // block)
    factors = 2.0 ** d.integers(shape, -7, 0), d.maybe(d.bytes(shape, dtype))
    return d.one(
        node("QuantizeLinear", x, *factors, axis=axis, block_size=block),
        node("DequantizeLinear", d.bytes(x.shape, dtype), *factors, axis=axis, block_size=block),
        node("DynamicQuantizeLinear", d.one(x, x.abs(), x * 0), outputs=3, tolerance=1),
    )


@family
def integer_products(d: Dice) -> Drawn:
    # With no terms to add, ONNX Runtime leaves the result unwritten.
    m, k, n, dtype = d.size(), d.size(1), d.size(1), d.one(torch.uint8, torch.int8)
    a, b = d.bytes([*d.shape((0, 1)), m, k]), d.bytes([k, n], dtype)
    zeros, shape = d.bytes([]), d.one([], [n])
    scales, points = torch.full(shape, 0.02), d.bytes(shape, dtype)
    rank, group = d.one(1, 2), d.one(1, 2)
    x, how = d.bytes(d.image(rank, 2 * group)), d.window(rank) | {"group": group}
    weight, point = d.bytes([2 * group, 2, *how["kernel_shape"]], dtype), d.bytes([], dtype)
    output = {"tolerance": 1}  # a sum that is within rounding of a tie may land a step away
    blocks = d.bytes([n, 2, 8]), d.tensor([n, 2])
    return d.one(
        node("MatMulInteger", a, b, d.maybe(zeros), d.maybe(points)),
        node("QLinearMatMul", a, 0.1, zeros, b, scales, points, 0.7, zeros, **output),
        node("ConvInteger", x, weight, d.maybe(zeros), d.maybe(point), **how),
        node("QLinearConv", x, 0.1, zeros, weight, 0.02, point, 0.7, zeros, **output, **how),
        node(MS + "MatMulIntegerToFloat", a, b, 0.1, scales, zeros, points),
        node(MS + "MatMulNBits", d.tensor([m, 24]), *blocks, K=24, N=n, bits=4, block_size=16),
    )


@family
def quantized_ops(d: Dice) -> Drawn:
    x, zero = d.bytes(d.image(2)), d.bytes([])
    given, result = (x, 0.03, zero), (0.05, d.bytes([]))
    other = d.bytes(d.part_of(x.shape)), 0.02, d.bytes([])
    how = d.window(2, False) | {"ceil_mode": d.one(0, 1), "count_include_pad": d.one(0, 1)}
    drawn: Drawn = d.one(
        node(MS + d.one("QLinearAdd", "QLinearMul"), *given, *other, *result),
        node(MS + d.one("QLinearSigmoid", "QLinearLeakyRelu"), *given, *result),
        node(MS + "QLinearAveragePool", *given, *result, **how),
        node(MS + "QLinearGlobalAveragePool", *given, 0.05, zero),
        node(MS + "QLinearConcat", 0.05, zero, *given, x, 0.05, zero, axis=d.axis(4)),
    )
    return drawn._replace(tolerance=1)


@family
def former_ops(d: Dice) -> Drawn:
    x, how = d.tensor(d.image(2)), {"alpha": 0.5, "beta": d.one(-1.0, 2.0), "opset": d.one(7, 8)}
    flags = {"across_channels": d.one(0, 1), "normalize_variance": d.one(0, 1)}
    return d.one(
        node(d.one("Affine", "ScaledTanh", "ParametricSoftplus"), x, **how),
        node("Scale", x, scale=2.0, opset=7),
        node("ThresholdedRelu", x, alpha=0.5, opset=7),
        node("ImageScaler", x, scale=0.5, bias=d.tensor([x.size(1)]).tolist(), opset=7),
        node("Crop", x, border=d.some(4, 0, 1, 2), scale=d.maybe([1, 2]), opset=7),
        node("DynamicSlice", x, [1], [d.one(-1, LARGEST)], [d.axis(4)], opset=9),
        node("MeanVarianceNormalization", torch.randn(2, *x.shape[1:]), opset=7, **flags),
        node("Upsample", x, scales=[1.0, 1.0, 2.0, 1.5], mode=d.one("nearest", "linear"), opset=7),
    )

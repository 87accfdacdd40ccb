"""The arguments with which `tools/bench --ops` calls each row of the op table.

A key lists rows, and may end in a variant such as "(short rows)". Pointwise rows need no entry:
their arguments follow from their schemas. A backward row gets the arguments that autograd passes
to it for its forward row's case.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class Data:
    """Random operands. `matrix()` has side * side elements, and most others about as many."""

    def __init__(self, side: int) -> None:
        self.side = side
        self.count = side * side
        self.shape = [side, side]
        self.width = side // 8  # of an image

    def matrix(self) -> Tensor:
        return torch.randn(self.shape)

    def unit(self) -> Tensor:
        return torch.rand(self.shape) * 0.98 + 0.01

    def vector(self) -> Tensor:
        return torch.randn(self.side)

    def flat(self) -> Tensor:
        return torch.randn(self.count)

    def short_rows(self) -> Tensor:
        return torch.randn(self.count // 16, 16)

    def mask(self) -> Tensor:
        return self.matrix() > 0

    def integers(self, high: int = 1000) -> Tensor:
        return torch.randint(high, self.shape)

    def indices(self) -> Tensor:
        return self.integers(self.side)

    def rows(self) -> Tensor:
        return torch.randint(self.side, [self.side])

    def channels(self) -> Tensor:
        return torch.rand(16) + 0.5

    def image(self, axes: int = 2) -> Tensor:
        return torch.randn(4, 16, *self.sizes(axes))

    def sizes(self, axes: int = 2, factor: float = 1) -> list[int]:
        """Of an image."""
        sizes = [[self.width**2], [self.width] * 2, [4, self.width // 2, self.width // 2]]
        return [int(size * factor) for size in sizes[axes - 1]]

    def batch(self) -> Tensor:
        return torch.randn(16, self.side // 4, self.side // 4)

    def heads(self) -> Tensor:
        return torch.randn(2, 8, self.side // 4, 64)

    def bags(self) -> tuple[Tensor, Tensor, Tensor]:
        count = self.count // 16
        rows = torch.randint(count // 4, [count])
        return torch.randn(count // 4, 64), rows, torch.arange(0, count, 16)

    def bytes(self, *sizes: int) -> Tensor:
        return torch.randint(-100, 100, sizes, dtype=torch.int8)


Case = Callable[[Data], tuple[Any, ...]]
# A case may end in keyword arguments. The timer replaces these two by a device, and by an empty
# tensor on it.
DEVICE, OUT = {"device": None}, {"out": None}


def _pooled(d: Data, axes: int) -> tuple[Any, ...]:
    pool = aten.max_pool2d_with_indices if axes == 2 else aten.max_pool3d_with_indices
    return *pool(d.image(axes), [2] * axes), d.sizes(axes)


def _statistics(d: Data) -> tuple[Tensor, ...]:
    return d.image(), *(d.channels() for _ in range(4))


def _int4_product(d: Data) -> tuple[Any, ...]:
    packed = aten._convert_weight_to_int4pack_for_cpu(d.integers(16).int(), 2)
    return d.matrix()[:16].bfloat16(), packed, 32, torch.rand(d.side // 32, d.side, 2).bfloat16()


def _float8_product(d: Data) -> tuple[Any, ...]:
    a, b = (x.to(torch.float8_e4m3fn) for x in (d.matrix()[:16], d.matrix()))
    return a, b.T, torch.ones(()), torch.ones(()), None, None, torch.float32


def _groups(d: Data) -> tuple[Tensor, ...]:
    ends = torch.arange(1, 17, dtype=torch.int32) * (d.side // 4)
    return d.batch().flatten(0, 1), d.batch(), ends


def _convolution(d: Data, *weight: int, groups: int = 1) -> tuple[Any, ...]:
    window = [1, 1], [1, 1], [1, 1], False, [0, 0], groups
    return d.image(), torch.randn(weight), torch.randn(weight[0]), *window


def _grid(d: Data, axes: int) -> Tensor:
    return torch.rand(4, *d.sizes(axes), axes) * 2 - 1


def _resizings(axes: int) -> dict[str, Case]:
    nearest = f"upsample_nearest{axes}d _upsample_nearest_exact{axes}d"
    smooth = ["linear1d", "bilinear2d upsample_bicubic2d", "trilinear3d"][axes - 1]
    return {
        nearest: lambda d: (d.image(axes)[:2], d.sizes(axes, 2)),
        f"upsample_{smooth}": lambda d: (d.image(axes)[:1], d.sizes(axes, 2), False),
        f"reflection_pad{axes}d replication_pad{axes}d": lambda d: (d.image(axes), [1] * 2 * axes),
    }


def _poolings(axes: int) -> dict[str, Case]:
    window = [3] * axes, [2] * axes, [1] * axes
    return {
        f"max_pool{axes}d_with_indices avg_pool{axes}d": lambda d: (d.image(axes), *window),
        f"avg_pool{axes}d (tiles)": lambda d: (d.image(axes), [2] * axes),
        f"adaptive_max_pool{axes}d _adaptive_avg_pool{axes}d": lambda d: (
            d.image(axes),
            d.sizes(axes, 0.6),
        ),
        f"grid_sampler_{axes}d": lambda d: (d.image(axes), _grid(d, axes), 0, 0, False),
    }


_ANTIALIASED = "_upsample_bilinear2d_aa _upsample_bicubic2d_aa"
_SCANS = "cumsum cummax cummin logcumsumexp"
_ALONG = "argmax argmin max.dim min.dim"

CASES: dict[str, Case] = {
    # Pointwise rows whose schemas do not say enough
    "div.Tensor_mode": lambda d: (d.matrix(), d.unit(), {"rounding_mode": "floor"}),
    "div.Scalar_mode": lambda d: (d.matrix(), 0.3, {"rounding_mode": "trunc"}),
    "floor_divide remainder.Tensor (integers)": lambda d: (d.integers(), d.integers() + 1),
    "round.decimals": lambda d: (d.matrix(), {"decimals": 2}),
    "clamp hardtanh": lambda d: (d.matrix(), -0.5, 0.5),
    "clamp.Tensor": lambda d: (d.matrix(), -d.unit(), d.unit()),
    "where.self": lambda d: (d.mask(), d.matrix(), d.matrix()),
    "masked_fill.Scalar": lambda d: (d.matrix(), d.mask(), 0.5),
    "masked_fill.Tensor": lambda d: (d.matrix(), d.mask(), torch.ones(())),
    "bitwise_not": lambda d: (d.integers(),),
    "bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor bitwise_left_shift.Tensor "
    "bitwise_right_shift.Tensor __lshift__.Tensor __rshift__.Tensor": lambda d: (
        d.integers().int(),
        d.integers(16).int(),
    ),
    "__lshift__.Scalar __rshift__.Scalar": lambda d: (d.integers(), 3),
    "__rshift__.Scalar (bytes)": lambda d: (d.integers().byte(), 4),
    "logical_not": lambda d: (d.mask(),),
    "logical_and logical_or logical_xor": lambda d: (d.mask(), d.mask()),
    "ldexp.Tensor": lambda d: (d.matrix(), d.integers(16)),
    "acosh": lambda d: (d.unit() + 1,),
    "special_zeta": lambda d: (d.unit() + 1, d.unit()),
    "polygamma": lambda d: (2, d.unit()),
    "_prelu_kernel": lambda d: (d.matrix(), d.vector()[None]),
    "relu leaky_relu elu hardsigmoid hardswish hardshrink mish softshrink silu gelu softplus "
    "log_sigmoid_forward glu": lambda d: (d.matrix() * 2,),
    # Reductions
    "sum mean max min aminmax nansum trace linalg_vector_norm": lambda d: (d.matrix(),),
    "sum.dim_IntList mean.dim amax amin count_nonzero.dim_IntList var.correction std.correction "
    "var_mean.correction std_mean.correction": lambda d: (d.matrix(), [1]),
    "sum.dim_IntList amax var.correction (columns)": lambda d: (d.matrix(), [0]),
    "sum.dim_IntList amax (short rows)": lambda d: (d.short_rows(), [1]),
    "prod": lambda d: (1 + d.matrix() / d.side,),
    "prod.dim_int cumprod": lambda d: (1 + d.matrix() / d.side, 1),
    f"{_ALONG} {_SCANS} _safe_softmax": lambda d: (d.matrix(), 1),
    f"argmax {_SCANS} (columns)": lambda d: (d.matrix(), 0),
    "any all": lambda d: (d.mask(),),
    "any.dim all.dim": lambda d: (d.mask(), 1),
    "any.dims all.dims": lambda d: (d.mask(), [0]),
    "_softmax _log_softmax": lambda d: (d.matrix(), 1, False),
    "_softmax (short rows)": lambda d: (d.short_rows(), 1, False),
    "_softmax (columns)": lambda d: (d.matrix(), 0, False),
    "norm.ScalarOpt_dim": lambda d: (d.matrix(), 2, [1]),
    "norm.ScalarOpt_dim_dtype": lambda d: (d.matrix(), 1, [1], False, {"dtype": torch.float32}),
    "dist": lambda d: (d.matrix(), d.matrix()),
    "renorm": lambda d: (d.matrix(), 2, 0, 1),
    "_cdist_forward": lambda d: (d.batch()[0], d.batch()[0], 1, None),
    "_pdist_forward": lambda d: (d.batch()[0], 2),
    # Sorting and searching
    "sort median.dim nanmedian.dim mode": lambda d: (d.matrix(), 1),
    "sort median.dim (short rows)": lambda d: (d.short_rows(), 1),
    "sort.stable": lambda d: (d.matrix(), {"stable": True}),
    "topk kthvalue": lambda d: (d.matrix(), 8),
    "median nanmedian histc": lambda d: (d.flat(),),
    "searchsorted.Tensor": lambda d: (d.matrix().sort().values, d.matrix()),
    "searchsorted.Scalar": lambda d: (d.flat().sort().values, 0.5),
    "bucketize.Tensor": lambda d: (d.matrix(), d.vector().sort().values),
    "isin.Tensor_Tensor": lambda d: (d.indices(), d.rows()),
    "isin.Tensor_Scalar": lambda d: (d.indices(), 3),
    # Creation and copies
    "copy": lambda d: (d.matrix(), d.matrix()),
    "_to_copy": lambda d: (d.matrix(), {"dtype": torch.bfloat16}),
    "clone lift_fresh_copy zero zeros_like ones_like tril triu rand_like randn_like uniform "
    "normal_functional log_normal exponential cauchy": lambda d: (d.matrix(),),
    "clone (transposed)": lambda d: (d.matrix().T, {"memory_format": torch.contiguous_format}),
    "fill.Scalar full_like bernoulli.p geometric": lambda d: (d.matrix(), 0.5),
    "fill.Tensor": lambda d: (d.matrix(), torch.ones(())),
    "zeros ones rand randn": lambda d: (d.shape, DEVICE),
    "full": lambda d: (d.shape, 0.5, DEVICE),
    "new_zeros new_ones": lambda d: (d.vector(), d.shape),
    "new_full": lambda d: (d.vector(), d.shape, 0.5),
    "arange": lambda d: (d.count, DEVICE),
    "arange.start": lambda d: (1, d.count, DEVICE),
    "arange.start_step": lambda d: (1, d.count, 2, DEVICE),
    "arange.start_out": lambda d: (1, d.count, 1, OUT),
    "linspace.out logspace.out": lambda d: (0, 1, d.count, OUT),
    "eye.out": lambda d: (d.side, OUT),
    "eye.m_out": lambda d: (d.side, d.side, OUT),
    "channel_shuffle": lambda d: (d.image(), 4),
    "cat": lambda d: ([d.matrix(), d.matrix()], 1),
    "roll": lambda d: (d.matrix(), [3], [1]),
    "flip": lambda d: (d.matrix(), [1]),
    "slice_scatter": lambda d: (d.matrix(), d.matrix()[::2], 0, 0, d.side, 2),
    "select_scatter": lambda d: (d.matrix(), d.vector(), 0, 1),
    "diagonal_scatter": lambda d: (d.matrix(), d.vector()),
    "repeat": lambda d: (d.matrix(), [1, 2]),
    "constant_pad_nd": lambda d: (d.image(), [1] * 4),
    # Indexing
    "index_select": lambda d: (d.matrix(), 0, d.rows()),
    "index_select (columns)": lambda d: (d.matrix(), 1, d.rows()),
    "take": lambda d: (d.matrix(), d.integers(d.count)),
    "nonzero_static": lambda d: (d.mask(), {"size": d.count // 2}),
    "gather": lambda d: (d.matrix(), 1, d.indices()),
    "index.Tensor": lambda d: (d.matrix(), [d.indices(), d.indices()]),
    "index.Tensor (rows)": lambda d: (d.matrix(), [d.rows()]),
    "index.Tensor (mask)": lambda d: (d.matrix(), [d.mask()]),
    "scatter.src scatter_add": lambda d: (d.matrix(), 1, d.indices(), d.matrix()),
    "scatter_add (rows)": lambda d: (d.matrix(), 0, d.rows()[:, None].expand(d.shape), d.matrix()),
    "scatter.reduce": lambda d: (d.matrix(), 1, d.indices(), d.matrix(), {"reduce": "add"}),
    "scatter.value": lambda d: (d.matrix(), 1, d.indices(), 0.5),
    "scatter.value_reduce": lambda d: (d.matrix(), 1, d.indices(), 0.5, {"reduce": "add"}),
    "scatter_reduce.two": lambda d: (d.matrix(), 1, d.indices(), d.matrix(), "amax"),
    "scatter_reduce.two (means of rows)": lambda d: (
        *(d.matrix(), 0, d.rows()[:, None].expand(d.shape), d.matrix(), "mean"),
        {"include_self": False},
    ),
    "index_copy": lambda d: (d.matrix(), 0, torch.randperm(d.side), d.matrix()),
    "index_add": lambda d: (d.matrix(), 0, d.rows(), d.matrix()),
    "index_add (columns)": lambda d: (d.matrix(), 1, d.rows(), d.matrix()),
    "index_reduce": lambda d: (d.matrix(), 0, d.rows(), d.matrix(), "amax"),
    "index_fill.int_Scalar": lambda d: (d.matrix(), 0, d.rows(), 0.5),
    "index_fill.int_Tensor": lambda d: (d.matrix(), 1, d.rows(), torch.ones(())),
    "index_put": lambda d: (d.matrix(), [torch.randperm(d.side)], d.matrix()),
    "_index_put_impl": lambda d: (d.matrix(), [d.indices(), d.indices()], d.matrix(), True),
    "put": lambda d: (d.matrix(), d.integers(d.count), d.matrix(), True),
    "masked_scatter": lambda d: (d.matrix(), d.mask(), d.matrix()),
    "unfold_backward": lambda d: (torch.randn(d.side, d.side // 4 - 1, 8), d.shape, 1, 8, 4),
    "embedding": lambda d: (d.matrix(), d.rows()),
    "embedding_renorm": lambda d: (d.matrix(), d.rows(), 1, 2),
    "_embedding_bag _embedding_bag_forward_only": Data.bags,
    "_embedding_bag (weighted)": lambda d: (*d.bags(), False, 0, False, torch.rand(d.count // 16)),
    "_embedding_bag (maxima)": lambda d: (*d.bags(), False, 2),
    # Ops whose sizes depend on values, which have no rows
    "nonzero": lambda d: (d.mask(),),
    "masked_select": lambda d: (d.matrix(), d.mask()),
    "_unique2 unique_consecutive bincount": lambda d: (d.integers().flatten(),),
    "repeat_interleave.Tensor": lambda d: (d.integers(4).flatten(),),
    # Draws
    "bernoulli": lambda d: (d.unit(),),
    "bernoulli.Tensor normal.Tensor_Tensor": lambda d: (d.matrix(), d.unit()),
    "normal.Tensor_float": lambda d: (d.matrix(), 0.5),
    "normal.float_Tensor": lambda d: (0.5, d.unit()),
    "normal.float_float": lambda d: (0.5, 0.5, d.shape, DEVICE),
    "random.from randint_like.low_dtype": lambda d: (d.integers(), 3, 100),
    "randint_like.low_generator_dtype": lambda d: (d.integers(), 3, 100, {"generator": None}),
    "randint_like": lambda d: (d.integers(), 100),
    "randint_like.generator": lambda d: (d.integers(), 100, {"generator": None}),
    "randint": lambda d: (100, d.shape, DEVICE),
    "randint.generator": lambda d: (100, d.shape, {"generator": None, **DEVICE}),
    "randint.low": lambda d: (3, 100, d.shape, DEVICE),
    "randint.low_generator": lambda d: (3, 100, d.shape, {"generator": None, **DEVICE}),
    "multinomial": lambda d: (d.unit(), 8),
    "multinomial (with replacement)": lambda d: (d.unit(), d.side, True),
    "native_dropout": lambda d: (d.matrix(), 0.1, True),
    "rrelu_with_noise rrelu_with_noise_functional": lambda d: (
        d.matrix(),
        d.unit(),
        0.1,
        0.3,
        True,
    ),
    # Losses
    "nll_loss_forward": lambda d: (d.matrix(), d.rows(), None, 1, -100),
    "nll_loss2d_forward": lambda d: (d.image(), torch.randint(16, [4, *d.sizes()]), None, 1, -100),
    "mse_loss smooth_l1_loss huber_loss binary_cross_entropy": lambda d: (d.unit(), d.unit()),
    "multi_margin_loss": lambda d: (d.matrix(), d.rows()),
    # Products
    "mm": lambda d: (d.matrix(), d.matrix()),
    "addmm": lambda d: (d.vector(), d.matrix(), d.matrix()),
    "bmm": lambda d: (d.batch(), d.batch()),
    "baddbmm": lambda d: (d.batch(), d.batch(), d.batch()),
    "addbmm": lambda d: (d.batch()[0], d.batch(), d.batch()),
    "dot vdot": lambda d: (d.flat(), d.flat()),
    "addmv": lambda d: (d.vector(), d.matrix(), d.vector()),
    "addr": lambda d: (d.matrix(), d.vector(), d.vector()),
    "linalg_cross": lambda d: (torch.randn(d.count // 4, 3), torch.randn(d.count // 4, 3)),
    "_int_mm": lambda d: (d.bytes(*d.shape), d.bytes(*d.shape)),
    "_weight_int8pack_mm": lambda d: (d.matrix()[:16], d.bytes(*d.shape), d.vector()),
    "_weight_int4pack_mm_for_cpu": _int4_product,
    "_scaled_mm": _float8_product,
    "_grouped_mm": _groups,
    "_scaled_dot_product_flash_attention_for_cpu": lambda d: (d.heads(), d.heads(), d.heads()),
    "convolution": lambda d: _convolution(d, 32, 16, 3, 3),
    "convolution (depthwise)": lambda d: _convolution(d, 16, 1, 3, 3, groups=16),
    "im2col": lambda d: (d.image()[:1], [3, 3], [1, 1], [1, 1], [1, 1]),
    "col2im": lambda d: (torch.randn(1, 144, d.width**2), d.sizes(), [3, 3], *[[1, 1]] * 3),
    # Normalization
    "native_layer_norm": lambda d: (d.matrix(), [d.side], d.vector(), d.vector(), 1e-5),
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional": lambda d: (
        *_statistics(d),
        *(True, 0.1, 1e-5),
    ),
    "_native_batch_norm_legit.no_stats": lambda d: (*_statistics(d)[:3], True, 0.1, 1e-5),
    "_native_batch_norm_legit_no_training": lambda d: (*_statistics(d), 0.1, 1e-5),
    "native_group_norm": lambda d: (*_statistics(d)[:3], 4, 16, d.width**2, 4, 1e-5),
    "_weight_norm_interface": lambda d: (d.matrix(), d.vector()[:, None]),
    # Images
    **_poolings(2),
    **_poolings(3),
    "max_unpool2d": lambda d: _pooled(d, 2),
    "max_unpool3d": lambda d: (*_pooled(d, 3), [2] * 3, [0] * 3),
    **_resizings(1),
    **_resizings(2),
    **_resizings(3),
    f"{_ANTIALIASED} _upsample_lanczos2d_aa": lambda d: (d.image(), d.sizes(2, 0.6), False),
    f"{_ANTIALIASED} (bytes)": lambda d: ((d.image() * 40).abs().byte(), d.sizes(2, 0.6), False),
    "_upsample_inter_area2d": lambda d: (d.image(), d.sizes(2, 0.6)),
}


def _gradients(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def differentiate(*arguments: Tensor) -> Any:
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
        wanted = [x for x in leaves if x.requires_grad]
        return torch.autograd.grad(function(*leaves).sum(), wanted)

    return differentiate


def _lstm(x: Tensor, state: Tensor, *weights: Tensor) -> Tensor:
    return torch.lstm(x, [state, state], weights, True, 1, 0, True, False, False)[0]


def _lstm_operands(d: Data) -> tuple[Tensor, ...]:
    weights = [torch.randn(4 * d.width, d.width) / d.width for _ in range(2)]
    biases = [torch.randn(4 * d.width) for _ in range(2)]
    return torch.randn(d.side // 16, 32, d.width), torch.randn(1, 32, d.width), *weights, *biases


def _head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), target)


def _with_dropout(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, dropout_p=0.1)


def _three_heads(d: Data) -> tuple[Tensor, ...]:
    return d.heads(), d.heads(), d.heads()


# Rows that eager PyTorch reaches by another call. A gradient's time includes its forward pass.
INDIRECT: dict[str, tuple[Callable[..., Any], Case]] = {
    "linear": (F.linear, lambda d: (d.matrix(), d.matrix(), d.vector())),
    "head_loss": (
        _gradients(_head),
        lambda d: (torch.randn(d.side, 32), torch.randn(32 * d.side, 32) / 8, d.rows()),
    ),
    "recurrence": (_lstm, _lstm_operands),
    "recurrence_with_gates": (
        lambda x, *others: _lstm(x.detach().requires_grad_(), *others),
        _lstm_operands,
    ),
    "recurrence_backward": (_gradients(_lstm), _lstm_operands),
    "_scaled_dot_product_efficient_attention": (_with_dropout, _three_heads),
    "_scaled_dot_product_efficient_attention_backward": (_gradients(_with_dropout), _three_heads),
    "randperm.generator_out": (
        lambda x: torch.randperm(len(x), device=x.device),
        lambda d: (d.flat(),),
    ),
}

UNTIMED = {
    "PyTorch has no such op, so the quantized workloads time it": "quantized_linear "
    "dequantize_rows dequantize_by_table integer_convolution",
    "it only makes a view": "alias detach expand view _unsafe_view squeeze squeeze.dim "
    "squeeze.dims unsqueeze t transpose.int permute slice.Tensor select.int split.Tensor "
    "split_with_sizes unbind.int diagonal unfold conj_physical",
    "it writes one element or none": "empty.memory_format empty_like empty_strided "
    "empty_permuted new_empty_strided scalar_tensor",
    "PyTorch has no CPU kernel for it": "_convert_weight_to_int4pack _weight_int4pack_mm "
    "convolution_overrideable",
    "it stands for an op of Transformers, with the rule of _grouped_mm": "experts_mm "
    "experts_mm_backward",
    "only FX graphs use it, for the upsample ops at fractional scales": "resize",
    "only FX graphs use its rule, which is that of native_batch_norm": (
        "_batch_norm_with_update_functional"
    ),
}

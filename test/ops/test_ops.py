"""The rows of the op table, against the CPU."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_lowered_like_cpu, assert_raises_like_cpu, count
from torch.testing import assert_close


@pytest.fixture
def device(any_device):
    return any_device


FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 0.5, -2.5, -30.0]


def sample(dtype, *shape):
    if dtype.is_floating_point:
        x = torch.randn(shape) * 3
        x.view(-1)[torch.randperm(x.numel())[: len(SPECIAL)]] = torch.tensor(SPECIAL)
        return x.to(dtype)
    return torch.randint(-20, 20, shape).to(dtype)


def call_all(functions):
    return lambda *arguments: [function(*arguments) for function in functions]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.uint8], ids=str)
def test_unary(device, dtype):
    names = "neg abs sign reciprocal sqrt rsqrt exp log sin cos tanh floor ceil round isnan relu"
    functions = [getattr(torch, name) for name in (*names.split(), "sigmoid", "logical_not")]
    assert_lowered_like_cpu(device, call_all(functions), sample(dtype, 4, 8).t())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_activations(device, dtype):
    functions = [torch.erf, F.silu, F.gelu, lambda x: F.gelu(x, approximate="tanh")]
    functions += [lambda x, power=power: x.abs() ** power for power in (2, 3, 0.5, -0.5, -1, 1.7)]
    assert_lowered_like_cpu(device, call_all(functions), (torch.randn(5, 9) * 2).to(dtype))


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool], ids=str)
def test_binary(device, dtype):
    names = "add mul div maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor"
    functions = [getattr(torch, name) for name in names.split()]
    if not dtype.is_floating_point:
        functions += [torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor, lambda a, b: ~a]
    assert_lowered_like_cpu(device, call_all(functions), sample(dtype, 3, 16), sample(dtype, 16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *INTEGERS], ids=str)
def test_rounded_division(device, dtype):
    functions = [torch.floor_divide, torch.remainder, torch.fmod]
    functions += [lambda a, b, m=m: torch.div(a, b, rounding_mode=m) for m in ("floor", "trunc")]
    divisor = sample(dtype, 16)
    if not dtype.is_floating_point:
        divisor[divisor == 0] = 3
    assert_lowered_like_cpu(device, call_all(functions), sample(dtype, 12, 1), divisor)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts_by_any_count(device, dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.max, 0, 1, 77, limits.min // 3], dtype=dtype)
    shifts = call_all([torch.bitwise_left_shift, torch.bitwise_right_shift])
    assert_lowered_like_cpu(device, shifts, x[:, None], torch.arange(-2, 70).to(dtype))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (torch.int32, torch.float16),
        (torch.uint8, torch.int8),
        (torch.float16, torch.bfloat16),
        (torch.bool, torch.int64),
        (torch.float32, torch.float64),
    ],
    ids=str,
)
def test_type_promotion(device, left, right):
    def mix(a, b):
        return a + b, a * b[0], a * torch.tensor(3.0, dtype=torch.float64), a * 0.37, a + 2, a < b

    assert_lowered_like_cpu(device, mix, sample(left, 16), sample(right, 16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_special_functions_keep_their_digits(device, dtype):
    names = "tan sinh cosh asinh acosh atanh exp2 log2 log10 log1p expm1 trunc isposinf isneginf"
    functions = [getattr(torch, name) for name in names.split()]
    x = torch.tensor([*SPECIAL, 1e-20, -3e-5, 0.3, 1.001, 8, 50, 1e4, -1e12, 1e30]).to(dtype)
    rtol = 4 * torch.finfo(dtype).eps
    assert_lowered_like_cpu(device, call_all(functions), x, rtol=rtol, atol=0)


def test_special_functions_of_two_operands(device):
    functions = [torch.hypot, torch.logaddexp, torch.xlogy, torch.fmax, torch.fmin]
    x = torch.tensor([*SPECIAL, 1e30])
    assert_lowered_like_cpu(device, call_all(functions), x[:, None], x)


def test_logarithms_of_powers_are_whole(device):
    def logarithms(n):
        return n.exp2().log2(), (10.0 ** n[n.size(0) // 2 :][:10]).log10()

    assert_lowered_like_cpu(device, logarithms, torch.arange(-100.0, 100), rtol=0, atol=0)


def test_default_dtype_decides_promotion_of_integers(device):
    torch.set_default_dtype(torch.float64)
    try:
        assert_lowered_like_cpu(device, lambda x: (x / 3, x * 0.1), torch.arange(9), rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_large_integers_keep_their_digits(device):
    def compute(x):
        return x.sum(), x.amax(), x.clamp(min=7), x.relu(), x.fmod(1000), x // -1, x + (2**60 + 1)

    assert_lowered_like_cpu(
        device, compute, torch.tensor([2**62 + 1, 2**31 + 5, 3, -(2**61) - 7, 9])
    )
    assert_lowered_like_cpu(device, torch.amax, torch.tensor([5, 2**31 + 5, 7, 1, 2, 3, 4, 5]))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_lowest_integer_divided_by_minus_one_wraps(device, dtype):
    lowest = torch.iinfo(dtype).min
    x = torch.tensor([lowest], dtype=dtype).to(device)
    assert ((x // -1).item(), (x % -1).item()) == (lowest, 0)


def test_where_keeps_the_sign_of_zero(any_device):
    zeros = torch.tensor([-0.0, -0.0, 0.0])
    condition = torch.tensor([True, False, True])

    def choices(c, x):
        chosen = torch.where(c, x, x), x.masked_fill(c, -0.0), x.masked_fill(~c, 2), x.where(c, 2)
        return [1 / each for each in chosen]

    assert_lowered_like_cpu(any_device, choices, condition, zeros)


@pytest.mark.parametrize("dim", [None, 0, -1, (0, 2), (1, 2)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_reductions(device, dtype, dim):
    def reduce(x):
        results = [x.sum(dim), x.amax(dim), x.amin(dim, keepdim=True), x.any(dim), x.all(dim)]
        return [*results, x.mean(dim)] if dtype.is_floating_point else results

    assert_lowered_like_cpu(device, reduce, sample(dtype, 5, 6, 12))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32], ids=str)
def test_positions_of_extrema(device, dtype):
    def positions(x):
        return x.argmax(), x.argmin(0), x.t().argmax(1, keepdim=True), *x.max(1), *x.min(0), x.max()

    assert_lowered_like_cpu(device, positions, sample(dtype, 9, 70))


def randn(*shape):
    return torch.randn(shape)


def index(size, *shape):
    return torch.randint(size, shape)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


attend = F.scaled_dot_product_attention

CASES = {
    "alpha": lambda: (
        lambda a, b: (a.add(b, alpha=2.5), a.sub(b, alpha=-1), 1 - a),
        randn(7),
        randn(7),
    ),
    "ternary": lambda: (
        lambda a, b: (a.addcmul(b, b, value=2), a.addcdiv(a, b), a.lerp(b, 0.9), a.clamp(-1, 0.5)),
        randn(3, 4),
        randn(4),
    ),
    "masks": lambda: (lambda x: (x.masked_fill(x[0] > 0, -2), x.tril(), x.triu(-1)), randn(4, 5)),
    "empty": lambda: (
        lambda x: (x + 1, x.sum(0), x.sum(-1), x.mean(0), x.any(0), x.all()),
        randn(0, 3),
    ),
    "zero-dim": lambda: (
        lambda x: (x * 2, x.sum(0), x.argmax(0), x.softmax(0), x.cumsum(0)),
        randn(),
    ),
    "softmax": lambda: (lambda x: (x.softmax(0), x.softmax(1), x.log_softmax(-1)), randn(5, 6, 40)),
    "roll": lambda: (lambda x: (x.roll(5), x.roll((1, -7, 3), (0, -1, 1))), randn(2, 3, 4)),
    "weighted loss": lambda: (
        F.binary_cross_entropy,
        torch.rand(3, 4),
        torch.rand(3, 4),
        torch.rand(4),
    ),
    "spread": lambda: (
        lambda x: (
            x.var(),
            x.std((0, 2), correction=0),
            *torch.var_mean(x, 1, keepdim=True),
            *torch.std_mean(x, -1),
            x.prod(1),
            x[0, 0].dot(x[1, 1]),
        ),
        randn(2, 3, 4),
    ),
    "replication": lambda: (
        lambda x: (F.pad(x, (2, -1), "replicate"), F.pad(x, (0, 1, 5, 2), "replicate")),
        randn(2, 3, 4),
    ),
    "shrinking": lambda: (
        lambda x: (F.hardshrink(x), F.threshold(x, 0.1, 7), F.mish(x), x.frac()),
        randn(16),
    ),
    "fractional scale": lambda: (lambda x: F.interpolate(x, scale_factor=1.7), randn(2, 3, 5)),
    "flip": lambda: (lambda x: (x.flip(0), x.transpose(0, 2).flip(1, -1)), index(9, 2, 3, 4)),
    "masked_fill with a tensor": lambda: (lambda x: x.masked_fill(x > 0, x[0]), randn(8)),
    "cumsum": lambda: (lambda x: (x.cumsum(0), (x > 0).cumsum(1)), randn(4, 5)),
    "isin": lambda: (
        lambda x, y: (torch.isin(x, y), torch.isin(x, y[0])),
        index(5, 3, 4),
        index(5, 2),
    ),
    "cat": lambda: (
        lambda a, b: (torch.cat([a, b, a[:0]]), torch.stack([a, a * 2], 2)),
        randn(2, 3),
        index(5, 4, 3),
    ),
    "factories": lambda: (
        lambda x: (
            torch.arange(2, 11, 3, device=x.device),
            torch.arange(0, 1, 0.1, device=x.device),
            x.new_full((2, 3), 7),
            torch.ones_like(x, dtype=torch.bool),
            torch.zeros(3, device=x.device),
        ),
        randn(2),
    ),
    "embedding": lambda: (F.embedding, index(9, 2, 5), randn(9, 8)),
    "index_select": lambda: (lambda x, i: x.t().index_select(1, i), randn(6, 3), index(6, 4).int()),
    "gather": lambda: (
        lambda x, i: (x.gather(0, i), x.t().gather(1, i)),
        randn(6, 5),
        index(5, 4, 3),
    ),
    "index": lambda: (
        lambda x, i, j: (x[i], x[:, i, j], x[i, :, j], x[..., -1 - j], x[[0, 2]]),
        randn(4, 5, 6),
        index(4, 2, 1),
        index(6, 3),
    ),
    "matmul": lambda: (
        lambda a, b, c: (
            a @ b,
            a[0].t() @ a[1],
            c.addmm(a[0], b, beta=0.5, alpha=2),
            c.baddbmm(a, b.expand(2, 4, 5)),
        ),
        randn(2, 3, 4),
        randn(4, 5),
        randn(5),
    ),
    "beta-zero": lambda: (
        lambda a, c: c.addmm(a, a, beta=0),
        randn(3, 3),
        torch.full((3,), math.nan),
    ),
    "layer_norm": lambda: (
        lambda x, w: (*torch.native_layer_norm(x, (4, 6), w, w, 1e-5), F.layer_norm(x, (6,))),
        randn(3, 4, 6),
        randn(4, 6),
    ),
    "batch_norm": lambda: (
        lambda x, m: (
            F.batch_norm(x, m, m.abs(), m, m),
            F.batch_norm(channels_last(x), m, m.abs()),
        ),
        randn(2, 4, 3, 3),
        randn(4),
    ),
    "conv": lambda: (
        lambda x, w, b: (
            F.conv2d(x, w, b, 2, 1, groups=2),
            F.conv2d(channels_last(x), w, dilation=(2, 1), groups=2),
            F.conv1d(x[:, :2, 0], w[:, :, 0]),
        ),
        randn(2, 4, 7, 8),
        randn(6, 2, 3, 3),
        randn(6),
    ),
    "max_pool": lambda: (
        lambda x: (
            F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(channels_last(x), 2, 2, 1, ceil_mode=True, return_indices=True),
            F.max_pool2d(x[0], (2, 3), 1, 1, dilation=2, return_indices=True),
        ),
        sample(torch.float32, 2, 3, 5, 8),
    ),
    "attention": lambda: (
        lambda q, k, m: (
            attend(q, k, k, enable_gqa=True),
            attend(q[:, :2], k, k, is_causal=True, scale=0.3).contiguous(),
            attend(q[:, :2], k, k, m).contiguous(),
            attend(q[:, :2], k, k, m > -1).contiguous(),
        ),
        randn(2, 4, 5, 8),
        randn(2, 2, 7, 8),
        randn(2, 1, 5, 7),
    ),
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
@pytest.mark.parametrize("bounds", [(0, 7), (0, 0), (2, 5)])
def test_histc_takes_integers_as_a_gpu_does(device, dtype, bounds):
    x = torch.randint(9, (50,), dtype=dtype)
    assert_close(x.to(device).histc(8, *bounds).cpu(), x.double().histc(8, *bounds).to(dtype))
    assert count("fallbacks") == {}


@pytest.mark.parametrize("name", CASES)
def test_op(device, name):
    assert_lowered_like_cpu(device, *CASES[name]())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + x.t(),
        lambda x: x[0].add_(x),
        lambda x: x.long().mul_(x),
        lambda x: (x > 0) - (x > 0),
        lambda x: x @ x,
        lambda x: x @ x.t().double(),
        lambda x: torch.addmm(x, x, x.t()),
        lambda x: torch.cat([x, x.t()]),
        lambda x: x.long().mean(),
        lambda x: x.long().softmax(0),
        lambda x: x.sum(2),
        lambda x: x & x,
        lambda x: x.view(5),
        lambda x: x.clone().copy_(x.t()),
        lambda x: x[0].clone().copy_(x),
        lambda x: x.byte().fill_(300),
        lambda x: torch.where(x, x, x),
        lambda x: F.embedding(x, x),
        lambda x: F.layer_norm(x, (3,)),
        lambda x: F.conv2d(x[None, None], x[None, None].expand(1, 2, 3, 4)),
        lambda x: F.max_pool2d(x[None], 9),
    ],
)
def test_bad_arguments_raise_at_the_call_in_pytorchs_words(device, call):
    assert_raises_like_cpu(device, call, torch.ones(3, 4))


@pytest.mark.parametrize("call", [torch.add, torch.mm, torch.atan2, lambda a, b: torch.cat([b, a])])
def test_mixed_devices_raise_at_the_call(device, call):
    for other in ("cpu", "ort:3"):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            call(torch.ones(2, 2).to(device), torch.ones(2, 2, device=other))


@pytest.mark.parametrize("spatial", [2, 3])
@pytest.mark.parametrize(
    "layer",
    [
        lambda x: F.pad(x, (1, 2) * (x.dim() - 2), "reflect"),
        lambda x: F.pad(x, (1, 2) * (x.dim() - 2), "replicate"),
    ],
    ids=["reflect", "replicate"],
)
def test_channels_stay_last(device, layer, spatial):
    x = torch.randn(2, *[5] * spatial, 4).movedim(-1, 1)
    assert_lowered_like_cpu(device, layer, x)


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "scaled"])
@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("closed", [False, True], ids=["open", "with_last_offset"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_gradients_of_bags(device, mode, padding, closed, dtype):
    def gradients(weight, scales, indices, offsets):
        options = {"per_sample_weights": scales} if mode == "scaled" else {"mode": mode}
        options = {"mode": "sum", "padding_idx": padding, "include_last_offset": closed} | options
        loss = F.embedding_bag(indices, weight, offsets, **options).sin().sum()
        return torch.autograd.grad(loss, (weight, scales)[: 1 + (mode == "scaled")])

    indices = torch.tensor([4, 2, 4, 2, 0, 1, 1, 5], dtype=dtype)
    offsets = torch.tensor([0, 3, 3, 4, 8], dtype=dtype)  # two empty bags, and one of padding
    leaves = torch.randn(7, 3, requires_grad=True), torch.randn(8, requires_grad=True)
    assert_lowered_like_cpu(device, gradients, *leaves, indices, offsets)


def test_windows_are_summed_for_a_whole_batch(device):
    def overlap_add(window):
        return torch.ops.aten.unfold_backward(window.expand(1, 6, 8), (10, 18), 1, 8, 2)

    assert_lowered_like_cpu(device, overlap_add, torch.rand(8))


def test_the_inverse_of_a_batch_of_spectrograms(device):
    spectra, window = torch.randn(10, 5, 6, dtype=torch.complex64), torch.rand(8) + 1
    actual = torch.istft(spectra.to(device), 8, window=window.to(device))
    assert_close(actual.cpu(), torch.istft(spectra, 8, window=window))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_ldexp_with_whole_exponents(device, dtype):
    def forms(x, exponents):
        out = torch.ldexp(x, exponents, out=x.new_empty(0))
        return x.ldexp(exponents), out, x.clone().ldexp_(exponents), x.ldexp(exponents / 8)[:2]

    limits = torch.finfo(dtype)
    x = torch.tensor([1.5, -3, limits.tiny, limits.max, 0, math.inf], dtype=dtype)
    reach = round(math.log2(limits.max)) + 2
    assert_lowered_like_cpu(device, forms, x, torch.tensor([8, -8, reach, -reach, 5000, -5000]))


def test_ldexp_crosses_the_whole_range_of_float64(device):
    x = torch.tensor([1e308, 5e-324, 5e-324, 2.0**1023], dtype=torch.float64)
    exponents = torch.tensor([-5000, 5000, 2097, -2097])
    actual = x.to(device).ldexp(exponents.to(device))
    assert actual.tolist() == [0, math.inf, 2.0**1023, 5e-324]
    assert count("fallbacks") == {}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_remainder_rounds_a_number_to_the_tensors_type(device, dtype):
    def remainders(x):
        return x % 2.3, x.fmod(2.3), torch.tensor(77.7) % x, 77.7 % x

    assert_lowered_like_cpu(device, remainders, (torch.rand(50) * 60 + 1).to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8], ids=str)
def test_the_remainder_of_a_number(device, dtype):
    def remainders(x):
        return 7 % x, -7 % x, 7.5 % x, 7 % x[0]

    assert_lowered_like_cpu(device, remainders, torch.tensor([3, -3, 2, 9, -1], dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kernel", "dilation"), [((3, 1), 1), ((1, 7), 1), ((2, 1, 3), 1), ((3, 3), 2)], ids=str
)
def test_grouped_convolutions_that_onednn_gets_wrong(device, kernel, dilation, dtype):
    def results(x, weight):
        x, weight = x.requires_grad_(), weight.requires_grad_()
        y = getattr(F, f"conv{len(kernel)}d")(x, weight, dilation=dilation, groups=2)
        gradients = torch.autograd.grad(y, (x, weight), y.detach().sign())
        return [each.detach().cpu().to(dtype) for each in (y, *gradients)]

    x = torch.randint(-1, 2, (2, 30, *[14, 17, 4][: len(kernel)]))
    weight = torch.randint(-1, 2, (200, 15, *kernel))
    layout = torch.channels_last if len(kernel) == 2 else torch.channels_last_3d
    ours = (each.to(device, dtype, memory_format=layout) for each in (x, weight))
    assert_close(results(*ours), results(x.double(), weight.double()), rtol=0, atol=0)
    assert not count("fallbacks")


def test_bags_without_any_index(device):
    def bags(weight, indices, offsets):
        return [F.embedding_bag(indices, weight, offsets, mode=each) for each in ("sum", "max")]

    assert_lowered_like_cpu(device, bags, torch.ones(3, 2), torch.arange(0), torch.zeros(2).long())


def test_indices_from_torchscript(device):
    unit = torch.jit.CompilationUnit("def f(x):\n  x[x < 2] = 7.0\n  return x[x > 2]\n")
    assert_lowered_like_cpu(device, unit.f, torch.arange(4.0))


def test_racing_writes_raise_in_deterministic_mode(device):
    x, index = torch.ones(3, device=device), torch.zeros(2, dtype=torch.long, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="deterministic"):
            x.put(index, x[:2])
    finally:
        torch.use_deterministic_algorithms(False)

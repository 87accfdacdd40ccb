"""The CPU's interpreter, on shapes that strain its tiles and its threads."""

import itertools
import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import INDICES
from support import assert_lowered_like_cpu, count
from torch.testing import assert_close

DEVICE = torch.device("ort", INDICES["cpu"])


@pytest.fixture(params=[1, 2, 5], ids=["one_thread", "two_threads", "five_threads"], autouse=True)
def threads(request):
    earlier = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(earlier)


def small_integers(*shape):
    return torch.randint(-4, 5, shape).float()


# Rows are shorter and longer than a tile and than a thread's task, and divide neither.
@pytest.mark.parametrize("name", ["cpu", "standard"])
@pytest.mark.parametrize("shape", [(5, 3), (40, 3, 1025), (3, 70_001), (30_000, 1, 7)], ids=str)
def test_rows_and_broadcasts_across_tiles(shape, name):
    def compute(x, row, column):
        y = (x + row) * column
        return y, y.argmax(-1), y.argmin(-1), y.amax(-1), y.sum(-1), (y > 0) & (row < 2), y.amin()

    x = small_integers(*shape)
    x.view(-1)[torch.randint(x.numel(), (3,))] = math.nan
    operands = x, small_integers(shape[-1]), small_integers(*shape[:-1], 1)
    assert_lowered_like_cpu(torch.device("ort", INDICES[name]), compute, *operands, rtol=0, atol=0)


@pytest.mark.parametrize(
    "axes", [(0,), (1,), (3,), (0, 2), (1, 3), (0, 2, 3), (0, 1, 2, 3)], ids=str
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_reductions_of_several_passes_along_any_axes(axes, layout):
    def compute(x):
        shifted = x - x.amax(axes, keepdim=True)
        return shifted * shifted.amin(axes, keepdim=True), shifted.sum(axes), x.argmax(axes[0])

    x = small_integers(7, 35, 19, 67).contiguous(memory_format=layout)
    assert_lowered_like_cpu(DEVICE, compute, x, rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.int8, torch.float64], ids=str
)
def test_transposes_and_gathers(dtype):
    def compute(x, y, rows, columns):
        return x.T + y, x.T.contiguous(), x[rows] + 1, x[:, columns] - 1, y[::3, ::2] * 2

    x, y = small_integers(301, 135).to(dtype), small_integers(135, 301).to(dtype)
    indices = torch.randint(301, (500,)), torch.randint(135, (77,))
    assert_lowered_like_cpu(DEVICE, compute, x, y, *indices, rtol=0, atol=0)


def test_long_sums_do_not_gather_rounding_errors():
    x = torch.rand(3_000_000, 2) + 1
    for y in (x, x.T.contiguous().T):
        assert_close(y.to(DEVICE).sum(0).cpu().double(), x.double().sum(0), rtol=3e-7, atol=0)


def test_draws_the_numbers_of_the_standard_body():
    def draw(device):
        generator = torch.Generator(device).manual_seed(7)
        x, y = (
            torch.rand(shape, device=device, generator=generator) for shape in ((3, 7001), (9, 35))
        )
        return x.argmax(1).cpu(), x.cpu(), (y.T.contiguous() * 2).cpu()

    assert_close(draw(DEVICE), draw(torch.device("ort", INDICES["standard"])), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["cpu", "standard"])
def test_long_chains_and_values_that_leave_and_return(name):
    def compute(x, weight):
        early = x * 2
        for step in range(120):
            x = x * 0.99 + (early if step % 7 else F.softmax(x @ weight, 1))
        return early, x

    device = torch.device("ort", INDICES[name])
    assert_lowered_like_cpu(device, compute, torch.rand(4, 4), torch.rand(4, 4), rtol=1e-5, atol=0)


def test_swapping_in_place_reads_the_old_values():
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old * 2)
        return a, b

    assert_lowered_like_cpu(DEVICE, swap, torch.rand(200_000), torch.rand(200_000))
    assert count("library_calls") == 0


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.erf])
def test_own_functions_are_within_two_units_in_the_last_place(function):
    small = torch.logspace(-40, 0, 10_000)
    ends = torch.tensor([0, -0.0, math.inf, -math.inf, math.nan, 3e38, -3e38])
    x = torch.cat([torch.linspace(-110, 90, 400_001), torch.linspace(-5, 5, 400_001), small, ends])
    exact = function(x.double())
    exact[exact > torch.finfo().max] = math.inf
    actual = function(x.to(DEVICE)).cpu().double()
    assert_close(actual, exact, rtol=2 * torch.finfo().eps, atol=3e-45, equal_nan=True)


def test_the_logistic_function_is_right_to_its_ends():
    x = torch.cat([torch.linspace(-88.7, 30, 200_001), torch.tensor([math.inf, math.nan])])
    actual = torch.sigmoid(x.to(DEVICE)).cpu().double()
    tolerance = 2 * torch.finfo().eps
    assert_close(actual, torch.sigmoid(x.double()), rtol=tolerance, atol=3e-45, equal_nan=True)
    assert torch.sigmoid(torch.tensor([-89, -3e38, -math.inf]).to(DEVICE)).tolist() == [0] * 3


def silu_in_pieces(x, read):
    return x / read(1 + torch.exp(-x))


def gelu_in_pieces(x, read):
    return read(0.5 * x) * read(1 + read(torch.erf(read(x * math.sqrt(0.5)))))


ACTIVATIONS = {
    "silu": (F.silu, silu_in_pieces),
    "gelu": (F.gelu, gelu_in_pieces),
    "relu": (F.relu, lambda x, read: torch.where(read(x < 0), 0, x)),
    "relu6": (F.relu6, lambda x, read: read(x.clamp(min=0)).clamp(max=6)),
    "leaky": (F.leaky_relu, lambda x, read: torch.where(read(x > 0), x, read(x * 0.01))),
    "hardswish": (F.hardswish, lambda x, read: x * read(F.hardsigmoid(x))),
}


@pytest.mark.parametrize(("whole", "pieces"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_an_activation_of_a_sum_has_the_bits_of_its_pieces(whole, pieces):
    def read(x):
        return x.cpu().to(DEVICE)

    shapes = (70, 35), (35,), (70, 1)
    for left, right in itertools.product(shapes, repeat=2):
        a, b = torch.randn(left) * 4, torch.randn(right)
        a.view(-1)[:4] = torch.tensor([100, -100, math.inf, math.nan])
        ours = a.to(DEVICE), b.to(DEVICE)
        fused, apart = whole(torch.add(*ours)).cpu(), pieces(read(torch.add(*ours)), read).cpu()
        assert_close(fused, apart, rtol=0, atol=0, equal_nan=True)
        is_finite = (a + b).isfinite()
        assert_close(fused[is_finite], whole(a + b)[is_finite])
    assert count("library_calls") == 0


def test_a_formula_that_is_nearly_an_activation_is_not_taken_for_one():
    def compute(x, y):
        root = math.sqrt(0.5)
        return (
            y / (1 + torch.exp(-x)),
            x / (2 + torch.exp(-x)),
            0.5 * y * (1 + torch.erf(x * root)),
            0.5 * x * (1 + torch.erf(x * 2)),
            F.silu(x - y) + F.gelu(x + y) * (x + y),
            y * F.hardsigmoid(x),
            torch.where(x > 0, x, y * 0.1),
            torch.where(y > 0, x, x * 0.1),
            torch.where(x > 0, x, x * y),
            F.relu6(x * 9 + y) + (x * 9 + y),
        )

    assert_lowered_like_cpu(DEVICE, compute, torch.randn(9, 35), torch.randn(9, 35))


@pytest.mark.parametrize("bound", [(), (35,), (9, 1), (4, 1, 1), (4, 9, 35)], ids=str)
def test_a_clamp_takes_bounds_of_any_shape_and_value(bound):
    def compute(x, bias, low, high):
        return (x + bias).clamp(low, high), F.prelu(x - bias, low.view(-1)[:1])

    x, bias = torch.randn(4, 9, 35), torch.randn(35)
    x[0, 0, :3] = torch.tensor([math.inf, -math.inf, math.nan])
    for first in ((-0.5, 0.5), (1, -1), (math.nan, 1), (0, math.nan), (-math.inf, math.inf)):
        low, high = -torch.rand(bound), torch.rand(bound)
        low.view(-1)[0], high.view(-1)[0] = first
        assert_lowered_like_cpu(DEVICE, compute, x, bias, low, high, rtol=0, atol=0)


@pytest.mark.parametrize("outer", [operator.add, operator.sub, operator.mul])
@pytest.mark.parametrize("inner", [operator.add, operator.sub, operator.mul])
def test_two_ops_in_one_pass_round_as_they_do_apart(inner, outer):
    def compute(a, b, c):
        return outer(inner(a, b), c), outer(c, inner(b + 1, a))

    shapes = (7, 35), (35,), (7, 1)
    for chosen in itertools.product(shapes, repeat=3):
        assert_lowered_like_cpu(DEVICE, compute, *map(torch.randn, chosen), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_remainders_of_floats_are_exact(dtype):
    b = (torch.rand(5000, dtype=dtype) + 0.1) * torch.tensor([1, -1]).repeat(2500)
    whole = (b * torch.randint(-(2**20), 2**20, b.shape)).to(dtype)
    a = torch.stack([whole, whole.nextafter(b * 0), b * 0, b * 1e30, torch.randn_like(b)])
    a[4, 4000:4003] = torch.tensor([math.inf, math.nan, 5])
    actual = a.to(DEVICE).fmod(b.to(DEVICE)).cpu()
    expected = torch.from_numpy(np.fmod(a.numpy(), b.numpy()))
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual[:4].signbit(), a[:4].signbit())
    assert_lowered_like_cpu(DEVICE, lambda x: (x.fmod(math.inf), x.fmod(0)), b)


@pytest.mark.parametrize("bits", [30, 51, 53, 62])
def test_quotients_of_integers_are_exact(bits):
    def divide(a, b):
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(7), a >> 3

    b = torch.randint(1, 2 ** (bits // 2), (3000,)) * torch.tensor([1, -1]).repeat(1500)
    a = torch.randint(-(2**bits), 2**bits, b.shape) // b * b + torch.randint(-1, 2, b.shape)
    dtype = torch.int32 if bits < 31 else torch.int64
    assert_lowered_like_cpu(DEVICE, divide, a.to(dtype), b.to(dtype))


def test_powers_of_two():
    whole = torch.arange(-160.0, 135)
    assert_lowered_like_cpu(DEVICE, torch.exp2, whole, rtol=0, atol=0)
    x = torch.cat([torch.rand(5000) * 250 - 125, torch.tensor([math.inf, -math.inf, math.nan])])
    assert_lowered_like_cpu(DEVICE, torch.exp2, x, rtol=3e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.int8], ids=str)
@pytest.mark.parametrize("width", [15, 16, 47, 1500])
def test_gathers_of_near_and_far_elements(width, dtype):
    def gather(x, *indices):
        picked = [x.index_select(2, index) for index in indices]
        return *picked, x.flip(1, 2), x.flip(1).float() + 1, x.flip(2).float()[:, 1:] * 2

    steps = torch.arange(width)
    indices = steps // 3, steps * 2 % width, steps * 3 % width, (steps - 9).abs(), steps ^ 1 & 7
    x = torch.randint(-100, 100, (3, 40, width + 1)).to(dtype)
    assert_lowered_like_cpu(DEVICE, gather, x, *indices, rtol=0, atol=0)

"""The calls that the cpu executor makes itself. Small integers make every sum exact."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from conftest import INDICES
from support import assert_lowered_like_cpu, copy_to, count
from test_tiles import small_integers, threads  # noqa: F401
from torch.testing import assert_close

DEVICE = torch.device("ort", INDICES["cpu"])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 7), (7, 9)),
        ((1100, 40), (40, 300)),
        ((70, 1536), (1536, 131)),
        ((9, 30_000), (30_000, 17)),
        ((301, 150), (150, 49)),
        ((18, 2101), (2101, 276)),
        ((3, 1, 50, 33), (2, 33, 65)),
        ((3, 7, 20_000), (3, 20_000, 9)),
    ],
    ids=str,
)
def test_products_of_any_layout(left, right):
    a, b = small_integers(*left), small_integers(*right)
    for x in (a, a.mT.contiguous().mT):
        for y in (b, b.mT.contiguous().mT):
            assert_lowered_like_cpu(DEVICE, torch.matmul, x, y, rtol=0, atol=0)
    assert count("library_calls") == 4


# The input's shape, the weight's, and then stride, padding, dilation and groups.
CONVOLUTIONS = {
    "plain": ((2, 19, 23, 17), (70, 19, 3, 3), 1, 1, 1, 1),
    "stem": ((2, 3, 33, 31), (16, 3, 7, 7), 2, 3, 1, 1),
    "pointwise": ((2, 40, 9, 9), (300, 40, 1, 1), 1, 0, 1, 1),
    "pointwise with gaps": ((2, 8, 10, 9), (24, 8, 1, 1), (2, 3), (0, 2), 1, 1),
    "dilated and strided": ((1, 5, 20, 21), (6, 5, 3, 4), (2, 4), (5, 1), (3, 2), 1),
    "deep": ((2, 200, 3, 3), (130, 200, 3, 3), 1, 1, 1, 1),
    "grouped": ((2, 12, 9, 8), (18, 4, 3, 2), 2, 1, 1, 3),
    "groups of 2": ((2, 22, 7, 12), (22, 2, 3, 3), 1, 1, 1, 11),
    "groups of 4, strided": ((2, 36, 9, 21), (36, 4, 3, 2), (2, 3), (1, 4), (1, 2), 9),
    "groups of 8": ((3, 104, 14, 13), (104, 8, 3, 3), 2, 1, 1, 13),
    "groups of 8, in one axis": ((2, 24, 50), (24, 8, 5), 1, 2, 1, 3),
    "groups of 4, pointwise": ((2, 8, 5, 5), (8, 4, 1, 1), 1, 0, 1, 2),
    "groups of 3": ((2, 12, 6, 7), (12, 3, 3, 3), 1, 1, 1, 4),
    "few channels, not padded": ((2, 3, 20, 24), (40, 3, 4, 4), 4, 0, 1, 1),
    "few outputs": ((2, 21, 9, 11), (3, 21, 3, 3), 1, 1, 1, 1),
    "depthwise, 3 wide": ((2, 37, 9, 17), (37, 1, 3, 3), 1, (1, 2), 1, 37),
    "depthwise": ((3, 115, 14, 13), (115, 1, 5, 5), 2, 2, 1, 115),
    "depthwise, 5 wide": ((2, 51, 6, 16), (51, 1, 5, 5), 1, (2, 1), 1, 51),
    "depthwise, 5 wide in one axis": ((2, 35, 3), (35, 1, 5), 1, 13, 1, 35),
    "depthwise, 5 wide with gaps": ((1, 20, 9, 19), (20, 1, 5, 5), 1, 2, (1, 2), 20),
    "depthwise, in long lines": ((1, 99, 5, 39), (99, 1, 3, 7), 1, (1, 3), 1, 99),
    "depthwise, padded past its reach": ((2, 17, 6, 11), (17, 1, 2, 2), (1, 3), 5, (1, 3), 17),
    "depthwise, of one sound": ((1, 40, 1001), (40, 1, 5), 2, 2, 1, 40),
    "depthwise, in two long rows": ((1, 70, 2, 333), (70, 1, 3, 3), 1, 1, 1, 70),
    "groups of 4, of one sound": ((1, 24, 999), (24, 4, 7), 1, 6, 2, 6),
    "depthwise in one axis": ((2, 20, 700), (20, 1, 4), 1, 3, 2, 20),
    "in tiles, with odd sides": ((3, 67, 21, 17), (70, 67, 3, 3), 1, 1, 1, 1),
    "in tiles, unevenly padded": ((2, 48, 20, 30), (83, 48, 3, 3), 1, (0, 2), 1, 1),
    "in few tiles": ((1, 331, 14, 13), (339, 331, 3, 3), 1, 1, 1, 1),
    "7 by 7 pixels": ((1, 50, 14, 14), (400, 50, 3, 3), 2, 1, 1, 1),
    "one axis": ((2, 10, 100), (33, 10, 5), 3, 2, 1, 1),
    "three axes": ((1, 4, 6, 7, 5), (9, 4, 2, 3, 3), (1, 2, 1), 1, 1, 1),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_and_their_gradients(name, channels_last):
    image, kernel, *options = CONVOLUTIONS[name]
    convolve = getattr(F, f"conv{len(image) - 2}d")

    def compute(x, weight):
        y = convolve(x, weight, None, *options)
        results = y, *torch.autograd.grad(y, (x, weight), y.detach() % 3)
        # Only for images does the device promise the strides that the CPU gives.
        return [each if x.dim() == 4 else each.contiguous() for each in results]

    operands = small_integers(*image), small_integers(*kernel)
    if channels_last:
        operands = (x.movedim(1, -1).contiguous().movedim(-1, 1) for x in operands)
    assert_lowered_like_cpu(
        DEVICE, compute, *(x.requires_grad_() for x in operands), rtol=0, atol=0
    )
    assert count("library_calls") == 3


@pytest.mark.parametrize(("side", "outputs"), [(24, 64), (14, 330)])
def test_a_convolution_in_tiles_keeps_infinity_and_nan_in_their_windows(side, outputs):
    x, weight = small_integers(2, 64, side, side), small_integers(outputs, 64, 3, 3).abs() + 1
    x[0, 3, 5, 6], x[1, 9, -4, 1] = math.inf, math.nan
    assert_lowered_like_cpu(DEVICE, lambda *x: F.conv2d(*x) + 1, x, weight, rtol=0, atol=0)


@pytest.mark.parametrize("width", [2, 4, 8])
def test_infinity_and_nan_keep_to_their_group(width):
    x, weight = small_integers(2, 24, 9, 9), small_integers(24, width, 3, 3).abs() + 1
    x[0, 7, 5, 6], x[1, 16, 0, 1] = math.inf, math.nan
    convolve = functools.partial(F.conv2d, padding=1, groups=24 // width)
    assert_lowered_like_cpu(DEVICE, convolve, x, weight, rtol=0, atol=0)


def test_a_convolution_in_tiles_rounds_no_worse_than_a_sum_in_order():
    x, weight = torch.randn(2, 128, 28, 28), torch.randn(128, 128, 3, 3)
    exact = F.conv2d(x.double(), weight.double()) + 1
    ours = (F.conv2d(x.to(DEVICE), weight.to(DEVICE)) + 1).cpu()
    in_order = torch.ones_like(ours)
    for c, i, j in itertools.product(range(128), range(3), range(3)):
        in_order += x[:, None, c, i : i + 26, j : j + 26] * weight[:, c, i, j, None, None]
    assert (ours - exact).norm() <= (in_order - exact).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_are_rounded_once(dtype):
    def compute(x, weight, bias, image, filters):
        return (
            F.linear(x, weight, bias),
            F.linear(x[:1], weight, bias),
            x[:3] @ weight.T.contiguous(),
            weight.T @ weight,
            F.conv2d(image, filters, padding=1),
            F.conv2d(image, filters[:19, :1], groups=19),
        )

    shapes = (37, 1100), (45, 1100), (45,), (2, 19, 9, 9), (21, 19, 3, 3)
    operands = [small_integers(*shape) for shape in shapes]
    actual = compute(*(x.to(DEVICE, dtype) for x in operands))
    expected = [x.to(dtype) for x in compute(*operands)]
    assert_close([x.cpu() for x in actual], expected, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 3, 40])
@torch.no_grad()
def test_int8_weights_are_never_stored_wider(rows):
    x, stack = small_integers(rows, 530), small_integers(5, 300, 530).to(torch.int8)
    ours = stack.to(DEVICE)
    for _ in range(6):
        actual = x.to(DEVICE) @ ours[2].float().T
        assert_close(actual.cpu(), x @ stack[2].float().T, rtol=0, atol=0)
    assert count("kernel_bytes") + count("library_bytes") < 6 * 2 * stack[2].nbytes
    assert count("graphs_specialized") == 0


# Batch, heads of queries and of keys, queries, keys, and features.
@pytest.mark.parametrize(
    "sizes", [(2, 3, 3, 7, 5, 3), (1, 4, 2, 130, 130, 24), (1, 1, 1, 101, 1100, 40)], ids=str
)
@pytest.mark.parametrize("mask", ["none", "causal", "keys", "rows"])
def test_attention_and_its_gradients(sizes, mask):
    batch, heads, shared, queries, keys, features = sizes
    hidden = {"keys": torch.rand(batch, 1, 1, keys) < 0.3, "rows": torch.rand(queries, 1) < 0.3}

    def results(*operands):
        x = [each.requires_grad_() for each in operands]
        visible = (~hidden[mask]).to(x[0].device) if mask in hidden else None
        y = F.scaled_dot_product_attention(*x, visible, is_causal=mask == "causal", enable_gqa=True)
        return [each.float().cpu() for each in (y, *torch.autograd.grad(y.sin().sum(), x))]

    shapes = (queries, heads), (keys, shared), (keys, shared)
    operands = [torch.randn(batch, *shape, features).transpose(1, 2) for shape in shapes]
    actual = results(*(x.to(DEVICE) for x in operands))
    assert_close(actual, results(*(x.double() for x in operands)))
    assert (count("library_calls"), count("fallbacks")) == (2, {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_bags_are_summed_in_one_call(dtype):
    weight, rows = small_integers(37, 500).T.to(dtype), torch.randint(500, (3000,))
    starts = torch.randint(3001, (700,)).sort().values * (torch.arange(700) > 0)
    for table in (weight, weight.contiguous()):
        ours = copy_to(DEVICE, (rows, table, starts))
        actual = F.embedding_bag(*ours, mode="sum").cpu()
        assert_close(actual, F.embedding_bag(rows, table, starts, mode="sum"), rtol=0, atol=0)
    assert (count("library_calls"), count("fallbacks")) == (2, {})


def assert_exact_before_and_after_packing(layer, x, weight):
    ours = weight.to(DEVICE)
    for _ in range(6):
        assert_close(layer(x.to(DEVICE), ours).cpu(), layer(x, weight), rtol=0, atol=0)
    assert count("graphs_specialized") == 1


@pytest.mark.parametrize("axes", [1, 3])
@torch.no_grad()
def test_a_weight_is_packed_for_any_number_of_axes(axes):
    def layer(x, weight):
        for _ in range(torch.get_num_threads()):
            x = x + 1
        return getattr(F, f"conv{axes}d")(x, weight).relu()

    weight, x = small_integers(70, 130, *[2] * axes), small_integers(2, 130, *[5] * axes)
    assert_exact_before_and_after_packing(layer, x, weight)


@torch.no_grad()
def test_a_packed_weight_serves_every_size():
    def layer(x, weight):
        # Each case needs a graph of its own, since one that has thawed is slower to freeze again.
        for _ in range(torch.get_num_threads()):
            x = x + 1
        return F.max_pool2d(F.conv2d(x, weight, padding=1), 3, 2, 1, ceil_mode=True)

    weight = small_integers(140, 130, 3, 3)
    ours = weight.to(DEVICE)
    for side in (5, 5, 5, 5, 5, 5, 9, 12, 14, 30, 60):
        x = small_integers(2, 130, side, 6)
        assert_close(layer(x.to(DEVICE), ours).cpu(), layer(x, weight), rtol=0, atol=0)
    assert count("graphs_specialized") > 0


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize(("batch", "hidden"), [(1, 75), (23, 75), (2, 200), (9, 330)])
def test_recurrences_on_packed_sequences(kind, batch, hidden):
    """Threads divide the samples, the units, or both."""

    def results(model, x):
        lengths = torch.arange(batch) % 9 + 3
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        output, state = model(packed)
        loss = output.data.sin().mean() + state[-1].mean()
        return [each.cpu() for each in (loss, *torch.autograd.grad(loss, [x, *model.parameters()]))]

    model, x = kind(9, hidden, bidirectional=True), torch.randn(11, batch, 9, requires_grad=True)
    expected = results(model, x)
    assert_close(results(model.to(DEVICE), *copy_to(DEVICE, (x,))), expected)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("axis", [0, -1])
def test_the_gates_are_saved_and_may_come_back_in_any_layout(kind, axis):
    def rearranged(x):
        return x.movedim(axis, -1 - axis).contiguous().movedim(-1 - axis, axis) if x.dim() else x

    def gradients(model, x, pack=torch.detach):
        with torch.autograd.graph.saved_tensors_hooks(pack, torch.detach):
            loss = model(x)[0].sin().sum()
        return [each.cpu() for each in torch.autograd.grad(loss, [*model.parameters()])]

    model, x = kind(9, 20), torch.randn(5, 3, 9)
    expected = gradients(model, x)
    assert_close(gradients(model.to(DEVICE), x.to(DEVICE), rearranged), expected)
    weights = model.weight_ih_l0.numel() + model.weight_hh_l0.numel()
    assert count("library_flops") == 3 * 2 * 15 * weights


@torch.no_grad()
def test_only_the_smaller_weights_of_a_large_model_are_packed():
    def layers(x, weights):
        for _ in range(torch.get_num_threads()):
            x = x + 1
        return torch.cat([F.conv2d(x, weight).relu() for weight in weights], 1).cpu()

    x = small_integers(1, 512, 3, 3)
    weights = [small_integers(outputs, 512, 3, 3) for outputs in (1100, 512, 512)]
    ours, before = copy_to(DEVICE, weights), count("library_bytes")
    for _ in range(3):
        layers(x.to(DEVICE), ours)
    usual = count("library_bytes") - before
    for _ in range(3):
        assert_close(layers(x.to(DEVICE), ours), layers(x, weights), rtol=0, atol=0)
    packing = count("library_bytes") - before - 2 * usual
    assert round(packing / weights[1].nbytes) == 2  # one is read and written


@pytest.mark.parametrize("stored", [(1, 1), (1, 26), (26, 1)], ids=str)
@torch.no_grad()
def test_a_packed_weight_meets_an_expanded_image(stored):
    def layer(x, weight):
        y = F.conv2d(x.permute(0, 3, 1, 2).expand(2, 64, 26, 26), weight)
        for _ in range(torch.get_num_threads()):
            y = y - 1
        return y

    x, weight = small_integers(2, *stored, 64), small_integers(128, 64, 3, 3)
    assert_exact_before_and_after_packing(layer, x, weight)


@torch.no_grad()
def test_results_repeat_whichever_thread_takes_a_piece():
    def layers(x, wide, narrow):
        y = F.silu(F.conv2d(x, wide))
        return F.conv2d(y, narrow, padding=1, groups=200).softmax(1)

    operands = torch.randn(2, 150, 31, 29), torch.randn(200, 150, 1, 1), torch.randn(200, 1, 3, 3)
    ours = copy_to(DEVICE, operands)
    results = [layers(*ours).cpu() for _ in range(30)]
    assert_close(results[-1], layers(*operands), rtol=1e-3, atol=1e-5)
    # The first few are from before the weight is packed.
    assert all(torch.equal(each, results[-1]) for each in results[10:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(9, 1), (700, 23), (3, 5000), (1, 70_000)], ids=str)
def test_sorts_are_stable_whatever_the_spread_of_the_keys(shape, dtype):
    def sort(x):
        return x.sort(stable=True), x.T.sort(dim=0, stable=True, descending=True)

    spread = torch.randn(shape, dtype=torch.float64) * 1000
    close = 2**52 + torch.randint(50, shape)
    outliers = torch.where(torch.rand(shape) < 0.01, spread * 2**50, close)
    for x in (spread, spread.round(decimals=-3), close, outliers, spread * 0):
        assert_lowered_like_cpu(DEVICE, sort, x.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(5, 3, 2), (300, 1, 1), (70, 9, 130), (2, 400, 50)], ids=str)
@pytest.mark.parametrize("axis", range(3))
def test_scatters_of_rows_and_of_elements(shape, axis, dtype):
    def scatter(x, y, rows, order, each):
        spread = rows.view([-1 if i == axis else 1 for i in range(3)]).expand(y.shape)
        return (
            x.index_add(axis, rows, y),
            x.index_copy(axis, order, y),
            x.index_fill(axis, rows, 7),
            (x + 1).scatter_add_(axis, spread, y),
            x.scatter_add(axis, each[:2], y),
            x.scatter_reduce(axis, spread, y, "sum", include_self=False),
            x.gather(axis, spread),
        )

    x, y = (torch.randint(-9, 9, shape).to(dtype) for _ in range(2))
    count = shape[axis]
    indices = torch.randint(count, (count,)), torch.randperm(count), torch.randint(count, shape)
    assert_lowered_like_cpu(DEVICE, scatter, x, y.mT.contiguous().mT, *indices, rtol=0, atol=0)
    assert_lowered_like_cpu(DEVICE, scatter, x, y, *indices, rtol=0, atol=0)


@pytest.mark.parametrize("width", [5, 64, 150])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_weighted_bags(width, is_transposed):
    def bags(table, rows, offsets, factors):
        table = table.T.contiguous().T if is_transposed else table
        return F.embedding_bag(rows[::2], table, offsets, mode="sum", per_sample_weights=factors)

    offsets = torch.tensor([0, 0, 3, 40, 40, 99])
    operands = torch.randn(50, width), torch.randint(50, (200,)), offsets, torch.randn(100)
    assert_lowered_like_cpu(DEVICE, bags, *operands, rtol=1e-5, atol=1e-5)

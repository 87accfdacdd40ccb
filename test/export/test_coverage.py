"""What has no rule, and is written with ONNX's own ops."""

import functools

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support.exporting import assert_exported_like_eager, ops_in, run
from torch import nn
from torch.testing import assert_close

import torch_ort

ROWS = {0: {0: "rows"}}


def assign(x):
    y = x.clone()
    y[x > 0] = x[x > 0] * 2
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0] * 2,
        lambda x: x[x[:, 0] > 0].sum(0),
        lambda x: x[:, x[0] > 0].exp(),
        lambda x: (x > 0).nonzero(),
        lambda x: torch.where(x > 0),
        lambda x: x.masked_select(x[:1] > 0),
        lambda x: torch.arange((x > 0).sum().item()),
        lambda x: x * x.max().item(),
        lambda x: x.repeat_interleave((x > 0).sum(1), 0),
        assign,
    ],
)
def test_sizes_that_depend_on_values(path, function):
    examples = [(torch.randn(4, 3),), (torch.randn(7, 3),), (-torch.rand(2, 3),)]
    assert_exported_like_eager(path, function, examples, ROWS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("unique", [torch.unique, torch.unique_consecutive])
def test_unique_rows(path, unique, dtype):
    examples = [(torch.randint(-1, 1, (n, 2)).to(dtype),) for n in (9, 20, 1)]
    function = functools.partial(unique, return_inverse=True, return_counts=True, dim=0)
    assert_exported_like_eager(path, function, examples, ROWS)


def test_a_row_with_nan_is_unique(path):
    rows = torch.tensor([[1], [1], [torch.nan], [torch.nan]])
    assert_exported_like_eager(path, lambda x: x.unique(dim=0), [(rows,)])


def test_a_transposed_convolution_with_more_output_padding_than_stride(path):
    layer = nn.ConvTranspose2d(2, 4, 3, (1, 2), (1, 2), (2, 3), groups=2, dilation=4)
    examples = [(torch.randn(2, 2, h, w),) for h, w in [(4, 5), (7, 3)]]
    assert_exported_like_eager(path, layer, examples, {0: {2: "height", 3: "width"}})


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("channels", [3, 16])
def test_a_max_pool_after_a_relu_keeps_nan_and_infinity(path, channels, ceil_mode):
    x = torch.randn(2, channels, 12, 11)
    x.view(-1)[torch.randperm(x.numel())[:30]] = torch.tensor([torch.nan, torch.inf, 3e38] * 10)
    layers = nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=ceil_mode))
    assert_exported_like_eager(path, layers, [(x,)])
    assert ("AveragePool" in ops_in(path)) == (channels == 16)


def test_cond_runs_only_the_branch_that_it_takes(path):
    table, layer = torch.randn(4, 3), nn.Linear(3, 3)

    def function(x, index):
        inner = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))  # noqa: E731
        return torch.cond(
            index.max() < 4, lambda x: x + table[index], lambda x: inner(layer(x)), (x,)
        )

    torch_ort.export(function, (torch.randn(2, 3), torch.tensor([1])), path, ROWS)
    for x in (torch.full((5, 3), 9.0), torch.full((1, 3), -9.0)):
        y = layer(x).detach()
        assert_close(run(path, x, torch.tensor([2])), [x + table[2]])
        assert_close(run(path, x, torch.tensor([7])), [y.sin() if y.sum() > 0 else y.cos()])


def test_cond_on_a_size_with_results_of_two_shapes(path):
    def function(x):
        return torch.cond(x.size(0) > 3, lambda x: x.repeat(2, 1), lambda x: x + 1, (x,)).mean(0)

    torch_ort.export(function, torch.randn(4, 3), path, ROWS)
    large, small = torch.randn(6, 3), torch.randn(2, 3)
    assert_close(run(path, large) + run(path, small), [large.mean(0), small.mean(0) + 1])


def test_while_loop(path):
    def function(x, limit):
        scale = x.abs().mean() + 1
        return torch.while_loop(
            lambda i, y: i < limit, lambda i, y: (i + 1, y * scale + i), (0, x)
        )[1]

    torch_ort.export(function, (torch.randn(4, 3), torch.tensor(2)), path, ROWS)
    for limit in (0, 1, 4):
        expected = x = torch.randn(5, 3)
        for i in range(limit):
            expected = expected * (x.abs().mean() + 1) + i
        assert_close(run(path, x, torch.tensor(limit)), [expected])


def test_a_loop_draws_anew_only_inside(path):
    def function(x):
        before = torch.rand(50)
        step = lambda i, a, b: (i + 1, before - a, torch.rand(50) - b)  # noqa: E731
        return torch.while_loop(lambda i, a, b: i < 2, step, (torch.tensor(0), x, x.clone()))[1:]

    torch_ort.export(function, torch.zeros(50), path)
    same, different = run(path, torch.zeros(50))
    assert not same.any() and different.all()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2}),
        (nn.LSTM, {"batch_first": True, "bidirectional": True, "num_layers": 2, "bias": False}),
        (nn.GRU, {"batch_first": True}),
        (nn.GRU, {"bidirectional": True, "num_layers": 2}),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
    ],
)
def test_a_recurrent_layer_takes_any_length(path, kind, options):
    examples = [(torch.randn(a, b, 4),) for a, b in [(5, 3), (1, 9), (8, 1)]]
    assert_exported_like_eager(path, kind(4, 6, **options).eval(), examples, {0: {0: "a", 1: "b"}})
    assert ops_in(path).count(kind.__name__) == options.get("num_layers", 1)


@pytest.mark.parametrize(("dtype", "projection"), [(torch.float64, 0), (torch.float32, 2)])
def test_an_lstm_that_onnx_lacks_is_unrolled(path, dtype, projection):
    lstm = nn.LSTM(4, 6, num_layers=2, proj_size=projection).to(dtype).eval()
    assert_exported_like_eager(path, lstm, [(torch.randn(3, 2, 4, dtype=dtype),)])


@pytest.mark.parametrize("options", [{}, {"win_length": 11, "normalized": True, "center": False}])
def test_a_spectrogram(path, options):
    window = torch.hann_window(options.get("win_length", 16))

    def function(x):
        return torch.stft(x, 16, 4, window=window, return_complex=True, **options).abs() ** 2

    examples = [(torch.randn(b, n),) for b, n in [(2, 64), (1, 101)]]
    assert_exported_like_eager(
        path, function, examples, {0: {0: "b", 1: "n"}}, rtol=1e-4, atol=1e-4
    )


TURNS = torch.polar(torch.ones(5, 4), torch.randn(5, 4))


def pairs(x):
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.view_as_real(pairs(x) * torch.polar(x[..., :4], x[..., 4:])).flatten(-2),
        lambda x: torch.view_as_real(pairs(x) * TURNS[None]).flatten(-2),
        lambda x: (pairs(x).conj() / (TURNS + 2j) - x[..., :4]).imag,
        lambda x: (pairs(x) @ TURNS.mH).sum(1).angle(),
        lambda x: torch.fft.irfft(torch.fft.rfft(x) * 0.5j),
        lambda x: torch.fft.fft2(x).real,
    ],
)
def test_complex_arithmetic_between_real_tensors(path, function):
    examples = [(torch.randn(n, 5, 8),) for n in (2, 3)]
    assert_exported_like_eager(path, function, examples, ROWS, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("opset", [17, 23])
def test_random_ops_draw_anew_at_each_run(path, opset):
    def function(x):
        return torch.rand_like(x), torch.rand_like(x), x + torch.randn(x.shape)

    torch_ort.export(function, torch.zeros(4), path, ROWS, opset_version=opset, verify=True)
    a, b, normal = run(path, torch.zeros(20_000))
    moments = torch.stack([a.mean(), (a * b).mean(), normal.mean(), normal.std()])
    assert_close(moments, torch.tensor([0.5, 0.25, 0, 1]), rtol=0, atol=0.05)


def boxes(count):
    corners = torch.rand(count, 2) * 8
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * 6], 1)


@pytest.mark.parametrize("opset", [21, 23])
@pytest.mark.parametrize(("samples", "aligned"), [(2, False), (-1, True)])
def test_nms_and_roi_align(path, samples, aligned, opset):
    def function(image, regions, scores):
        kept = torchvision.ops.nms(regions, scores, 0.3)
        return kept, torchvision.ops.roi_align(
            image, [regions[kept]], (3, 2), 0.7, samples, aligned
        )

    examples = [(torch.randn(1, 2, 8, 8), boxes(n), torch.randn(n)) for n in (20, 7, 1)]
    axes = {1: {0: "boxes"}, 2: {0: "boxes"}}
    assert_exported_like_eager(path, function, examples, axes, opset, rtol=1e-4, atol=1e-5)


def test_batched_nms(path):
    def function(regions, scores, classes):
        sure = scores > 0
        return torchvision.ops.batched_nms(regions[sure], scores[sure], classes[sure], 0.3)

    examples = [(boxes(n), torch.randn(n), torch.randint(3, (n,))) for n in (20, 40)]
    examples.append((boxes(3), -torch.rand(3), torch.arange(3)))
    assert_exported_like_eager(path, function, examples, {i: {0: "boxes"} for i in range(3)})


def test_random_integers_and_slopes_cover_their_ranges(path):
    def function(x):
        slopes = -F.rrelu(x - 1, 0.25, 0.5, training=True)
        return torch.randint(-2, 3, x.shape), slopes, torch.normal(3.0, 2.0, x.shape)

    torch_ort.export(function, torch.zeros(20_000), path)
    integers, slopes, normal = run(path, torch.zeros(20_000))
    assert_close((integers + 2).bincount() / 20_000, torch.full((5,), 0.2), rtol=0, atol=0.02)
    moments = torch.stack([slopes.min(), slopes.max(), normal.mean(), normal.std()])
    assert_close(moments, torch.tensor([0.25, 0.5, 3, 2]), rtol=0.04, atol=0)


@pytest.mark.parametrize(
    "options",
    [{"scale_factor": (0.7, 1.3)}, {"size": (4, 13), "align_corners": True}, {"size": (4, 5)}],
)
def test_antialiased_resizing(path, options):
    function = functools.partial(F.interpolate, mode="bilinear", antialias=True, **options)
    assert_exported_like_eager(path, function, [(torch.randn(2, 3, 11, 9),)])


def test_a_log_determinant_whose_determinant_is_out_of_range(path):
    examples = [((torch.eye(5) * 4 + torch.rand(5, 5)) * scale,) for scale in (1e20, -1e-20, 0)]
    assert_exported_like_eager(path, torch.linalg.slogdet, examples)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_choices_keep_the_sign_of_zero(path, dtype):
    def function(x, mask):
        fills = x.masked_fill(~mask, 2), x.masked_fill(mask, -0.0), torch.where(mask, x, 2)
        return [1 / each for each in (*fills, torch.where(~mask, x, -x))]

    examples = [(torch.tensor([0.0, -0.0, 0.0, -0.0], dtype=dtype), torch.arange(4) < 2)]
    assert_exported_like_eager(path, function, examples)


@pytest.mark.parametrize("opset", [None, 23])
def test_attention_with_a_row_that_sees_nothing(path, opset):
    mask = torch.rand(2, 1, 5, 5) < 0.7
    mask[0, 0, 2] = False
    examples = [(*torch.randn(3, 2, 4, 5, 8), mask)]
    assert_exported_like_eager(path, F.scaled_dot_product_attention, examples, opset=opset)
    assert ("Attention" in ops_in(path)) == (opset == 23)


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_whose_heads_share_keys(path, is_causal):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)

    sizes = (2, 3, 5), (1, 1, 4), (3, 6, 2), (0, 2, 2)
    examples = [(torch.randn(b, 6, n, 8), *torch.randn(2, b, 2, m, 8)) for b, n, m in sizes]
    keys = {0: "batch", 2: "keys"}
    assert_exported_like_eager(path, attend, examples, {0: {0: "batch", 2: "n"}, 1: keys, 2: keys})


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_clamp_at_zero_keeps_the_sign_of_zero(path, dtype):
    def clamps(x, zeros):
        by_number = x.clamp(min=0), x.clamp(max=0), x.clamp_min(0), x.clamp(0, 6), x.clamp(-1, 0)
        return *by_number, F.relu6(x), x.clamp(zeros), x.clamp_max(zeros)

    x = torch.tensor([-0.0, 0.0, -2, 3, torch.inf, -torch.inf, torch.nan], dtype=dtype)
    inputs = x.repeat(5), torch.zeros(35, dtype=dtype)
    assert_exported_like_eager(path, clamps, [inputs])
    for result in run(path, *inputs):
        assert result[0::7].signbit().all() and not result[1::7].signbit().any()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32])
def test_bitwise_ops_with_a_number(path, dtype):
    def function(x):
        return x & 3, x | -8, x ^ True, torch.bitwise_and(261, x), x[0] | 4, x & x.size(0)

    examples = [(torch.arange(n).to(dtype),) for n in (7, 12)]
    assert_exported_like_eager(path, function, examples, {0: [0]})


@pytest.mark.parametrize("axes", [[0], [0, 2], [0, 2, 3]])
def test_group_norm_of_an_empty_batch(path, axes):
    examples = [(torch.randn(n, 4, 3, 5),) for n in (2, 0, 1)]
    assert_exported_like_eager(path, torch.nn.GroupNorm(2, 4), examples, {0: axes})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.linalg.matrix_exp(x), r"matrix_exp.*no rule.*\n.*float32\[3, 3\]\n"),
        (lambda x: x if x.sum() > 0 else -x, "depends on the values.*torch.cond"),
        (lambda x: torch.complex(x, x).tanh().real, r"tanh.*no formula in real numbers"),
    ],
)
def test_a_refusal_names_the_op_the_reason_and_the_line(path, function, message):
    with pytest.raises(NotImplementedError, match=message) as caught:
        torch_ort.export(function, torch.eye(3), path)
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(caught.value)


@pytest.mark.parametrize("kind", ["hann", "hamming", "blackman", "bartlett", "kaiser"])
def test_a_window_that_is_made_in_the_call(path, kind):
    def spectrum(x):
        window = getattr(torch, f"{kind}_window")(8)
        return torch.stft(x, 8, 2, window=window, return_complex=True).abs()

    examples = [(torch.randn(n),) for n in (20, 33)]
    assert_exported_like_eager(path, spectrum, examples, ROWS, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("opset", [None, 23])
@pytest.mark.parametrize("is_input", [False, True])
def test_a_row_of_the_lowest_number_attends_to_all_keys(path, is_input, opset):
    q, lowest = torch.randn(1, 2, 3, 4), torch.finfo(torch.float32).min
    mask = torch.tensor([[lowest] * 3, [0, lowest, 1], [-torch.inf] * 3])

    def attend(q, given=mask):
        return F.scaled_dot_product_attention(q, q, q, given)

    assert_exported_like_eager(path, attend, [(q, mask) if is_input else (q,)], opset=opset)
    assert ("Attention" in ops_in(path)) == (opset == 23)

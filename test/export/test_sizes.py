"""Dynamic sizes: arithmetic on them, and sizes of 1."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.exporting import assert_exported_like_eager, ops_in, run
from torch import nn

import torch_ort

ROWS = {0: {0: "rows"}}


def rows(*counts):
    return [(torch.randn(n, 3),) for n in counts]


def test_an_encoder_layer_from_a_batch_of_one(path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    examples = [(torch.randn(b, n, 16),) for b, n in [(1, 1), (3, 5), (1, 4), (2, 1)]]
    assert_exported_like_eager(path, layer, examples, {0: {0: "batch", 1: "length"}})
    assert "If" not in ops_in(path)


def test_bert_from_a_batch_of_one(path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    examples = [(torch.randint(50, (n, 6)),) for n in (1, 3)]
    assert_exported_like_eager(path, transformers.BertModel(config).eval(), examples, ROWS)


@pytest.mark.parametrize("first", [1, 4])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.size(0) == 1 else x + 1,
        lambda x: x - x.mean(0) if x.numel() > 3 else x,
        lambda x: x[:2].mean(0),
        lambda x: x[-2:].flatten(),
        lambda x: x[1:].sum(0) + x[:-1].sum(0),
    ],
)
def test_code_that_treats_one_apart_is_right_for_all_sizes(path, function, first):
    assert_exported_like_eager(path, function, rows(first, 1, 2, 5), ROWS)


def test_two_axes_that_are_one_together(path):
    def function(x):
        return -x if x.size(0) == 1 and x.size(1) == 1 else x + 1

    examples = [(torch.randn(shape),) for shape in [(2, 3), (1, 3), (4, 1), (1, 1)]]
    assert_exported_like_eager(path, function, examples, {0: {0: "rows", 1: "columns"}})


def test_a_rank_that_changes_at_one_is_refused_by_the_model(path):
    assert_exported_like_eager(path, lambda x: x.squeeze() + 1, rows(4, 2), ROWS)
    with pytest.raises(Exception, match=r"only for sizes with Ne\(rows, 1\)"):
        run(path, torch.ones(1, 3))
    with pytest.raises(ValueError, match="give an example with 2 or more"):
        torch_ort.export(lambda x: x.squeeze() + 1, torch.ones(1, 3), path, ROWS)


def test_a_repeated_branch_on_several_sizes_needs_no_if(path):
    def function(x, y):
        n, m = x.size(0), y.size(0)
        total = x.sum() if n >= 100 else y.sum()
        for skipped in 0, 0, max(n - 100, 0):
            total = total * 2 if n + skipped > m else total + x.sum()
        return total

    examples = [(torch.randn(n), torch.randn(m)) for n, m in [(3, 5), (0, 0), (1, 1), (0, 1)]]
    assert_exported_like_eager(path, function, examples, {0: {0: "n"}, 1: {0: "m"}})
    assert "If" not in ops_in(path)
    with pytest.raises(Exception, match="only for sizes with"):
        run(path, torch.ones(1), torch.ones(0))


def test_a_branch_on_equal_sizes_is_checked(path):
    def function(x, y):
        return x.sum() + y.sum() if len(x.shape) and x.size(0) == y.size(0) else x.sum()

    examples = [(torch.randn(n), torch.randn(n)) for n in (3, 5)]
    assert_exported_like_eager(path, function, examples, {0: {0: "a"}, 1: {0: "b"}})
    with pytest.raises(Exception, match="only for sizes with"):
        run(path, torch.ones(3), torch.ones(4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.size(0) ** -0.5,
        lambda x: x / math.sqrt(x.size(0)),
        lambda x: x.abs() ** (1 / x.size(0)),
        lambda x: x.clamp(max=x.size(0) / 10),
        lambda x: x.masked_fill(x > 0, x.size(0) * 0.5),
        lambda x: torch.full((2,), x.size(0) / 3) + torch.tensor(x.size(0) * 0.5),
        lambda x: x.long() * (x.size(0) / 4),
        lambda x: x[: x.size(0) // 2] + 1,
        lambda x: x[: math.ceil(x.size(0) * 0.3)],
        lambda x: F.pad(x, (0, 0, 0, -x.size(0) % 4)).view(-1, 4, 3),
        lambda x: x.unfold(0, 3, 2),
        lambda x: (x @ x.T).diagonal(1),
    ],
)
def test_arithmetic_on_a_dynamic_size(path, function):
    assert_exported_like_eager(path, function, rows(6, 4, 9, 16), ROWS)


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(3, stride=2, ceil_mode=True),
        nn.MaxPool2d(2, stride=2, padding=1, ceil_mode=True),
        nn.MaxPool2d(1, stride=3, ceil_mode=True),
        nn.AvgPool2d(3, stride=2, ceil_mode=True),
        nn.AvgPool2d(2, stride=2, padding=1, ceil_mode=True),
        nn.AdaptiveAvgPool2d(3),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=3),
        nn.Upsample(scale_factor=1.7, mode="bilinear"),
        nn.Upsample(size=(9, 13)),
        nn.Upsample(size=(9, 13), mode="bilinear"),
        nn.Upsample(scale_factor=2, mode="bicubic", align_corners=True),
    ],
    ids=str,
)
def test_images_of_odd_and_even_sizes(path, pool):
    examples = [(torch.randn(2, 3, h, w),) for h, w in [(8, 10), (9, 12), (14, 7)]]
    axes = {0: {2: "height", 3: "width"}}
    assert_exported_like_eager(path, pool, examples, axes, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "pool", [nn.MaxPool1d(4), nn.AvgPool1d(4), nn.AdaptiveAvgPool1d(1)], ids=str
)
def test_one_dimensional_pooling_leaves_its_length_dynamic(path, pool):
    examples = [(torch.randn(2, 3, n),) for n in (14, 19, 8, 5)]
    assert_exported_like_eager(path, pool, examples, {0: {2: "length"}})


def test_an_axis_that_the_code_fixes_is_refused_with_its_line(path):
    with pytest.raises(ValueError, match=r"'rows' cannot be dynamic.* 4 there, at .*test_sizes.py"):
        torch_ort.export(lambda x: x + torch.ones(4, 3), torch.ones(4, 3), path, ROWS)


def test_a_feature_map_may_shrink_to_one_pixel(path):
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 1, 2), nn.SiLU())
    ).eval()

    def function(x):
        y = model(x)
        return F.layer_norm(y.permute(0, 2, 3, 1), [4]) * 2, y.mean((2, 3)), y.flatten(2)

    examples = [(torch.randn(2, 2, h, w),) for h, w in [(16, 21), (3, 9), (10, 4), (4, 3)]]
    axes = {0: {2: "height", 3: "width"}}
    assert_exported_like_eager(path, function, examples, axes, rtol=1e-4, atol=1e-4)

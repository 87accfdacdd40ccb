"""Code that would tie a model to the example's sizes, if it were traced as PyTorch runs it."""

import math
import numbers
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.exporting import assert_exported_like_eager, run

import torch_ort

ROWS = {0: {0: "rows"}}
WEIGHT = torch.linspace(-1, 2, 24).view(6, 4).sin()

needs_call_bit = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="older bytecode does not say which globals are called"
)


def rows(*counts, columns=4):
    return [(torch.randn(n, columns),) for n in counts]


@pytest.mark.parametrize(
    "shape", [(1, 2, -1, 2), (2, -1), (4, -1), (2, 2, -1), (-1, 2), (2, -1, 1)]
)
@pytest.mark.parametrize("example", [8, 5])
def test_a_reshape_does_not_need_the_divisors_of_the_example(path, shape, example):
    def function(x):
        y = x.view(shape)
        return y.transpose(0, -1).flatten(1).sum(0), x.t().reshape(shape) * y.size(-1)

    assert_exported_like_eager(path, function, rows(example, 7, 4, 1), ROWS)


@pytest.mark.parametrize("columns", [3, 16])
@pytest.mark.parametrize("counts", [(5, 40, 1), (40, 5)])
def test_cdist_on_both_sides_of_25_rows(path, columns, counts):
    """Above 25 rows, PyTorch's own result is too rough to be the reference."""
    examples = rows(*counts, columns=columns)
    torch_ort.export(lambda x: torch.cdist(x, x), examples[0], path, ROWS)
    for (x,) in examples:
        torch.testing.assert_close(run(path, x), [(x[:, None] - x).norm(dim=-1)])


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (torch.linspace(-1, 1, n), torch.linspace(0, n - 1, steps=2 * n)),
        lambda n: (torch.linspace(0, 10, n, dtype=torch.int64), torch.logspace(0, 1, n, base=2)),
        lambda n: torch.linspace(WEIGHT.min(), WEIGHT.max(), n, dtype=torch.float64),
        lambda n: (torch.hann_window(n), torch.hamming_window(n, False, 0.6, beta=0.4)),
        lambda n: (torch.blackman_window(n, periodic=False), torch.bartlett_window(n)),
        lambda n: (torch.fft.fftfreq(n, 0.5), torch.fft.rfftfreq(n)),
        lambda n: (torch.tril_indices(n, 4, 1), torch.triu_indices(n, n, dtype=torch.int32)),
        lambda n: F.one_hot(torch.arange(n).flip(0), n),
        lambda n: torch.unravel_index(torch.arange(3 * n), (3, n)),
        lambda n: F.affine_grid(WEIGHT[None, :2, :3], [1, 1, n, 4], align_corners=False),
        lambda n: F.affine_grid(WEIGHT[None, :3], [1, 1, 2, 3, n], align_corners=True),
    ],
)
@pytest.mark.filterwarnings("ignore:Since version 1.3.0, affine_grid")
def test_a_tensor_is_made_at_a_dynamic_size(path, make):
    assert_exported_like_eager(path, lambda x: make(x.size(0)), rows(6, 7, 30, 2, 1), ROWS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.chunk(2), x.split([2, x.size(0) - 2]), x.split((x.size(0) + 1) // 2)),
        lambda x: x.tensor_split(3),
        lambda x: x[: divmod(x.size(0), 3)[0]],
        lambda x: torch.linalg.multi_dot([WEIGHT, x.T, x, WEIGHT[0]]),
        lambda x: (torch.kron(x, WEIGHT[0]), torch.vander(x[:, 0], 3)),
        lambda x: (x.take_along_dim(x[:, :1].argsort(0), 0), x.take_along_dim(x.argmax())),
        lambda x: (x @ x.T).fill_diagonal_(0),
        lambda x: (F.max_pool1d(x.T[None], x.size(0)), F.avg_pool2d(x[None], x.shape)),
        lambda x: F.adaptive_avg_pool1d(x.T, x.size(0) // 2),
        lambda x: torch.fft.rfft(x, dim=0).abs(),
        lambda x: torch.arange(0, 1 - 1e-6, 1 / x.size(0)),
    ],
)
def test_a_function_follows_a_dynamic_size(path, function):
    assert_exported_like_eager(path, function, rows(8, 7, 3, 30), ROWS, rtol=1e-4, atol=1e-4)


def train_and_test(x):
    count = int(len(x) * 0.7)
    assert isinstance(x.size(1), int) and type(len(x.shape)) is int and int("11", base=2) == 3
    return x[:count], x[count:], [x[int(len(x) * k)] for k in (0.25, 0.5)]


def checks_types(x):
    count, scale = int(len(x) * 0.7), float(len(x))
    is_plain = isinstance(count, int) and isinstance(scale, float)
    is_plain = is_plain and isinstance(count, numbers.Integral) and not isinstance(scale, int)
    return x[:count] / scale if is_plain else x


@needs_call_bit
@pytest.mark.parametrize(
    "function",
    [
        train_and_test,
        checks_types,
        lambda x: x * int(len(x) * 0.29 * 100) + int(len(x) * 0.1 + len(x) * 0.7),
        lambda x: x * len(x) * int.from_bytes(*(bytes([x.size(1)]), "big")),
        lambda x: x.topk(int(math.sqrt(x.size(0))), 0).values / float(x.size(0)),
        lambda x: F.interpolate(x.T[None], int(x.size(0) * 1.5), mode="linear"),
        lambda x: x.view(int(x.size(0)), 2, 2),
    ],
)
def test_int_float_and_len_follow_a_dynamic_size(path, function):
    code = function.__code__
    assert_exported_like_eager(path, function, rows(8, 10, 4, 31), ROWS)
    assert function.__code__ is code


@needs_call_bit
def test_a_branch_on_len_is_taken_by_the_model(path):
    def function(x):
        return x.new_zeros(4) if len(x) == 0 else x.mean(0)

    assert_exported_like_eager(path, function, rows(3, 0, 5), ROWS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.stack([x[i] for i in range(int(x.size(0) * 0.7))]),
        lambda x: x[torch.from_numpy(np.arange(int(x.size(0) * 0.7)))],
        lambda x: torch.stack([x[i] for i in range(len(x))]),
        lambda x: x * math.exp(-x.size(0) / 100),
    ],
)
def test_a_size_that_must_be_a_plain_number_is_refused_with_its_line(path, function):
    with pytest.raises(ValueError, match=r"cannot be dynamic.*, at .*test_size_free.py"):
        torch_ort.export(function, torch.randn(8, 4), path, ROWS)

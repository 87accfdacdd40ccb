"""Sorting, searching and scans, where NaN, ties and long axes matter."""

import math

import pytest
import torch
from support import assert_lowered_like_cpu, count


@pytest.fixture
def device(any_device):
    return any_device


def with_ties_and_nans(dtype, *shape):
    pool = torch.tensor([0.0, -0.0, 1, 1, 2, -3, math.inf, -math.inf, math.nan], dtype=dtype)
    pool[4] = torch.finfo(dtype).max
    return pool[torch.randint(len(pool), shape)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_nan_is_the_greatest_and_ties_keep_their_order(device, dtype):
    def order(x):
        return (
            x.sort(dim=1, stable=True),
            x.sort(dim=0, stable=True, descending=True),
            x.topk(5).values,
            x.topk(30, largest=False).values,
            x.kthvalue(37).values,
            x[:, :3].median(1).values,
            x.nanmedian(1).values,
        )

    assert_lowered_like_cpu(device, order, with_ties_and_nans(dtype, 6, 40))


def test_large_integers_sort_by_all_their_digits(device):
    x = torch.tensor([2**62 + 1, 2**31 + 5, 3, 2**62, -(2**61) - 7, 2**32 - 1, 9] * 3)
    assert_lowered_like_cpu(device, lambda x: (x.sort(stable=True), x.cummax(0), x.unique()), x)


def test_scans_with_nan_and_infinity(device):
    def scans(x):
        return x.cummax(1), x.cummin(1), x.logcumsumexp(1), x.clamp(-2, 2).cumprod(1)

    assert_lowered_like_cpu(device, scans, with_ties_and_nans(torch.float32, 20, 13))


def test_a_zero_wins_against_factors_that_would_overflow(device):
    x = torch.tensor([3.0, 0, *[1e30] * 40, math.inf, 2])
    assert_lowered_like_cpu(device, lambda x: x.cumprod(0), x)


def test_searching_with_nan(device):
    def search(sequence, x):
        sides = [torch.searchsorted(sequence, x, right=right) for right in (False, True)]
        return *sides, torch.isin(x, sequence), torch.isin(x, sequence[:9], invert=True)

    x = with_ties_and_nans(torch.float32, 100)
    assert_lowered_like_cpu(device, search, x.sort().values, x + 1)


@pytest.mark.parametrize("reduce", ["amax", "amin", "sum", "prod", "mean"])
def test_scatter_keeps_nan(device, reduce):
    def scatter(x, index, source):
        return [
            x.scatter_reduce(0, index, source, reduce, include_self=own) for own in (True, False)
        ]

    x, source = (with_ties_and_nans(torch.float32, 30).clamp(-9, 9) for _ in range(2))
    assert_lowered_like_cpu(device, scatter, x, torch.randint(30, (30,)), source)


@pytest.mark.parametrize("found", [0, 1, 7])
def test_sizes_that_depend_on_values(device, found):
    def select(x, mask):
        changed = x.clone()
        changed[mask] = x[mask] * 2
        return (
            mask.nonzero(),
            x.masked_select(mask),
            x[:, mask[0]],
            changed,
            x[mask].round().unique(return_inverse=True, return_counts=True),
            mask.unique_consecutive(return_counts=True),
            x.flatten().repeat_interleave(mask.flatten() * 2),
            torch.bincount(mask.flatten() * 3),
            torch.equal(x, changed),
        )

    mask = (torch.randperm(12) < found).view(3, 4)
    assert_lowered_like_cpu(device, select, torch.randn(3, 4), mask)


def test_assigning_a_number_under_a_mask_reads_nothing(device):
    x = torch.arange(6.0, device=device).view(2, 3)
    x[x > 3] = -1
    x[:, x[0] == 0] = 9
    assert count("graphs_run") == 0
    assert x.tolist() == [[9, 1, 2], [9, -1, -1]]
    assert count("fallbacks") == {}


@pytest.mark.parametrize("shape", [(70_001, 3), (3, 70_001)], ids=str)
def test_more_rows_or_columns_than_a_grid_has_blocks(device, shape):
    def compute(x):
        reductions = [(x.sum(dim), x.amax(dim), x.argmin(dim), x.softmax(dim)) for dim in (0, 1)]
        return reductions, x.t().contiguous(), x.t().log_softmax(1)

    # Sums of whole numbers are exact in any order.
    x = torch.randint(-8, 9, shape).double()
    assert_lowered_like_cpu(device, compute, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_of_pytorchs_kernels_in_any_layout(device, dtype):
    def compute(x):
        pooled = torch.nn.functional.adaptive_max_pool2d(x, 3, return_indices=True)
        return pooled, x.cummin(1), x.cummin(2).values * 2, x.kthvalue(2, 1).values, x.erfc()

    x = (torch.randperm(200) / 64).view(2, 4, 5, 5).to(dtype)
    for each in (x, x.contiguous(memory_format=torch.channels_last), x.mT):
        assert_lowered_like_cpu(device, compute, each)

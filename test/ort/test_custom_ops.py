"""The fused kernel of the cpu executor, against the standard ops that it stands for."""

import math

import pytest
import torch
import torch.nn.functional as F
from conftest import INDICES
from support import assert_lowered_like_cpu
from torch.testing import assert_close

import torch_ort

FUSED, STANDARD = (torch.device("ort", INDICES[name]) for name in ("cpu", "standard"))


# Rows are shorter and longer than a tile and than a thread's task, and divide neither.
@pytest.mark.parametrize("shape", [(5, 3), (40, 3, 1025), (3, 70_001), (30_000, 1, 7)], ids=str)
def test_rows_and_broadcasts_across_tiles(shape):
    def compute(x, row, column):
        y = (x + row) * column
        return y, y.argmax(-1), y.argmin(-1), y.amax(-1), y.sum(-1), (y > 0) & (row < 2), y.amin()

    x, row = (torch.randint(-4, 5, sizes).float() for sizes in (shape, shape[-1:]))
    x.view(-1)[torch.randint(x.numel(), (3,))] = math.nan
    column = torch.randint(-4, 5, (*shape[:-1], 1)).float()
    for device in (FUSED, STANDARD):
        assert_lowered_like_cpu(device, compute, x, row, column, rtol=0, atol=0)


def test_draws_the_numbers_of_the_standard_body():
    def draw(device):
        generator = torch.Generator(device).manual_seed(7)
        x = torch.rand(3, 70_001, device=device, generator=generator)
        return x.argmax(1).cpu(), x.cpu()

    assert_close(draw(FUSED), draw(STANDARD), rtol=0, atol=0)


def test_long_chains_and_values_that_leave_and_return():
    def compute(x, weight):
        early = x * 2
        for step in range(120):
            x = x * 0.99 + (early if step % 7 else F.softmax(x @ weight, 1))
        return early, x

    assert_lowered_like_cpu(FUSED, compute, torch.rand(4, 4), torch.rand(4, 4), rtol=1e-5, atol=0)


def test_swapping_in_place_reads_the_old_values():
    def swap(a, b, count):
        total = a + b
        a.copy_(b * count)
        b.copy_(total)
        count += 1
        return a, b, count, total * count

    assert_lowered_like_cpu(
        FUSED, swap, torch.rand(200_000), torch.rand(200_000), torch.tensor(3.0)
    )


def test_an_unknown_kind_of_ops_is_refused():
    with pytest.raises(ValueError, match="must be 'custom' or 'standard'"):
        torch_ort.set_device(5, "cpu", {"ops": "fast"})

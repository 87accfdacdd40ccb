"""The fused kernel of the cpu executor, against the standard ops that it stands for.

test/cpu/test_tiles.py has the cases that it shares with cpu-native.
"""

import pytest
import torch
from conftest import INDICES
from support import assert_lowered_like_cpu
from torch.testing import assert_close

import torch_ort

FUSED, STANDARD = (torch.device("ort", INDICES[name]) for name in ("cpu", "standard"))


def test_draws_the_numbers_of_the_standard_body():
    def draw(device):
        generator = torch.Generator(device).manual_seed(7)
        x = torch.rand(3, 70_001, device=device, generator=generator)
        return x.argmax(1).cpu(), x.cpu()

    assert_close(draw(FUSED), draw(STANDARD), rtol=0, atol=0)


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

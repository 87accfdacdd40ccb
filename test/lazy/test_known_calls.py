"""A call that is like an earlier one skips its checks. One that differs at all must not."""

import sys

import pytest
import torch
import torch.nn.functional as F
from support import assert_lowered_like_cpu, copy_to, count
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode


def test_results_follow_each_calls_layouts_and_dtypes(device):
    def sums(x):
        operands = x, x.T, x.double(), x.int(), x[:1], torch.tensor(2.0).double(), 2, 2.5
        return [a + b for _ in range(2) for a in operands[:5] for b in operands]

    assert_lowered_like_cpu(device, sums, torch.randn(4, 4))


def test_results_follow_the_default_dtype(device):
    x = torch.arange(4).to(device)
    assert (x / 2).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert (x / 2).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_number_is_checked_each_time(device):
    x = torch.zeros(4, dtype=torch.int8).to(device)
    for _ in range(2):
        x.fill_(5)
    with pytest.raises(RuntimeError, match="without overflow"):
        x.fill_(500)


def test_overlap_is_checked_each_time(device):
    x, y = torch.ones(5).to(device), torch.ones(5).to(device)
    for _ in range(2):
        x[1:].add_(y[:4])
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:4])


def test_devices_are_checked_each_time():
    x = torch.ones(4).to("ort:1")
    for _ in range(2):
        assert (x + x).device == x.device
    with pytest.raises(RuntimeError, match="at least two devices"):
        x + torch.ones(4).to("ort:2")
    for index in (1, 2):
        with torch.ort.device(index):
            assert torch.arange(3, device="ort").device.index == index


def test_running_statistics_are_written_each_time(device):
    def thrice(x, mean, variance):
        return [F.batch_norm(x, mean, variance, training=True) for _ in range(3)], mean, variance

    assert_lowered_like_cpu(device, thrice, torch.randn(6, 3), torch.zeros(3), torch.ones(3))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("shape", [(5, 8), (2, 5, 8), (8,), (0, 8)], ids=str)
def test_linear_without_gradients(device, mode, shape):
    x, weight, bias = torch.randn(shape), torch.randn(6, 8), torch.randn(6)
    with mode():
        assert_lowered_like_cpu(device, F.linear, x, weight, bias)
        assert_lowered_like_cpu(device, F.linear, x.transpose(0, x.dim() // 3), weight)
        torch.compiler.reset()
        compiled = torch.compile(F.linear, backend="ort")(*copy_to(device, (x, weight, bias)))
        assert_close(compiled.cpu(), F.linear(x, weight, bias))


def test_linear_is_one_op_unless_a_mode_is_watching(device):
    x, weight, bias = copy_to(device, (torch.randn(2, 5, 8), torch.randn(6, 8), torch.randn(6)))
    F.linear(x.transpose(0, 1), weight, bias)
    assert count("ops_recorded") == 1
    with FlopCounterMode(display=False) as counter:
        F.linear(x, weight, bias)
    assert counter.get_total_flops() == 2 * 10 * 8 * 6


def test_a_call_leaves_the_counts_of_references_as_they_were(device):
    x, weight = torch.ones(2, 2, device=device), torch.ones(2, 2, device=device)
    counts = sys.getrefcount(x), x._use_count(), weight._use_count()
    for _ in range(3):
        torch.nn.functional.linear(x.neg() * 2 + x, weight).addcmul_(x, x)
        assert x.mul_(weight) is x
        with pytest.raises(RuntimeError):
            x.add_(weight, alpha=1j)
    assert (sys.getrefcount(x), x._use_count(), weight._use_count()) == counts
    assert x.sum().item() == 4

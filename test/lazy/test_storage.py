"""Aliasing, copies and the other things that tensors do besides computing."""

import pytest
import torch
from support import assert_lowered_like_cpu, count
from torch.testing import assert_close


def test_views_record_nothing(device):
    x = torch.rand(4, 6).to(device)
    view = x.t()[1:, ::2].unsqueeze(0).expand(3, -1, -1)
    assert (view.stride(), view.storage_offset()) == ((0, 1, 12), 1)
    assert view.data_ptr() == x.data_ptr() + 4
    assert count("ops_recorded") == 0


def test_data_pointers_are_distinct_and_stable(device):
    x = torch.ones(100).to(device)
    y = x + 1
    before = y.data_ptr()
    y.add_(1).cpu()
    assert y.data_ptr() == before
    assert abs(x.data_ptr() - y.data_ptr()) >= x.nbytes


def test_a_write_does_not_reach_earlier_readers(device):
    def program(x):
        before, twin = x * 1, x.clone()
        x[1:].mul_(2)
        return before, twin, x

    assert_lowered_like_cpu(device, program, torch.rand(3, 4))


def test_overlapping_and_broadcast_reads(device):
    def program(x):
        return x.unfold(0, 4, 3) + 0, x.as_strided((3, 2, 2), (0, 5, 5), 1) * 1

    assert_lowered_like_cpu(device, program, torch.rand(13))


def test_one_storage_in_two_dtypes(device):
    def program(x):
        doubled = x * 2
        doubled.view(torch.int32).bitwise_and_(0x7FFFFFFF)
        return doubled + 1, doubled.view(torch.uint8)[1::4] + 0

    assert_lowered_like_cpu(device, program, torch.randn(8))


def test_host_operands_are_taken_at_the_call(device):
    source, scale, indices = torch.ones(3), torch.tensor(2.0), torch.tensor([2])
    x = source.to(device)
    result = (x.cumsum(0) * scale)[indices]
    for tensor in (source, scale, indices):
        tensor.zero_()
    assert result.tolist() == [6.0]


def test_upload_into_a_tensor_with_pending_readers(device):
    x = torch.zeros(2, 3, device=device)
    before = x + 1
    x.copy_(torch.arange(3))
    x[1, 1:].copy_(torch.tensor([7.0, 8.0]))
    assert (before.tolist(), x.tolist()) == ([[1] * 3] * 2, [[0, 1, 2], [0, 7, 8]])
    assert count("graphs_run") == 1


def test_a_download_is_a_copy(device):
    x = torch.ones(3, device=device)
    x.cpu().zero_()
    assert x.tolist() == [1, 1, 1]


def test_copy_between_devices(device):
    x = torch.arange(6.0, device=device).view(2, 3).t() * 2
    assert_close((x.to("ort:3") + 1).cpu(), x.cpu() + 1)


@pytest.mark.gpu
def test_copy_to_and_from_cuda(device):
    x = torch.rand(3, 4, device="cuda").t()
    assert_close((x.to(device) * 2).cuda(), x * 2)


def test_resize_keeps_pending_values(device):
    x = torch.arange(4.0, device=device) + 1
    view = x[1:3]
    x.resize_(8)[4:] = 0
    view.neg_()
    assert x.tolist() == [1, -2, -3, 4, 0, 0, 0, 0]


def test_a_freed_storage_is_an_error(device):
    x = torch.ones(4, device=device)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds for its storage"):
        x + 1


def test_conjugate_and_negative_views(device):
    x = torch.randn(4, dtype=torch.complex64)
    moved = x.to(device).conj()
    assert_close((moved.cpu(), (moved.imag + 1).cpu()), (x.conj(), x.conj().imag + 1))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(1),
        lambda x: x[1:].copy_(torch.tensor([3.0, 4.0])),
        lambda x: x.copy_(torch.tensor([2.0, 3.0, 4.0])),
        lambda x: torch.special.airy_ai(x, out=x),
    ],
)
@pytest.mark.parametrize("writes_the_clone", [False, True])
def test_a_lazy_clone_is_copied_at_the_first_write(device, write, writes_the_clone):
    x = torch.arange(3.0, device=device) + 1
    clone = torch._lazy_clone(x)
    written, other = (clone, x) if writes_the_clone else (x, clone)
    assert (written * other).tolist() == [1, 4, 9]
    assert torch._C._is_cow_tensor(written)
    write(written)
    expected = torch.arange(3.0) + 1
    assert other.tolist() == expected.tolist()
    write(expected)
    torch.testing.assert_close(written.cpu(), expected)
    assert other.add_(1).tolist() == [2, 3, 4]


def test_new_memory_is_filled_in_deterministic_mode(device):
    torch.use_deterministic_algorithms(True)
    try:
        floats, integers = torch.empty(2, device=device), torch.ones(1, device=device).byte()
        integers.resize_(3)
    finally:
        torch.use_deterministic_algorithms(False)
    assert floats.isnan().all()
    assert integers.tolist() == [1, 255, 255]

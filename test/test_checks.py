"""Ops that can fail on values finish their graph, and raise when their result is read."""

import pytest
import torch
import torch.nn.functional as F
from support import count

FAILURES = {
    "embedding": (lambda x, i: F.embedding(i, x), IndexError),
    "index_select": (lambda x, i: x.index_select(0, i), IndexError),
    "index": (lambda x, i: x[i * 2], IndexError),
    "gather": (lambda x, i: x.gather(0, i[:, None]), RuntimeError),
}


@pytest.mark.parametrize("bad", [4, -3, 2**40])
@pytest.mark.parametrize("op", FAILURES)
def test_an_index_out_of_range_raises_at_the_read(device, op, bad):
    call, error = FAILURES[op]
    x = torch.ones(4, 8, device=device)
    broken = call(x, torch.tensor([1, bad], device=device)) + 1
    sound = call(x, torch.tensor([1, 0], device=device)) + 1
    assert sound.cpu().eq(2).all()
    for _ in range(2):
        with pytest.raises(error, match=f"out of .*aten::{op}"):
            broken.cpu()
    assert count("graphs_run") == 1
    assert (x * 2).sum().item() == 64


@pytest.mark.parametrize("call", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero(device, call):
    result = call(torch.tensor([4, 5], device=device), torch.tensor([2, 0], device=device))
    with pytest.raises(RuntimeError, match=f"ZeroDivisionError.*{call.__name__}"):
        result.cpu()


def broken_tensor(device):
    return torch.ones(4, device=device)[torch.tensor([0, 9])]


def test_a_failure_spreads_through_later_graphs(device):
    broken, sound = broken_tensor(device), torch.zeros(2, device=device)
    for _ in range(100):
        broken, sound = broken + sound, sound + 1
        torch.ort.synchronize(device)
    assert sound.tolist() == [100, 100]
    with pytest.raises(IndexError, match="aten::index"):
        broken.cpu()


@pytest.mark.parametrize("use", [lambda x: x[0] * 2, lambda x: x[:1].argmax(), torch.lgamma])
def test_any_use_of_a_failed_result_raises(device, use):
    with pytest.raises(IndexError, match="aten::index"):
        result = use(broken_tensor(device))
        result.cpu()


@pytest.mark.parametrize("overwrite", [torch.Tensor.zero_, lambda x: x.copy_(torch.zeros(2))])
def test_overwriting_clears_a_failure(device, overwrite):
    broken = broken_tensor(device)
    torch.ort.synchronize(device)
    assert overwrite(broken).tolist() == [0, 0]


def test_a_graph_that_cannot_run_leaves_no_wrong_value(device):
    x = torch.ones(2).to(device)
    before = x.clone().cpu()
    small = x + 1
    huge = x[0].expand(2**50) + 1
    with pytest.raises(RuntimeError, match=r"allocate|out of memory|refuse this grid"):
        small.cpu()
    del huge
    with pytest.raises(RuntimeError, match="its graph failed"):
        (small * 2).cpu()
    assert torch.equal((x * 1).cpu(), before)

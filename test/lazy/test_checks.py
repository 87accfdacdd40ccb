"""Ops that can fail on values finish their graph, and raise when their result is read."""

import math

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
WRITES = {
    "scatter": lambda x, i: x.scatter(0, i, 1.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i, x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i, x, "amax"),
    "index_add": lambda x, i: x.index_add(0, i, x),
    "index_copy": lambda x, i: x.index_copy(0, i, x),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "index_put": lambda x, i: x.index_put((i,), x),
    "put": lambda x, i: x.put(i, x),
    "take": lambda x, i: x.take(i),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None], i[None], 2),
    "searchsorted": lambda x, i: torch.searchsorted(x, x, sorter=i.flip(0)),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x.expand(2, 2), i),
    "embedding_bag": lambda x, i: F.embedding_bag(i, x[:, None], i * 0),
    "offsets": lambda x, i: F.embedding_bag(i * 0, x[:, None], i),
    "multinomial": lambda x, i: torch.multinomial(x - 2 * (i != 0), 1),
    "bernoulli": lambda x, i: torch.bernoulli(x * i),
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


@pytest.mark.parametrize("op", WRITES)
def test_no_value_reaches_out_of_bounds(device, op):
    x = torch.ones(2, device=device)
    for bad in (9, -9, 2**40, -(2**63)):
        with pytest.raises((IndexError, RuntimeError), match=r"\(in aten::"):
            WRITES[op](x, torch.tensor([0, bad], device=device)).cpu()
    assert (x.tolist(), count("fallbacks")) == ([1, 1], {})


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_grid_may_point_anywhere(device, padding):
    grid = torch.tensor([[0, 0], [1e30, -1e30], [math.inf, 0], [0, math.nan]], device=device)
    image = torch.ones(1, 1, 3, 3, device=device)
    sampled = F.grid_sample(image, grid[None, None], padding_mode=padding, align_corners=True)
    assert sampled.flatten().tolist()[:2] == [1, 0 if padding == "zeros" else 1]
    assert count("fallbacks") == {}


@pytest.mark.parametrize("call", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero(device, call):
    result = call(torch.tensor([4, 5], device=device), torch.tensor([2, 0], device=device))
    with pytest.raises(RuntimeError, match=f"ZeroDivisionError.*{call.__name__}"):
        result.cpu()


def test_a_check_on_a_reductions_result_sees_only_real_rows(device):
    """A block of threads has room for more rows than these."""
    x = torch.tensor([[1, 7], [5, 2], [3, 4]], device=device)
    assert (20 // x.sum(1)).tolist() == [2, 2, 2]
    assert x.flatten()[x.argmax(1)].tolist() == [7, 1, 7]


def broken_tensor(device):
    return torch.ones(4, device=device)[torch.tensor([0, 9])]


def test_a_failure_spreads_through_later_graphs(device):
    broken, sound = broken_tensor(device), torch.zeros(2, device=device)
    with pytest.raises(IndexError, match="aten::index"):
        torch.ort.synchronize(device)
    for _ in range(100):
        broken, sound = broken + sound, sound + 1
        torch.ort.synchronize(device)
    assert sound.tolist() == [100, 100]
    with pytest.raises(IndexError, match="aten::index"):
        broken.cpu()


@pytest.mark.parametrize("use", [lambda x: x[0] * 2, lambda x: x[:1].argmax(), torch.signbit])
def test_any_use_of_a_failed_result_raises(device, use):
    with pytest.raises(IndexError, match="aten::index"):
        result = use(broken_tensor(device))
        result.cpu()


@pytest.mark.parametrize("overwrite", [torch.Tensor.zero_, lambda x: x.copy_(torch.zeros(2))])
def test_overwriting_clears_a_failure(device, overwrite):
    broken = broken_tensor(device)
    with pytest.raises(IndexError, match="aten::index"):
        torch.ort.synchronize(device)
    assert overwrite(broken).tolist() == [0, 0]

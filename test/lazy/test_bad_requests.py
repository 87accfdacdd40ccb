"""Outside training, a bad index costs only its own results, and reaches only its own thread."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import count
from torch import nn
from torch.testing import assert_close

HUGE = 2**24  # whose square, in bytes, is more than can be addressed
TABLE = torch.arange(12.0).view(4, 3)


def rows(tokens, device):
    return F.embedding(torch.tensor(tokens).to(device), TABLE.to(device))


def indices(values, like):
    return torch.tensor(values).to(like.device)


# Each takes a cache, and an index that is 2 or out of range.
UPDATES = {
    "a row": lambda x, i: x[1].copy_(rows(i, x.device)),
    "all rows": lambda x, i: x.add_(rows([i], x.device)),
    "a whole copy": lambda x, i: x.copy_(rows([i] * 8, x.device)),
    "out": lambda x, i: torch.mul(rows([i] * 8, x.device), 2, out=x),
    "after a product": lambda x, i: x[:2].sub_(rows([0, i], x.device) @ x[:3]),
    "at indices": lambda x, i: x.index_copy_(0, indices([0, i], x), x[:2] + 1),
    "sums at indices": lambda x, i: x.index_add_(0, indices([0, i], x), x[:2] + 1),
    "at a product's indices": lambda x, i: x.index_fill_(
        0, (x.new_ones(1, 1) @ x.new_full((1, 1), i)).long()[0], 5
    ),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_pending", [False, True])
@pytest.mark.parametrize("update", UPDATES)
def test_a_cache_keeps_its_contents(any_device, update, is_pending, mode):
    with mode():
        expected = torch.ones(8, 3)
        cache = torch.ones(8, 3, device=any_device) if is_pending else expected.to(any_device)
        with pytest.raises(IndexError, match="aten::"):
            UPDATES[update](cache, 9)
            cache.cpu()
        assert_close(cache.cpu(), expected)
        for each in cache, expected:
            UPDATES[update](each, 2)
        assert_close(cache.cpu(), expected)
    assert count("fallbacks") == {}


def test_a_failure_from_an_earlier_graph_spoils_no_cache(device):
    cache, bad = torch.ones(2, 3).to(device), rows([9], device)
    assert (cache + 1).sum().item() == 12
    for _ in range(2):
        cache[:1] = bad
        with pytest.raises(IndexError, match="aten::embedding"):
            cache.cpu()
        assert cache.sum().item() == 6


def test_what_was_computed_without_an_update_fails_too(device):
    cache = torch.zeros(2, 3, device=device)
    cache[0] = rows(9, device)
    total = cache.sum()
    cache[1] = rows(1, device)
    for _ in range(2):
        with pytest.raises(IndexError, match="aten::embedding"):
            total.item()
    assert cache.tolist() == [[0, 0, 0], [3, 4, 5]]


def test_a_composite_ops_result_fails_at_every_read(device):
    result = F.pad(rows([9], device)[None], (1, 1), mode="circular")
    for _ in range(2):
        with pytest.raises(IndexError, match="aten::embedding"):
            result.cpu()


def test_a_good_update_takes_one_small_graph_more(device):
    cache, position = torch.ones(64, 3).to(device), torch.tensor([5]).to(device)
    cache.index_copy_(0, position, rows([2], device))
    assert cache.cpu()[5].tolist() == [6, 7, 8]
    assert count("graphs_run") == 2 and count("kernel_bytes") < cache.nbytes / 4


@pytest.mark.parametrize("is_held", [False, True])
def test_synchronize_raises_once(any_device, is_held):
    held = [rows([9], any_device)][:is_held]
    with pytest.raises(IndexError, match="aten::embedding"):
        torch.ort.synchronize(any_device)
    torch.ort.synchronize(any_device)
    assert len(held) == is_held


def test_a_bad_index_whose_result_is_dropped_raises_at_the_next_read(device):
    rows([9], device)
    sound = rows([1], device)
    with pytest.raises(IndexError, match="aten::embedding"):
        sound.cpu()
    assert sound.tolist() == [[3, 4, 5]]


@pytest.fixture
def in_other_thread():
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def test_a_bad_index_stays_in_its_thread(device, in_other_thread):
    cache = torch.zeros(2, 3).to(device)
    held = in_other_thread(rows, [9], device)
    in_other_thread(lambda: cache[0].copy_(rows(9, device)))
    cache[1] = rows(1, device)
    model = nn.Linear(3, 1).to(device)
    model(cache).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.ort.synchronize(device)
    assert (cache.tolist(), model.weight.grad.tolist()) == ([[0, 0, 0], [3, 4, 5]], [[3, 4, 5]])
    with pytest.raises(IndexError, match="aten::embedding"):
        held.cpu()
    with pytest.raises(IndexError, match="aten::embedding"):
        in_other_thread(cache.cpu)
    assert in_other_thread(cache.sum).item() == 12


def test_a_lack_of_memory_stays_in_its_thread(device, in_other_thread):
    x = torch.ones(HUGE).to(device)
    huge = in_other_thread(lambda: x[:, None] * x)
    assert (x[:2] + 1).tolist() == [2, 2]
    with pytest.raises(torch.OutOfMemoryError):
        in_other_thread(torch.ort.synchronize, device)
    with pytest.raises(RuntimeError, match="its graph failed"):
        huge[0, 0].item()


@pytest.mark.parametrize("seed", range(4))
def test_threads_serve_random_requests(device, seed):
    def serve(requests):
        cache, failures = torch.ones(8, 3, device=device), []
        for step, (update, index) in enumerate(requests):
            try:
                update(cache, index)
                cache.cpu()
            except IndexError:
                failures.append(step)
        return failures, cache.cpu()

    rng, updates = random.Random(seed), [*UPDATES.values()]
    threads = [[(rng.choice(updates), rng.choice([2, 2, 9])) for _ in range(10)] for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(serve, threads))
    for requests, (failures, cache) in zip(threads, results, strict=True):
        expected, bad = torch.ones(8, 3), [i for i, (_, index) in enumerate(requests) if index == 9]
        for update, index in requests:
            if index != 9:
                update(expected, index)
        assert failures == bad
        assert_close(cache, expected)


def test_a_checked_op_on_empty_tensors_runs(any_device):
    x = torch.ones(0, 3, dtype=torch.int64, device=any_device)
    quotient = x // x
    torch.ort.synchronize(any_device)
    assert quotient.cpu().shape == (0, 3)


@pytest.mark.every_version
def test_the_accelerators_synchronize_reports_a_bad_index(device):
    picked = torch.ones(3, device=device)[torch.tensor([9], device=device)]
    with pytest.raises(IndexError):
        torch.accelerator.synchronize(picked.device)

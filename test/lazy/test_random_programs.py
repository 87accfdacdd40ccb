"""Random programs of views, writes, broadcasts, reductions and reads, against the CPU.

The values are small integers, so the results are exact. TORCH_ORT_TEST_PROGRAMS sets how many run.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from support import count
from torch.testing import assert_close

PROGRAMS = int(os.environ.get("TORCH_ORT_TEST_PROGRAMS", "25"))
SHAPES = [(4, 6, 8), (24, 8), (3, 4, 4, 4), (6, 1, 8), (192,), (5, 7)]


def random_view(rng, x):
    if x.dim() == 0:
        return x[None]
    axis, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    start = rng.randrange(x.size(axis))
    factor = rng.choice([f for f in range(1, 9) if x.numel() % f == 0])
    return rng.choice(
        [
            lambda: x.transpose(axis, other),
            lambda: x.movedim(axis, 0)[start :: rng.randint(1, 3)],
            lambda: x.narrow(axis, 0, start + 1),
            lambda: x.select(axis, start),
            lambda: x.unsqueeze(axis),
            lambda: x.reshape(factor, -1),
            lambda: x.reshape(-1, factor),
            lambda: x.diagonal(0, axis, other) if axis != other else x,
        ]
    )()


def random_result(rng, x):
    if x.dim() == 0:
        return x + 1
    axis = rng.randrange(x.dim())
    picks = torch.tensor([rng.randrange(x.size(axis)) for _ in range(4)], device=x.device)
    return rng.choice(
        [
            lambda: (x * 3 + 1) % 17,
            lambda: x - x.amax(axis, keepdim=True),
            lambda: x + x.select(axis, 0).unsqueeze(axis),
            lambda: x.sum(axis) % 17,
            lambda: x * x.sum(axis, keepdim=True) % 17,
            lambda: x.argmax(axis).to(x.dtype),
            lambda: x.clone(),
            lambda: x.unfold(axis, min(2, x.size(axis)), 1).sum(-1),
            lambda: torch.cat([x, x + 1], axis),
            lambda: x.index_select(axis, picks),
            lambda: torch.where(x > 5, x, -x.amin()),
        ]
    )().contiguous()


def random_write(rng, x):
    rng.choice(
        [
            lambda: x.add_(2),
            lambda: x.fill_(rng.randrange(9)),
            lambda: x.copy_(x % 5),
            lambda: torch.sub(x.amax(), x, out=x).remainder_(17),
        ]
    )()


def run_program(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.float32, torch.int64])
    pool = [torch.randint(17, rng.choice(SHAPES)).to(device, dtype) for _ in range(2)]
    reads = []
    for _ in range(30):
        x = pool[-1] if rng.random() < 0.6 else rng.choice(pool)
        action = rng.random()
        if action < 0.45:
            pool.append(random_view(rng, x))
        elif action < 0.8:
            pool.append(random_result(rng, x))
        elif action < 0.95:
            random_write(rng, x)
        else:
            reads.append(x.to("cpu", copy=True))
        if len(pool) > 3:
            del pool[rng.randrange(len(pool) - 1)]
    storages = [x.untyped_storage().data_ptr() for x in pool]
    return reads, [x.cpu() for x in pool], [storages.index(each) for each in storages]


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_program(any_device, seed):
    assert_close(run_program(seed, any_device), run_program(seed, "cpu"), rtol=0, atol=0)
    assert count("fallbacks") == {}


def awkward_data(rng, shape):
    """Constant along an axis, or mostly zeros, and perhaps far from the origin."""
    x = torch.randn(shape) * rng.choice([1e-3, 1, 100])
    if rng.random() < 0.5:
        x = x.narrow(rng.randrange(len(shape)), 0, 1).expand(shape).contiguous()
    else:
        x *= torch.rand(shape) < 0.05
    return x + rng.choice([0, 0, 1e3, -1e6])


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_statistics_of_awkward_data_are_as_exact_as_pytorchs(any_device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    x, axis = awkward_data(rng, (4, 6, rng.choice([3, 50, 700]))), rng.randrange(3)
    function = rng.choice(
        [
            lambda x: x.std(axis),
            lambda x: torch.var_mean(x, axis)[1],
            lambda x: F.layer_norm(x, x.shape[-1:]),
            lambda x: F.group_norm(x, 2),
            lambda x: F.batch_norm(x, None, None, training=True),
        ]
    )
    exact = function(x.double())
    allowed = 4 * (function(x) - exact).abs().max().item()
    assert_close(function(x.to(any_device)).cpu().double(), exact, rtol=1e-5, atol=allowed + 1e-6)
    assert count("fallbacks") == {}

"""Random programs, each run through a sequence of sizes, against the CPU.

A program's choices come from its seed and never from a size, so that its trace keeps one structure
and later sizes are bound to earlier plans. A guard that is missing shows as a wrong value. The
values are small integers, so the results are exact. TORCH_ORT_TEST_PROGRAMS sets how many run.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from support import count
from torch.testing import assert_close

PROGRAMS = int(os.environ.get("TORCH_ORT_TEST_PROGRAMS", "25"))
# Two sizes and an offset. Each sequence tempts a plan to rely on something, and then breaks it.
OPENINGS = [
    [(8, 16, 0), (16, 8, 8), (24, 32, 16), (24, 32, 3), (9, 16, 8), (16, 10, 8)],  # alignment
    [(3, 3, 3), (6, 6, 6), (7, 7, 7), (7, 4, 7), (4, 7, 2)],  # equal by chance
    [(2, 4, 1), (4, 8, 1), (6, 12, 1), (6, 13, 1), (12, 6, 1)],  # one divides the other
    [(5, 9, 2), (7, 11, 2), (2, 2, 0), (1, 9, 2), (5, 1, 0), (0, 3, 1), (3, 0, 1)],  # tiny
]


def random_view(rng, x, offset):
    axis, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    step = rng.randint(1, 3)
    along = x.movedim(axis, 0)
    return rng.choice(
        [
            lambda: x.transpose(axis, other),
            lambda: along[offset % max(len(along), 1) :: step],
            lambda: along[: len(along) // 2 + 1],
            lambda: along[-1:],
            lambda: along[1:-1],
            lambda: x.unsqueeze(axis) if x.dim() < 4 else x.flatten(1),
            lambda: x.flatten(min(axis, other), max(axis, other)),
            lambda: x.reshape(x.shape[::-1]),
            lambda: x.diagonal(0, axis, other) if axis != other else x,
        ]
    )()


def random_result(rng, x, offset):
    axis = rng.randrange(x.dim())
    size = x.size(axis)
    picks = (torch.arange(size + 2, device=x.device) * 3 + offset) % max(size, 1)
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    return rng.choice(
        [
            lambda: (x * 3 + 1) % 17,
            lambda: x - x.amax(axis, keepdim=True) if size else x,
            lambda: x + x.narrow(axis, 0, min(size, 1)),
            lambda: x.sum(axis, keepdim=True) % 17,
            lambda: x * x.sum(axis, keepdim=True) % 17,
            lambda: x.argmax(axis, keepdim=True).to(x.dtype) if size else x,
            lambda: x.clone(),
            lambda: x.unfold(axis, min(2, size), 1).sum(-1),
            lambda: torch.cat([x, x + 1], axis),
            lambda: x.index_select(axis, picks) if size else x,
            lambda: x.cummax(axis).values,
            lambda: x.roll(offset, axis),
            lambda: F.pad(x, (offset, 1)),
            lambda: (rows.float().T @ rows.float() % 17).to(x.dtype)[:40, :40],
        ]
    )().contiguous()


def random_write(rng, x, offset):
    axis, value = rng.randrange(x.dim()), rng.randrange(9)
    along = x.movedim(axis, 0)
    place = offset % max(len(along), 1)
    index = torch.arange(place, len(along), 2, device=x.device)
    # An index into an empty tensor is left to PyTorch's kernel, which knows when that is an error.
    has_elements = x.numel() > 0
    rng.choice(
        [
            lambda: x.add_(2),
            lambda: along[place:].fill_(value),
            lambda: along[place : place + 1].copy_(along[:1] % 5),
            lambda: along[1:].copy_(along[:-1].clone()),
            lambda: (
                has_elements
                and x.index_copy_(axis, index, along[: len(index)].movedim(0, axis) + 1)
            ),
            lambda: (
                has_elements and along.index_put_((index,), along[-1:].clone(), accumulate=True)
            ),
        ]
    )()


def run_program(seed, sizes, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    first, second, offset = sizes
    dtype = rng.choice([torch.float32, torch.int64])
    shapes = [
        (first, second),
        (first, 4, second),
        (second, 8),
        (2, first, first),
        (first * second,),
    ]
    pool = [torch.randint(17, rng.choice(shapes)).to(device, dtype) for _ in range(2)]
    for _ in range(16):
        x = pool[-1] if rng.random() < 0.6 else rng.choice(pool)
        action = rng.choices([random_view, random_result, random_write], [4, 4, 3])[0]
        if (result := action(rng, x, offset)) is not None:
            pool.append(result)
        if len(pool) > 3:
            del pool[rng.randrange(len(pool) - 1)]
    return [x.cpu() for x in pool]


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_is_right_at_every_size(fused_device, seed):
    rng = random.Random(seed)
    later = [(rng.randint(2, 20), rng.randint(2, 20), rng.randrange(9)) for _ in range(8)]
    for sizes in [*OPENINGS[seed % len(OPENINGS)], *later]:
        expected = run_program(seed, sizes, "cpu")
        assert_close(
            run_program(seed, sizes, fused_device), expected, rtol=0, atol=0, msg=str(sizes)
        )
    assert count("fallbacks") == {}


def test_the_programs_do_reuse_their_plans(fused_device):
    for seed in range(4):
        for size in range(9, 29):
            run_program(seed, (size, 41 - size, 2), fused_device)
    assert count("graphs_bound") > count("graphs_lowered")

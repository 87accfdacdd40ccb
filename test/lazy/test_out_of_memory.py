"""A graph that cannot get its memory loses only what could not be computed."""

import copy
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import find_executable_batch_size
from lightning.pytorch.utilities.memory import is_oom_error
from support import run_python, to_cpu
from torch import nn
from torch.testing import assert_close

HERE = Path(__file__).parent
HUGE = 2**24  # whose square, in bytes, is more than can be addressed


@pytest.mark.parametrize(
    "too_large",
    [
        lambda x: x[:, None] * x,
        lambda x: ((x[:, None] @ x[None]) @ x[:, None])[:4],
        lambda x: torch.empty(HUGE, HUGE, device=x.device),
    ],
    ids=["output", "intermediate", "allocation"],
)
def test_other_pending_work_is_kept(too_large, device):
    x, written = torch.ones(HUGE, device=device), torch.ones(3, device=device)
    torch.ort.synchronize(device)
    written.add_(1)
    before = written * 2
    with pytest.raises(torch.OutOfMemoryError) as raised:
        too_large(x).view(-1)[:1].cpu()
    assert is_oom_error(raised.value)
    assert (written.tolist(), before.tolist()) == ([2, 2, 2], [4, 4, 4])
    assert (x[:3] + 1).tolist() == [2, 2, 2]


def test_an_update_before_a_failed_library_call_is_made_once(device):
    x, image = torch.ones(1, 1, 1).to(device), torch.ones(1).to(device)
    x.add_(1)
    with pytest.raises(torch.OutOfMemoryError):
        F.conv1d(image.expand(HUGE, 1, HUGE), x)[:1, :, :1].clone().cpu()
    assert x.item() == 2


def test_what_could_not_be_computed_raises_at_every_read(any_device):
    x, total = torch.ones(HUGE).to(any_device), torch.ones(4).to(any_device)
    huge = x[:, None] @ x[None]
    derived, unrelated = huge[0, :4] + 1, x[:4] + 1
    total += huge[1, :4]
    with pytest.raises(torch.OutOfMemoryError):
        unrelated.cpu()
    del huge
    for _ in range(2):
        with pytest.raises(RuntimeError, match="its graph failed"):
            (derived * 2).cpu()
    assert (unrelated.tolist(), total.tolist()) == ([2] * 4, [1] * 4)


class Outer(nn.Module):
    """It needs memory that no machine has for a batch of more than 8."""

    def forward(self, x):
        if len(x) <= 8:
            return x
        column = x[:1, :1].expand(HUGE, 1)
        return x + ((column @ column.T) @ column)[: len(x)]


def test_a_batch_size_finder_ends_with_eager_pytorchs_model(device):
    def train(model, where, size):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x[:size].to(where)), y[:size].to(where))
            loss.backward()
            optimizer.step()
            loss.item()
        return size

    x, y = torch.randn(32, 4), torch.randn(32, 2)
    model = nn.Sequential(nn.Linear(4, 4), Outer(), nn.BatchNorm1d(4), nn.Linear(4, 2))
    moved = copy.deepcopy(model).to(device)
    search = find_executable_batch_size(lambda size: train(moved, device, size), 32)
    train(model, "cpu", search())
    actual, expected = to_cpu(moved.state_dict()), model.state_dict()
    del actual["2.num_batches_tracked"], expected["2.num_batches_tracked"]
    assert_close(actual, expected)


@pytest.fixture(scope="module")
def failing_allocator(tmp_path_factory):
    library = tmp_path_factory.mktemp("preloaded") / "failing_allocator.so"
    source = HERE / "failing_allocator.cpp"
    subprocess.run(["g++", "-shared", "-fPIC", "-o", library, source], check=True)
    return str(library)


@pytest.mark.parametrize(
    ("front_end", "executor"),
    [
        *((each, "cpu") for each in ("device", "compiled", "module", "trainer")),
        ("device", "cuda-host"),
        ("device", "CPUExecutionProvider"),
    ],
)
def test_a_model_survives_the_failure_of_any_allocation(failing_allocator, front_end, executor):
    printed = run_python(
        f"import failing_steps; failing_steps.main({front_end!r})",
        LD_PRELOAD=failing_allocator,
        PYTHONPATH=f"{HERE}:{HERE.parents[1]}",
        TORCH_ORT_EXECUTOR=executor,
    )
    raised, has_learned = printed.split()
    assert int(raised) > 40
    assert has_learned == "True"

import itertools
import os
from collections import defaultdict
from pathlib import Path

# Kernels that were compiled once stay valid, and make the next run of the tests faster.
os.environ.setdefault("TORCH_ORT_CACHE_DIR", str(Path(__file__).parents[1] / "build/kernel-cache"))

import pytest
import torch

import torch_ort.eager

pytest.register_assert_rewrite("support")

HAS_GPU = torch.cuda.is_available()
INDICES = {"cuda": 0, "cpu": 1, "cuda-host": 2, "standard": 4}
torch_ort.set_device(INDICES["cpu"], "cpu")
# ONNX Runtime, with standard ops: what another provider, or an exported model, would run.
torch_ort.set_device(INDICES["standard"], "CPUExecutionProvider")
# So every kernel that any test generates must also compile for a GPU.
torch_ort.set_device(INDICES["cuda-host"], "cuda-host", {"nvrtc": "sm_90"})
# Otherwise cuDNN computes float32 convolutions with 10 bits of mantissa.
torch.backends.cudnn.allow_tf32 = False

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu, id="gpu")


def pytest_addoption(parser):
    parser.addoption(
        "--every",
        type=int,
        default=1,
        metavar="N",
        help="run every Nth test of each file, and those that are marked every_version",
    )


def pytest_collection_modifyitems(config, items):
    positions = defaultdict(itertools.count)
    items[:] = [
        item
        for item in items
        if next(positions[item.path]) % config.getoption("every", 1) == 0
        or item.get_closest_marker("every_version")
    ]
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    for index in INDICES.values():
        torch.ort.synchronize(index)
    torch_ort.reset_stats()


@pytest.fixture(params=["cpu", "cuda-host", ON_GPU])
def executor(request):
    return request.param


@pytest.fixture(params=["cpu", "standard", "cuda-host", ON_GPU])
def any_device(request):
    """Like `device`, and also ONNX Runtime."""
    return torch.device("ort", INDICES[request.param])


@pytest.fixture
def device(executor):
    """An ort device, on each executor in turn."""
    return torch.device("ort", INDICES[executor])


@pytest.fixture(params=["cuda-host", ON_GPU])
def fused_device(request):
    """An ort device on the CUDA executor."""
    return torch.device("ort", INDICES[request.param])


@pytest.fixture
def path(tmp_path):
    """Where to export to."""
    return tmp_path / "model.onnx"

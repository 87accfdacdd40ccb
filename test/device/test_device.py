"""Claiming the device, choosing executors, and torch.ort."""

import pytest
import torch
from support import run_python

import torch_ort


def test_executor_names(device, executor):
    assert torch_ort.executor(device.index) == executor
    assert torch_ort.device(device.index) == device
    assert torch.ort.is_available()
    assert torch.ort.device_count() > device.index


def test_an_unknown_executor_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"'tpu'.*cpu, cuda, cuda-host.*CPUExecutionProvider"):
        torch_ort.set_device(5, "tpu")


def test_an_unknown_option_is_refused():
    with pytest.raises(ValueError, match=r"no option 'threads'.*nvrtc"):
        torch_ort.set_device(5, "cuda-host", {"threads": 2})


def test_a_provider_by_name():
    torch_ort.set_device(5, "CPUExecutionProvider")
    assert (torch.ones(2, device="ort:5") + 1).tolist() == [2, 2]


def test_a_device_in_use_keeps_its_executor(device):
    torch.ones(1).to(device)
    with pytest.raises(RuntimeError, match="already in use"):
        torch_ort.set_device(device.index, "CPUExecutionProvider")


def test_a_missing_gpu_is_named():
    with pytest.raises(RuntimeError, match="needs GPU 7"):
        torch_ort.set_device(7, "cuda")


def test_an_index_out_of_range():
    with pytest.raises(RuntimeError, match="from 0 to 7"):
        torch.ones(1, device="ort:8")


def test_current_device(device):
    with torch.ort.device(device):
        assert torch.ones(1).ort().device == device
        assert torch.empty(1, device="ort").device == device
    assert torch.ort.current_device() == 0


def test_tensor_and_module_methods(device):
    layer = torch.nn.Linear(2, 2).ort(device.index)
    assert layer.weight.is_ort
    assert not torch.ones(1).is_ort


def test_seeding(device):
    torch.manual_seed(12)
    with torch.ort.device(device):
        assert torch.ort.initial_seed() == 12
        torch.ort.manual_seed(13)
        assert torch.ort.initial_seed() == 13
    with pytest.raises(RuntimeError, match="16 bytes"):
        torch.ort.set_rng_state(torch.get_rng_state(), device)


def test_tensors_survive_empty_cache(device):
    x = torch.ones(4, 4, device=device)
    assert ((x + 1) @ x).sum().item() == 128
    torch.ort.empty_cache()
    assert ((x + 1) @ x).sum().item() == 128


def test_environment_chooses_the_executor_and_the_cache(tmp_path):
    program = """
        import torch, torch_ort.eager
        assert (torch.ones(4).to("ort") * 3).tolist() == [3] * 4
        print(torch_ort.executor(), torch_ort.stats()["kernels_compiled"])
    """
    cache = tmp_path / "it's a cache"
    environment = {"TORCH_ORT_EXECUTOR": "cuda-host", "TORCH_ORT_CACHE_DIR": str(cache)}
    assert run_python(program, **environment).split() == ["cuda-host", "1"]
    [private] = cache.iterdir()
    assert private.stat().st_mode & 0o077 == 0
    assert run_python(program, **environment).split() == ["cuda-host", "0"]
    [binary] = private.glob("*.bin")
    binary.write_bytes(binary.read_bytes()[:100])
    assert run_python(program, **environment).split() == ["cuda-host", "1"]


@pytest.mark.parametrize(
    ("name", "value"), [("TORCH_ORT_EXECUTOR", "gpu"), ("TORCH_ORT_SYNC", "yes")]
)
def test_a_bad_variable_is_named(name, value):
    program = """
        import torch, torch_ort.eager
        try:
            torch.ones(1).to("ort") + 1
        except ValueError as error:
            print(error)
    """
    assert f"'{value}'" in run_python(program, **{name: value})


def test_another_version_of_pytorch_is_refused():
    printed = run_python("""
        import torch
        torch.__version__ = "2.99.0"
        try:
            import torch_ort
        except ImportError as error:
            print(error)
    """)
    assert "2.99.0" in printed
    assert "pip install --no-build-isolation" in printed

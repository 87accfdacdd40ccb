"""The device under PyTorch's own tools."""

import copy
import io
import json
import pickle
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import count, run_python, to_cpu
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torch_ort

HAS_OPENVINO = (
    find_spec("onnxruntime_ep_openvino") and "GenuineIntel" in Path("/proc/cpuinfo").read_text()
)


def saved_and_loaded(value, zipped=True, **options):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    return torch.load(file, weights_only=zipped, **options)


COPIES = {
    "torch.save": saved_and_loaded,
    "the older format": lambda value: saved_and_loaded(value, zipped=False),
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_has_the_values_device_and_layout_and_is_its_own(way, device):
    x = torch.arange(12.0).view(3, 4)
    pending = x.to(device) * 2
    weight = nn.Parameter(pending.bfloat16())
    base, view, parameter = COPIES[way]([pending, pending.t()[1:], weight])
    pending.zero_()
    assert_close(to_cpu([base, view, parameter]), [2 * x, 2 * x.t()[1:], 2 * x.bfloat16()])
    assert {base.device, view.device, parameter.device} == {device}
    assert isinstance(parameter, nn.Parameter) and parameter.requires_grad
    assert count("fallbacks") == {}


@pytest.mark.parametrize("way", ["torch.save", "deepcopy"])
def test_a_copy_keeps_views_as_views(way, device):
    x = torch.zeros(3, 4, device=device)
    base, view = COPIES[way]([x, x.t()[1]])
    view.fill_(5)
    assert base.sum(0).tolist() == [0, 15, 0, 0]


@pytest.mark.parametrize("zipped", [True, False])
def test_map_location_goes_both_ways(zipped, device):
    x = torch.randn(3, 2)
    assert_close(saved_and_loaded(x.to(device) + 1, zipped, map_location="cpu"), x + 1)
    for location in (device, str(device), {"cpu": str(device)}):
        loaded = saved_and_loaded(x, zipped, map_location=location)
        assert loaded.device == device
        assert_close(loaded.cpu(), x)


def test_a_model_and_its_optimizer_resume_from_a_file(device):
    def start():
        model = nn.Linear(3, 2).to(device)
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(1, 3, device=device)).square().sum().backward()
        optimizer.step()
        return model.weight

    first, second = start(), start()
    step(*first)
    for owner, state in zip(second, saved_and_loaded([x.state_dict() for x in first]), strict=True):
        owner.load_state_dict(state)
    assert torch.equal(step(*first), step(*second))


def test_safetensors_saves_and_loads(device, tmp_path):
    model, path = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), tmp_path / "model.safetensors"
    expected = copy.deepcopy(model.state_dict())
    safetensors.torch.save_model(model.to(device), path)
    assert_close(safetensors.torch.load_file(path), expected)
    other = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to(device)
    safetensors.torch.load_model(other, path)
    assert_close(to_cpu(other.state_dict()), expected)


def test_printing_shows_values_and_the_device(device):
    for x in (torch.tensor([1.5, -2]), torch.tensor([[3, 4]]), torch.tensor(True)):
        assert repr(x.to(device)) == f"{repr(x)[:-1]}, device='{device}')"
    assert "1997, 1998, 1999]]" in repr(torch.arange(2000, device=device).view(2, -1))
    assert f"{torch.tensor(0.125, device=device) * 2:.1f}" == "0.2"
    assert count("fallbacks") == {}


def test_it_can_be_the_default_device(device):
    torch.set_default_device(device)
    try:
        model = nn.Linear(4, 2)
        optimizer = torch.optim.Adam(model.parameters())
        loss = model(torch.randn(3, 4) + torch.tensor([1.0, 2, 3, 4])).sum()
        loss.backward()
        optimizer.step()
    finally:
        torch.set_default_device(None)
    assert model.weight.device == loss.device == device
    assert (model.bias.grad.tolist(), count("fallbacks")) == ([3, 3], {})


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_data_loader_has_workers_and_pins(device):
    data, total = torch.arange(64.0).view(16, 4), torch.ones((), device=device)
    total.item()
    for [x] in DataLoader(TensorDataset(data), batch_size=4, num_workers=2, pin_memory=True):
        assert x.is_pinned()
        total += x.to(device, non_blocking=True).sum()
    assert total.item() == data.sum() + 1
    assert not data.is_pinned()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_non_blocking_copy_takes_the_values_at_the_call(pinned, device):
    source = torch.ones(1000, pin_memory=pinned)
    there = source.to(device, non_blocking=True)
    source.zero_()
    back = (there * 2).to("cpu", non_blocking=True)
    torch.accelerator.synchronize(device)
    assert back.sum() == 2000


def test_memory_is_known_to_be_pinned_with_or_without_a_gpu():
    printed = run_python("""
        import torch, torch_ort.eager

        print(torch.empty(4, pin_memory=True).is_pinned())
    """)
    assert printed.split() == ["True"]


def test_it_is_the_accelerator(device):
    accelerator = torch.accelerator
    assert accelerator.is_available() and accelerator.current_accelerator().type == "ort"
    with accelerator.device_index(device.index):
        assert accelerator.current_device_index() == device.index
        start, end, stream = (
            torch.Event(enable_timing=True),
            torch.ort.Event(True),
            torch.ort.Stream(),
        )
        accelerator.reset_peak_memory_stats()
        before = accelerator.memory_allocated()
        stream.wait_stream(accelerator.current_stream())
        with torch.ort.stream(stream):
            assert torch.ort.current_stream() == stream
            start.record()
            x = torch.ones(1000, device="ort").exp()
            end.record()
        accelerator.current_stream().wait_event(end)
        x.record_stream(accelerator.current_stream())
        assert end.query() and start.elapsed_time(end) > 0
        assert (accelerator.memory_allocated(), count("graphs_run")) == (before + 4000, 1)
        del x
        assert accelerator.max_memory_allocated() == accelerator.memory_allocated() + 4000
        free, total = accelerator.get_memory_info()
        assert 0 < free <= total


def test_function_transforms_are_lowered(device):
    def results(model, x):
        def loss(weights, row):
            return torch.func.functional_call(model, weights, row).square().sum()

        weights = dict(model.named_parameters())
        per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
        return per_sample, torch.func.jacrev(model)(x[0]), torch.func.jvp(model, (x,), (x,))

    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(5, 4)
    expected = results(model, x)
    assert_close(to_cpu(results(model.to(device), x.to(device))), to_cpu(expected))
    assert count("fallbacks") == {}


def test_memory_is_shared_with_a_native_tensor(device):
    x = torch.arange(6.0, device=device).view(2, 3) + 1
    native = torch_ort.to_native(x.t())
    assert native.stride() == (1, 3) and native.data_ptr() == torch_ort.to_native(x).data_ptr()
    x.mul_(2)
    assert native.flatten().tolist() == [2, 8, 4, 10, 6, 12]
    total = x.sum()
    native.zero_()
    assert (total.item(), x.sum().item()) == (42, 0)

    source = native.new_ones(4)
    there = torch_ort.from_native(source, device.index)
    there[1:].add_(1)
    source[0] = 7
    assert there.tolist() == source.tolist() == [7, 2, 2, 2]
    assert there.device == device and torch_ort.to_native(there).data_ptr() == source.data_ptr()


def test_numpy_arrays_are_shared_too():
    array = torch.zeros(4).numpy()
    x = torch_ort.from_native(array, 1).add_(3)
    assert array.tolist() == [3] * 4
    assert np.shares_memory(np.from_dlpack(torch_ort.to_native(x)), array)
    assert torch_ort.from_native(array[1:], 1).sum().item() == 9


def test_the_profiler_shows_recording_compiling_and_each_run(device):
    x = torch.ones(3, 1, 5, 1, 2).to(device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(3):
            x.acosh().atanh().expm1().cpu()
    counts = {event.key: event.count for event in profile.key_averages()}
    assert [counts[f"torch_ort::{x}"] for x in ("record", "lower", "compile", "run")] == [
        9,
        1,
        1,
        3,
    ]


def test_the_memory_profiler_writes_a_trace_for_each_run(device, tmp_path):
    a, b = torch.ones(8, 16).to(device), torch.ones(16, 32).to(device)
    for runs in (2, 1):
        with torch_ort.profile_memory(tmp_path) as folder:
            for _ in range(runs):
                ((a @ b) @ b.t()).sum(1).cpu()
        assert len(list(folder.iterdir())) == runs
    assert len(list(tmp_path.glob("*/run_*.json"))) == 3
    events = json.loads((folder / "run_0000.json").read_text())["traceEvents"]
    buffers = [event for event in events if event["ph"] == "X"]
    first, second = (x for x in buffers if x["name"] == "MatMul")
    assert (first["args"]["bytes"], second["args"]["bytes"]) == (8 * 32 * 4, 8 * 16 * 4)
    assert first["ts"] < second["ts"] < first["ts"] + first["dur"] < second["ts"] + second["dur"]
    assert [x["args"]["bytes"] for x in buffers if x["cat"] == "output"] == [32]
    assert [x["args"]["bytes"] for x in events if x["ph"] == "C"][-1] == 0


@pytest.mark.skipif(not HAS_OPENVINO, reason="OpenVINO's plug-in needs an Intel processor")
def test_openvino_runs_the_graphs(tmp_path):
    program = """
        import torch, torch_ort.eager
        from torch import nn
        exact = '{"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}'
        options = {"hardware": "cpu", "load_config": exact}
        torch_ort.set_device(0, "OpenVINOExecutionProvider", options)
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 64))
        inputs = [torch.randn(batch, 3, 8, 8) for batch in (5, *[8] * 6)]
        expected = [model(x).softmax(-1) for x in inputs]
        model.to("ort")
        for x, y in zip(inputs, expected):
            torch.testing.assert_close(model(x.to("ort")).softmax(-1).cpu(), y)
        print(torch_ort.executor(), torch_ort.stats()["fallbacks"])
    """
    printed = run_python(program, TORCH_ORT_PROFILE_DIR=str(tmp_path))
    assert printed == "OpenVINOExecutionProvider {}\n"
    events = [x for path in tmp_path.iterdir() for x in json.loads(path.read_text())]
    assert "OpenVINOExecutionProvider" in {x["args"].get("provider") for x in events}


def test_a_missing_provider_lists_those_present():
    with pytest.raises(ValueError, match=r"'TpuExecutionProvider'.*CPUExecutionProvider"):
        torch_ort.set_device(7, "TpuExecutionProvider")


@pytest.mark.parametrize("name", ["CUDAExecutionProvider", "TensorrtExecutionProvider"])
def test_nvidias_providers_are_refused_by_name(name):
    with pytest.raises(ValueError, match=f"does not run on ONNX Runtime's {name}.*executor 'cuda'"):
        torch_ort.set_device(7, name)


@pytest.mark.parametrize("first", ["theirs", "ours"])
def test_a_session_of_the_users_runs_beside_ours(first, tmp_path):
    path = tmp_path / "model.onnx"
    torch_ort.export(torch.neg, (torch.ones(2),), path)
    program = f"""
        import onnxruntime, torch, torch_ort.eager
        def theirs():
            session = onnxruntime.InferenceSession({str(path)!r})
            return session.run(None, {{session.get_inputs()[0].name: torch.ones(2).numpy()}})[0]
        def ours():
            return -torch.ones(2).to("ort:7")
        print([run().tolist() for run in ({first}, theirs, ours)])
    """
    assert run_python(program) == f"{[[-1.0, -1.0]] * 3}\n"

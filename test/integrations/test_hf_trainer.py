"""Transformers' `Trainer` and accelerate, on a tiny DistilBERT."""

from pathlib import Path

import accelerate
import pytest
import torch
import transformers as hf
from fine_tune import examples, fine_tune, losses_of, tiny, trainer_of
from support import count, run_python
from torch.testing import assert_close

import torch_ort

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


@pytest.fixture(autouse=True)
def no_state_is_left():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    torch._dynamo.reset()


@pytest.fixture(params=[1, pytest.param(0, marks=pytest.mark.gpu, id="gpu")])
def current(request):
    with torch.ort.device(request.param):
        yield torch.device("ort", request.param)


def on_the_cpu(folder, **options):
    model = tiny()
    losses = fine_tune(model, folder, use_cpu=True, **options)
    assert model.device.type == "cpu" and count("graphs_run") == 0
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return losses


@pytest.fixture
def expected(tmp_path):
    return on_the_cpu(tmp_path)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"gradient_checkpointing": True}, torch.float32),
        ({"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}, torch.float32),
        ({"bf16": True}, torch.bfloat16),
        ({"fp16": True}, torch.float16),
    ],
    ids=str,
)
def test_trainer_runs_on_the_device(current, options, dtype, tmp_path):
    expected = on_the_cpu(tmp_path, **options | {"bf16": False, "fp16": False})
    model, seen = tiny(), set()
    model.classifier.register_forward_hook(lambda _m, _x, y: seen.add((y.device, y.dtype)))
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    assert fine_tune(model, tmp_path, **options) == pytest.approx(expected, abs=tolerance)
    assert seen == {(current, dtype)} and count("fallbacks") == {}


@pytest.mark.parametrize("options", [{}, {"fp16": True}], ids=str)
def test_a_resumed_run_is_the_uninterrupted_one(current, options, tmp_path):
    options = options | {"optim": "adamw_torch_fused", "save_strategy": "steps", "save_steps": 2}
    whole, resumed = (trainer_of(tiny(dropout=0.3), tmp_path, **options) for _ in range(2))
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert losses_of(resumed) == pytest.approx(losses_of(whole), abs=1e-5)
    assert_close(resumed.model.state_dict(), whole.model.state_dict())
    assert resumed.model.device == current and count("fallbacks") == {}


@pytest.mark.parametrize("use_cpu", [True, False])
def test_trainer_takes_an_ort_module(current, expected, use_cpu, tmp_path):
    model = tiny()
    trainer = trainer_of(torch_ort.ORTModule(model), tmp_path, use_cpu=use_cpu)
    trainer.train()
    assert losses_of(trainer) == pytest.approx(expected, abs=1e-4)
    assert count("graphs_run") > 0 and count("fallbacks") == {}
    assert trainer.predict(examples()).predictions.shape == (32, 2)
    trainer.save_model(tmp_path / "saved")
    saved = type(model).from_pretrained(tmp_path / "saved")
    assert_close(saved.state_dict(), model.state_dict(), check_device=False)


def test_an_ort_module_with_tied_weights_is_saved(tmp_path):
    model = hf.DistilBertForMaskedLM(tiny().config)
    trainer_of(torch_ort.ORTModule(model), tmp_path, use_cpu=True).save_model(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"torch_compile": True},
        {"torch_compile_backend": "ort"},
        {"torch_compile_backend": "ort", "use_cpu": True},
    ],
    ids=str,
)
def test_trainer_compiles_with_our_backend(current, expected, options, tmp_path, monkeypatch):
    # On a machine with a GPU, compiling would turn TF32 on for the whole process.
    monkeypatch.setattr("transformers.training_args.is_torch_tf32_available", lambda: False)
    with torch_ort.explain() as report:
        assert fine_tune(tiny(), tmp_path, **options) == pytest.approx(expected, abs=1e-4)
    assert any("torch.compile" in graph.why_cut for graph in report.graphs)
    assert count("fallbacks") == {}


def test_accelerate_prepares_for_the_device(current):
    accelerator = accelerate.Accelerator(mixed_precision="fp16")
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = torch.utils.data.DataLoader(torch.ones(2, 4), batch_size=2)
    expected = model.weight.detach() - 0.1 * 1e-2
    model, optimizer, (batch,) = accelerator.prepare(model, optimizer, batches)
    accelerator.backward(model(batch).mean() * 1e-2)
    optimizer.step()
    assert accelerator.device == batch.device == model.weight.device == current
    assert_close(model.weight.cpu(), expected)


@pytest.mark.parametrize(
    ("first", "then", "environment", "device"),
    [
        ("import torch_ort", "", {}, "cpu"),
        ("", "model.compile(backend='ort')", {}, "cpu"),
        ("import torch_ort.eager", "", {"ACCELERATE_TORCH_DEVICE": "cpu"}, "cpu"),
        ("import torch_ort; torch_ort.device()", "", {}, "ort"),
        ("", "import torch_ort.eager", {}, "ort"),
    ],
)
def test_only_asking_for_it_moves_a_script_to_the_device(
    expected, first, then, environment, device, tmp_path
):
    program = f"""
        import os, sys
        sys.path.append(os.environ["TESTS"])
        {first}
        from fine_tune import fine_tune, tiny
        model = tiny()
        {then}
        losses = fine_tune(model, os.environ["FOLDER"])
        print(model.device.type, *losses)
    """
    places = {"TESTS": str(Path(__file__).parent), "FOLDER": str(tmp_path)}
    output = run_python(program, CUDA_VISIBLE_DEVICES="", **places, **environment)
    chosen, *losses = output.splitlines()[-1].split()
    assert chosen == device
    assert list(map(float, losses)) == pytest.approx(expected, abs=1e-4)

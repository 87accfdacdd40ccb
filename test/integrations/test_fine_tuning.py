"""`Trainer` on the pretrained DistilBERT, as torchrun starts it."""

import subprocess
import sys

import accelerate
import fine_tune
import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.xdist_group("fine-tune")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    model = fine_tune.pretrained()
    start = model.pre_classifier.weight.detach().clone()
    folder = tmp_path_factory.mktemp("cpu")
    losses = fine_tune.fine_tune(model, folder, learning_rate=1e-3, use_cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return losses, start, model.pre_classifier.weight - start


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_train_as_one_process_does_on_the_cpu(expected, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    subprocess.run([*torchrun, *options, fine_tune.__file__, tmp_path], check=True)
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks)]
    losses, start, change = expected
    for rank, result in enumerate(results):
        assert result["device"] == f"ort:{rank}" and result["fallbacks"] == {}
        assert result["losses"] == pytest.approx(losses, abs=1e-3)
        assert torch.equal(result["weight"], results[0]["weight"])
        assert_close(result["weight"] - start, change, rtol=0, atol=change.abs().max().item() / 100)

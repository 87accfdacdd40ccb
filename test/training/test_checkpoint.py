import copy
import errno
import os
import random
import resource
import signal
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from conftest import INDICES
from support import run_python
from support.training import assert_same_bits, batch, network, train, trainer_of, weights
from torch import nn
from torch.testing import assert_close

from torch_ort.training import amp, checkpoint, load_checkpoint_to_model, optim

HERE = Path(__file__).parent
SEARCH_PATH = f"{HERE}:{HERE.parent}:{HERE.parents[1]}"


def full_trainer(seed=0, on="ort:1"):
    """It has every kind of state."""
    model = network(dropout=0.3, seed=seed).insert(1, nn.BatchNorm1d(16))
    scaler = amp.DynamicLossScaler(loss_scale=2**17, up_scale_window=2)
    return trainer_of(
        model,
        on=on,
        lr_scheduler=optim.LinearWarmupLRScheduler(12, 0.25),
        mixed_precision={"enabled": True, "loss_scaler": scaler},
        batch={"gradient_accumulation_steps": 2},
        utils={"frozen_weights": ["0.bias"]},
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


@pytest.fixture
def saved(path):
    trainer = full_trainer()
    train(trainer, range(7))
    trainer.save_checkpoint(path)
    return trainer


def test_a_run_that_is_saved_killed_and_resumed_continues_bit_for_bit(path, executor):
    program = f"""
import os, signal
from test_checkpoint import *
trainer = full_trainer(on="ort:0")
train(trainer, range(7))
trainer.save_checkpoint({str(path)!r})
train(trainer, range(7, 9))
os.kill(os.getpid(), signal.SIGKILL)
"""
    environment = os.environ | {
        "PYTHONPATH": SEARCH_PATH,
        "TORCH_ORT_EXECUTOR": executor,
    }
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == -9
    device = f"ort:{INDICES[executor]}"
    whole = full_trainer(on=device)
    expected = {"losses": train(whole, range(20))[7:], **whole.state_dict()}
    assert 2 < whole.train_step_info.optimization_step < 10  # some overflowed

    resumed = full_trainer(seed=5, on=device)
    resumed.load_checkpoint(path)
    assert_same_bits({"losses": train(resumed, range(7, 20)), **resumed.state_dict()}, expected)


@pytest.mark.parametrize("config", [optim.SGDConfig, optim.AdamConfig, optim.LambConfig])
def test_a_state_dict_is_a_copy_that_restores_the_run(config, device):
    trainer = trainer_of(network(dropout=0.3), config(lr=0.05), device)
    train(trainer, range(3))
    state = trainer.state_dict()
    snapshot, expected = copy.deepcopy(state), train(trainer, range(3))
    trainer.load_state_dict(state)
    assert train(trainer, range(3)) == expected
    assert_same_bits(state, snapshot)
    assert set(state["optimizer"]["0.bias"]) == {"Step"} | (
        set() if config is optim.SGDConfig else {"Moment_1", "Moment_2"}
    )


def test_the_pytorch_format_goes_both_ways_with_tied_weights(path):
    def tied(seed):
        model = network(seed=seed)
        model[3].bias = model[0].bias
        return model

    trainer, model = trainer_of(tied(0)), tied(1)
    train(trainer, range(2))
    model.load_state_dict(trainer.state_dict(pytorch_format=True))
    trainer.save_checkpoint(path)
    from_module, from_file = trainer_of(tied(2)), trainer_of(tied(3))
    from_module.load_state_dict(model.state_dict())
    from_file.load_checkpoint(path)
    for other in from_module, from_file:
        assert_same_bits(weights(other), weights(trainer))


class Counting(optim._LRScheduler):
    def __init__(self):
        self.calls, self.rate = np.int64(0), np.float32(0.5)

    def get_lr(self, info):
        self.calls, self.rate = self.calls + 1, self.rate / 2
        return [self.rate]


def test_a_state_dict_has_a_users_scheduler_and_may_be_unfrozen():
    source = trainer_of(lr_scheduler=Counting(), utils={"frozen_weights": ["0.bias"]})
    train(source, range(2))
    target = trainer_of(lr_scheduler=(scheduler := Counting()))
    target.load_state_dict(source.state_dict())
    assert (scheduler.calls, scheduler.rate, scheduler.get_last_lr()) == (2, 0.125, [0.125])


def test_the_user_dict_comes_back(saved, path):
    notes = {"epoch": -(2**63), "best/loss": 0.1, "note": "naïve\0", "": float("inf")}
    saved.save_checkpoint(path, notes)
    for bad in ({"a": [1]}, {"a": 2**63}, {1: 1}):
        with pytest.raises(ValueError, match=r"user_dict|64 bits"):
            saved.save_checkpoint(path, bad)
    assert full_trainer().load_checkpoint(path) == notes


def test_the_optimizer_can_be_left_out(saved, path):
    size = path.stat().st_size
    saved.save_checkpoint(path, include_optimizer_states=False)
    assert path.stat().st_size < size * 0.7
    other = full_trainer(seed=1)
    other.load_checkpoint(path)
    assert_same_bits(weights(other), weights(saved))
    assert other.state_dict()["optimizer"]["0.weight"] == {"Step": 0}


@pytest.mark.parametrize(
    ("make", "message", "is_fatal"),
    [
        (lambda: trainer_of(network().append(nn.Linear(3, 3))), r"Missing: \['5.weight'", False),
        (lambda: trainer_of(network()[:4]), r"Unexpected: \['4.", False),
        (lambda: trainer_of(config=optim.LambConfig()), "that of AdamOptimizer", False),
        (lambda: trainer_of(network()[:4].append(nn.Linear(16, 2))), r"'4.\w+' was saved as", True),
        (lambda: trainer_of(network().double()), "the trainer's is torch.float64", True),
    ],
)
def test_a_mismatch_is_named_before_anything_changes(make, message, is_fatal, path):
    source, target = trainer_of(), make()
    train(source, range(2))
    source.save_checkpoint(path)
    before = target.state_dict()
    with pytest.raises(ValueError, match=message):
        target.load_checkpoint(path, strict=not is_fatal)
    assert_same_bits(target.state_dict(), before)
    if not is_fatal:
        target.load_checkpoint(path, strict=False)
        assert_same_bits(weights(target)["0.weight"], weights(source)["0.weight"])


def with_header(data, version, index_bytes):
    header = struct.pack("<8sIQ", data[:8], version, index_bytes)
    return header + struct.pack("<I", zlib.crc32(header)) + data[24:]


def with_a_huge_tensor(data):
    [length] = struct.unpack_from("<Q", data, 12)
    graph = onnx.GraphProto.FromString(data[24 : 24 + length])
    graph.initializer[0].dims[:] = [2**25, 2**25]
    index = graph.SerializeToString()
    rest = struct.pack("<I", zlib.crc32(index, 1)) + data[28 + length :]
    return with_header(data[:24] + index + rest, 1, len(index))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1], "truncated: the tensor"),
        (lambda data: data + b"\n", "more bytes follow"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum of the tensor"),
        (lambda data: b"PK\3\4" + data, "not a torch_ort checkpoint"),
        (lambda data: with_header(data, 2, 0), "version 2, which is newer"),
        (lambda data: with_header(data, 1, 2**50), f"its index has {2**50} bytes"),
        (with_a_huge_tensor, "truncated: the tensor"),
    ],
)
def test_a_damaged_file_is_refused_before_anything_changes(damage, message, saved, path):
    path.write_bytes(damage(path.read_bytes()))
    train(saved, range(3))
    before = saved.state_dict()
    with pytest.raises(ValueError, match=message):
        saved.load_checkpoint(path)
    assert_same_bits(saved.state_dict(), before)


def test_any_cut_and_any_flipped_bit_is_noticed(path):
    checkpoint.write(
        path, checkpoint.Contents({"w": checkpoint.Stored.of(torch.ones(3))}, {"p": 1.5})
    )
    data = path.read_bytes()
    for position, byte in enumerate(data):
        flips = [
            data[:position] + bytes([byte ^ 1 << bit]) + data[position + 1 :] for bit in range(8)
        ]
        for damaged in (data[:position], *flips):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="cannot load"):
                checkpoint.read(path)


def test_a_missing_file_or_folder_is_an_os_error(saved, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        saved.load_checkpoint(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        saved.save_checkpoint(tmp_path / "nowhere" / "run.ckpt")


def test_a_save_that_runs_out_of_space_leaves_the_previous_file(saved, path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    train(saved, range(2))
    for room in (0, 30, len(before) // 2, len(before) - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError) as raised:
                saved.save_checkpoint(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert raised.value.errno == errno.EFBIG
        assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def save_forever(path, ready):
    tensors = [torch.empty(2**15) for _ in range(32)]
    for number in range(1, 10**6):
        stored = {str(i): checkpoint.Stored.of(x.fill_(number)) for i, x in enumerate(tensors)}
        checkpoint.write(path, checkpoint.Contents(stored, {"number": number}))
        os.write(ready, b"!")


def kill_fifty_saves(path):
    interrupted = 0
    for _ in range(50):
        waiting, ready = os.pipe()
        if (child := os.fork()) == 0:
            save_forever(path, ready)
        os.close(ready)
        assert os.read(waiting, 1) == b"!"
        time.sleep(random.uniform(0, 0.03))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        interrupted += len(list(path.parent.iterdir())) - 1
        contents = checkpoint.read(path)
        assert len(contents.tensors) == 32
        assert all(
            (x.read() == contents.properties["number"]).all() for x in contents.tensors.values()
        )
    return interrupted


def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_file(path):
    program = f"from test_checkpoint import *; print(kill_fifty_saves(Path({str(path)!r})))"
    assert 10 < int(run_python(program, PYTHONPATH=SEARCH_PATH, OMP_NUM_THREADS="1")) <= 50


def test_a_checkpoint_goes_into_an_onnx_model(path, tmp_path):
    trainer, (x, labels) = trainer_of(network().insert(1, nn.BatchNorm1d(16))), batch(0)
    train(trainer, range(1))
    trainer.save_as_onnx(tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    train(trainer, range(3))
    trainer.save_checkpoint(path)
    session = onnxruntime.InferenceSession(
        load_checkpoint_to_model(path, model).SerializeToString()
    )
    [logits] = session.run(["logits"], {"x": x.numpy(), "label": labels.numpy()})
    assert_close(torch.tensor(logits), trainer.eval_step(x, labels)[1].cpu())

    [bias] = [each for each in model.graph.initializer if each.name == "0.bias"]
    bias.dims[0] = 15
    with pytest.raises(ValueError, match=r"'0.bias' is FLOAT \[16\].* but FLOAT \[15\]"):
        load_checkpoint_to_model(path, model)
    bias.name = "other"
    with pytest.raises(ValueError, match=r"no initializer.*'0.bias'"):
        load_checkpoint_to_model(path, model)


def test_a_file_of_version_1_opens_whole():
    """test/data/version_1.pt has what the trainer held, and its next losses."""
    expected = torch.load(HERE.parent / "data/version_1.pt")
    trainer = full_trainer(seed=9)
    assert trainer.load_checkpoint(HERE.parent / "data/version_1.ckpt") == {
        "epoch": 3,
        "best": 0.25,
        "name": "é",
    }
    assert_same_bits(trainer.state_dict(), expected["state"])
    assert train(trainer, range(7, 12)) == pytest.approx(expected["losses"], abs=2e-3)


@pytest.mark.parametrize(
    "name",
    [
        "last_lr/0",
        "loss_scaler/loss_scale",
        "accumulation/batches",
        "train_step_info/step",
        "train_step_info/fetches",
        "random_0/cpu",
    ],
)
def test_a_malformed_entry_is_refused_before_anything_changes(saved, path, name):
    contents, trainer = checkpoint.read(path), full_trainer(seed=1)
    if name in contents.tensors:
        contents.tensors[name] = checkpoint.Stored.of(contents.tensors[name].read().zero_())
    else:
        contents.properties[name] = "fast"
    checkpoint.write(path, contents)
    before, generator = copy.deepcopy(weights(trainer)), torch.get_rng_state()
    with pytest.raises(ValueError, match=name):
        trainer.load_checkpoint(path)
    assert_same_bits(weights(trainer), before)
    assert_same_bits(torch.get_rng_state(), generator)
    assert trainer.train_step_info.step == 0

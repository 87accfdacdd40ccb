import os
import socket
import subprocess
import sys

import pytest
import torch
from support import ranks
from support.training import assert_same_bits, network, train, trainer_of, weights
from torch.testing import assert_close

pytestmark = pytest.mark.xdist_group("distributed")


def launch(scenario, folder, processes=2):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        "-m",
        ranks.__name__,
        scenario,
        folder,
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    if processes > 1:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return [torch.load(path) for path in sorted(folder.glob("*.pt"))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(folder):
    return launch("run_all", folder)


def one_process():
    model = network()
    return ranks.loop(model, torch.optim.Adam(model.parameters()), "cpu")


@pytest.mark.parametrize("device", ["ort:0", "ort:1"])
def test_collectives_take_ort_tensors(device, results):
    first, second = [0, 1, 2, 3], [10, 11, 12, 13]
    shared = [10, 12, 14, 16], second, first + second
    assert [rank[f"collectives on {device}"] for rank in results] == [
        [first, shared[0], [0, 11, 12, 3], *shared[1:], [12, 13, 2, 3]],
        [second, shared[0], second, *shared[1:], [2, 3, 12, 13]],
    ]
    assert [rank["fallbacks"] for rank in results] == [{}, {}]


@pytest.mark.parametrize(
    "kind",
    ["on ort:0", "on ort:1", "with views", "with zero", "with ORTModule", "with ORTModule on ort"],
)
def test_two_ranks_under_ddp_match_one_process(kind, results):
    assert_close(results[0][f"ddp {kind}"], one_process())
    assert_close(results[1][f"ddp {kind}"], results[0][f"ddp {kind}"], atol=0, rtol=0)


def test_dtensor_fsdp2_and_tensor_parallelism_match_one_process(tmp_path):
    first, second = launch("run_sharded", tmp_path)
    for rank in first, second:
        assert rank["distributed_product"] == [[14, 38], [38, 126]]
        assert_close(rank["fully_sharded"], one_process())
        assert_close(rank["tensor_parallel"], one_process())
        assert rank["fallbacks"] == {}


def test_the_usual_recipe_needs_only_the_devices_name(tmp_path):
    first, second = launch("run_recipe", tmp_path)
    assert first["exchanged"] == [12, 13, 2, 3, 24, 26]
    assert second["exchanged"] == [2, 3, 12, 13, 4, 6]
    assert_close(first["pipelined"] + second["pipelined"], one_process())
    for rank in first, second:
        assert rank["names"] == ["rank 0", "rank 1"]
        assert rank["overlapped"] == [2, 2, 4, 4, 4, 4]
        assert_close(rank["ddp"], one_process())
        assert rank["fallbacks"] == {}


@pytest.mark.parametrize("name", ranks.TRAINERS)
def test_two_trainers_match_one_and_resume_bit_for_bit(name, results):
    alone = trainer_of(**ranks.TRAINERS[name])
    train(alone, range(6))
    for rank in results:
        state, resumed = rank[name]
        assert_close(state["model"]["full_precision"], weights(alone))
        assert_same_bits(resumed, state)


def test_reducing_after_accumulation_halves_the_collectives(results):
    each_batch, each_update = results[0]["reductions"]
    assert each_batch == 2 * each_update > 0


def test_zero_about_halves_each_ranks_optimizer_state(results):
    def size(state):
        return sum(x["Moment_1"].numel() for x in state["optimizer"].values())

    shards, whole = [size(rank["zero"][0]) for rank in results], size(results[0]["plain"][0])
    assert sum(shards) == whole and max(shards) < 0.6 * whole


def test_the_shards_load_into_one_process(results, folder):
    trainer = trainer_of(network(seed=3))
    with pytest.raises(ValueError, match="pass every rank's file"):
        trainer.load_checkpoint(folder / "zero_0.ckpt")
    with pytest.raises(ValueError, match="not shards of one checkpoint"):
        trainer.load_checkpoint(folder / "zero_0.ckpt", folder / "accumulating_1.ckpt")
    with pytest.raises(ValueError, match="gradients of its own"):
        trainer.load_checkpoint(folder / "reducing once_0.ckpt")
    trainer.load_checkpoint(folder / "zero_1.ckpt", folder / "zero_0.ckpt")
    train(trainer, range(3, 6))
    assert_close(weights(trainer), results[0]["zero"][0]["model"]["full_precision"])


def test_a_rank_that_dies_gives_the_other_an_error(tmp_path):
    [survivor] = launch("lose_a_rank", tmp_path)
    assert "peer" in survivor["error"]
    assert_same_bits(*survivor["weights"])


@pytest.mark.gpu
def test_nccl_runs_on_the_gpu(tmp_path):
    [rank] = launch("run_nccl", tmp_path, processes=1)
    assert rank["collectives"] == [[0, 1, 2, 3]] * 6
    assert (rank["names"], rank["exchanged"]) == (["on NCCL alone"], [2, 3, 2, 3, 4, 6])
    assert_close(rank["ddp"], one_process())
    assert_close(rank["fully_sharded"], one_process())

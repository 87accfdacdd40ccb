"""What each of test_distributed.py's processes runs. It saves what each scenario returns."""

import datetime
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel

import torch_ort.eager
from support.training import batch, network, trainer_of
from torch_ort.training import ORTModule, optim

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ZERO = {"deepspeed_zero_optimization": {"stage": 1}}
TRAINERS = {
    "plain": {},
    "accumulating": {"batch": {"gradient_accumulation_steps": 2}},
    "reducing once": {
        "batch": {"gradient_accumulation_steps": 2},
        "distributed": {"allreduce_post_accumulation": True},
    },
    "zero": {"distributed": ZERO},
    "zero with lamb": {
        "distributed": ZERO,
        "config": optim.LambConfig([{"params": ["0.bias"], "lr": 0.1}], 0.01),
        "lr_scheduler": optim.LinearWarmupLRScheduler(9),
    },
}


def share(step, device="cpu"):
    return [x.chunk(SIZE)[RANK].to(device) for x in batch(step)]


def loop(model, optimizer, device, batch_of=None):
    for step in range(5):
        x, labels = (batch_of or share)(step, device)
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return [p.detach().cpu() for p in whole]


def fully_sharded(mesh):
    model = network().to("ort")
    for module in model[0], model:
        fully_shard(module, mesh=mesh)
    return loop(model, torch.optim.Adam(model.parameters()), "ort")


def tensor_parallel(mesh):
    plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(network().to("ort"), mesh, plan)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    return loop(model, optimizer, "ort", lambda step, to: [x.to(to) for x in batch(step)])


def distributed_product(mesh):
    x = distribute_tensor(torch.arange(8.0).view(2, 4).to("ort"), mesh, [Shard(1)])
    return (x @ x.T).full_tensor().tolist()


def data_parallel(device, wrap=lambda model: model, sharded=False, **options):
    model = DistributedDataParallel(wrap(network(seed=RANK).to(device)), **options)
    weights = list(model.parameters())
    optimizer = (
        ZeroRedundancyOptimizer(weights, torch.optim.Adam) if sharded else torch.optim.Adam(weights)
    )
    return loop(model, optimizer, device)


def collectives(device):
    def mine():
        return torch.arange(4.0, device=device) + 10 * RANK

    summed, viewed, sent, gathered = mine(), mine(), mine(), torch.empty(4 * SIZE, device=device)
    before = summed * 1
    dist.all_reduce(summed, async_op=True).wait()
    dist.all_reduce(viewed[1:3], dist.ReduceOp.MAX)
    dist.broadcast(sent, SIZE - 1)
    dist.all_gather_into_tensor(gathered, mine())
    passed = mine()
    if SIZE > 1:
        requests = dist.irecv(passed[:2], 1 - RANK), dist.isend(passed[2:], 1 - RANK)
        for request in requests:
            request.wait()
    dist.barrier()
    return [x.tolist() for x in (before, summed, viewed, sent, gathered, passed)]


def with_trainer(options, path):
    def fit(trainer, steps):
        for step in steps:
            trainer.train_step(*share(step))
        return trainer.state_dict()

    trainer = trainer_of(network(seed=RANK), on="ort", **options)
    fit(trainer, range(3))
    trainer.save_checkpoint(path)
    state = fit(trainer, range(3, 6))
    resumed = trainer_of(network(seed=7), on="ort", **options)
    resumed.load_checkpoint(path)
    return state, fit(resumed, range(3, 6))


def reductions(name):
    trainer = trainer_of(on="ort", **TRAINERS[name])
    with torch.profiler.profile() as profile:
        for step in range(4):
            trainer.train_step(*share(step))
    return sum(event.name == "c10d::allreduce_" for event in profile.events())


def run_all(folder):
    results = {
        name: with_trainer(options, folder / f"{name}_{RANK}.ckpt")
        for name, options in TRAINERS.items()
    }
    results["reductions"] = [reductions(name) for name in ("accumulating", "reducing once")]
    torch_ort.set_device(1, "cuda-host")
    for device in "ort:0", "ort:1":
        results[f"collectives on {device}"] = collectives(device)
        results[f"ddp on {device}"] = data_parallel(device)
    results["ddp with views"] = data_parallel(
        "ort", gradient_as_bucket_view=True, bucket_cap_mb=1e-4
    )
    results["ddp with zero"] = data_parallel("ort", sharded=True)
    results["ddp with ORTModule"] = data_parallel("cpu", ORTModule)
    results["ddp with ORTModule on ort"] = data_parallel("ort", ORTModule)
    return results


def run_sharded(_folder):
    dist.init_process_group()
    mesh = dist.device_mesh.init_device_mesh("ort", (SIZE,))
    return {
        each.__name__: each(mesh) for each in (distributed_product, fully_sharded, tensor_parallel)
    }


def exchange(device):
    """Into a part of a tensor, and into a whole one."""
    mine, whole = torch.arange(4.0, device=device) + 10 * RANK, torch.zeros(2, device=device)
    peer = (RANK + 1) % SIZE
    batch = [(dist.irecv, mine[:2]), (dist.isend, mine[2:]), (dist.irecv, whole)]
    batch.append((dist.isend, mine[2:] * 2))
    for request in dist.batch_isend_irecv([dist.P2POp(op, x, peer) for op, x in batch]):
        request.wait()
    return mine.tolist() + whole.tolist()


def pipelined(device):
    layers = network().to(device)
    own = (layers[:2], layers[2:])[RANK]
    stage = pipelining.PipelineStage(own, RANK, SIZE, device)
    schedule = pipelining.ScheduleGPipe(stage, 2, F.cross_entropy)
    optimizer = torch.optim.Adam(own.parameters())
    for step in range(5):
        x, labels = (each.to(device) for each in batch(step))
        schedule.step(x) if RANK == 0 else schedule.step(target=labels)
        optimizer.step()
        optimizer.zero_grad()
    return [p.detach().cpu() for p in own.parameters()]


def overlapped(device, folder):
    """Rank 1 joins in only once rank 0 has had its future, and has computed something else."""
    x, signal = torch.full((4,), RANK + 1.0, device=device), folder / "computed"
    while RANK == 1 and not signal.exists():
        time.sleep(0.01)
    dist.all_reduce(x, async_op=True).get_future()
    other = torch.ones(2, device=device).mul(2).tolist()
    signal.touch()
    return other + (x + 1).tolist()


def run_recipe(folder):
    """What a script for torchrun does on CUDA, with the device's name changed."""
    device = torch.device("ort", int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device), device_id=device)
    torch.ort.set_device(device)
    names = [None] * SIZE
    dist.all_gather_object(names, f"rank {RANK}")
    results = {
        "names": names,
        "collectives": collectives(device),
        "exchanged": exchange(device),
        "ddp": data_parallel(device, device_ids=[device.index], process_group=dist.new_group()),
    }
    if SIZE > 1:
        torch_ort.set_device(2, "cuda-host")
        results |= {"pipelined": pipelined(device), "overlapped": overlapped("ort:2", folder)}
    return results


def run_nccl(folder):
    results = run_recipe(folder)
    dist.destroy_process_group()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=0)
    dist.all_gather_object(results["names"], "on NCCL alone")
    mesh = dist.device_mesh.init_device_mesh("ort", (1, 1), mesh_dim_names=("a", "b"))
    return results | {"fully_sharded": fully_sharded(mesh["a"])}


def lose_a_rank(_folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
    trainer = trainer_of(on="ort")
    trainer.train_step(*share(0))
    if RANK == 1:
        os._exit(0)
    before = trainer.state_dict(pytorch_format=True)
    try:
        trainer.train_step(*share(1))
    except RuntimeError as error:
        return {"error": str(error), "weights": (before, trainer.state_dict(pytorch_format=True))}


if __name__ == "__main__":
    scenario, folder = globals()[sys.argv[1]], Path(sys.argv[2])
    torch.save(
        {**scenario(folder), "fallbacks": torch_ort.stats()["fallbacks"]}, folder / f"{RANK}.pt"
    )
    dist.destroy_process_group()

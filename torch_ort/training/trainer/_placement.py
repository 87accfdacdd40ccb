"""Finds the trainer's device, and its peers."""

import re

import torch
import torch.distributed as dist

from torch_ort._claim import claim
from torch_ort._native import ops, traits_on
from torch_ort.training.trainer._options import Distributed


def _bound_to_cpu() -> int:
    """A device that computes on the host, as the "cpu" executor does."""
    indices = range(ops.max_devices())
    for index in indices:
        traits = traits_on(torch.device("ort", index))
        if traits["calls_kernels"] and not traits["is_asynchronous"]:
            return index
    ops.set_device(indices[-1], "cpu", {})
    return indices[-1]


def choose_device(name: str, local_rank: int) -> tuple[torch.device, torch.device]:
    """The "ort" device to compute on, and the device on which to return results."""
    if not re.fullmatch(r"cpu|(ort|cuda)(:\d+)?", name):
        raise ValueError(f"device.id must be 'ort[:N]', 'cuda[:N]' or 'cpu', not '{name}'")
    claim()
    named = torch.device(name)
    if named.type == "cpu":
        return torch.device("ort", _bound_to_cpu()), named
    index = (
        named.index if named.index is not None else local_rank if torch.cuda.is_available() else 0
    )
    if named.type == "cuda" and not traits_on(torch.device("ort", index))["uses_gpu_memory"]:
        ops.set_device(index, "cuda", {})
    return torch.device("ort", index), torch.device(named.type, index)


def join_peers(options: Distributed, device: torch.device) -> None:
    """Starts the default process group, unless the program has."""
    rank, size = options.world_rank, options.world_size
    if size > 1 and not dist.is_initialized():
        backend = "nccl" if ops.memory_device(device.index).type == "cuda" else "gloo"
        dist.init_process_group(backend, rank=rank, world_size=size)
    if size > 1 and (dist.get_rank(), dist.get_world_size()) != (rank, size):
        raise ValueError(
            f"the options make this rank {rank} of {size}, but in the process group it is rank "
            f"{dist.get_rank()} of {dist.get_world_size()}"
        )

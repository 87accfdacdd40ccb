"""Gives each process group a backend for "ort": the one for the memory that the device is in."""

import functools
import inspect
from typing import Any

import torch

from torch_ort._device import module as device_module
from torch_ort._native import ops, traits_on
from torch_ort._private import GROUP_BATCH_END, GROUP_MAKER, share_backend
from torch_ort._support.patching import after_import, around, target


def default_collectives() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


def _memory_of(index: int) -> torch.device:
    """Unlike ops.memory_device(), this does not bind the device to an executor."""
    is_on_gpu = traits_on(torch.device("ort", index))["uses_gpu_memory"]
    return torch.device("cuda", index) if is_on_gpu else torch.device("cpu")


def _make_groups_for_the_device(c10d: Any) -> None:
    make_group = target(c10d, GROUP_MAKER)

    @functools.wraps(make_group)
    def make(*arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(make_group).bind(*arguments, **keywords)
        named: Any = call.arguments.get("device_id")
        is_ours = named is not None and named.type == "ort"
        memory = _memory_of(named.index if is_ours else device_module.current_device())
        if is_ours:
            call.arguments["device_id"] = memory if memory.type == "cuda" else None
        group, store = make_group(*call.args, **call.kwargs)
        backends = c10d.BackendConfig(call.arguments["backend"]).get_device_backend_map()
        if (
            isinstance(group, c10d.ProcessGroup)
            and memory.type in backends
            and "ort" not in backends
        ):
            share_backend(group, memory, c10d.Backend.backend_type_map.get(backends[memory.type]))
        return group, store

    setattr(c10d, GROUP_MAKER, make)


def _finish_batches(c10d: Any) -> None:
    end_batch = target(c10d.ProcessGroup, GROUP_BATCH_END)

    def end(group: Any, device: torch.device) -> Any:
        work = end_batch(group, device)
        if ops.has_staged_receives():
            work.wait()  # which only orders the streams
            ops.finish_staged_receives()
        return work

    setattr(c10d.ProcessGroup, GROUP_BATCH_END, end)


def _adapt(c10d: Any) -> None:
    @around(c10d.BackendConfig, "__init__")
    def _(initialize: Any, config: Any, /, backend: Any) -> None:
        initialize(config, default_collectives() if backend == c10d.Backend.UNDEFINED else backend)

    c10d.Backend.default_device_backend_map["ort"] = default_collectives()
    _make_groups_for_the_device(c10d)
    _finish_batches(c10d)


def register() -> None:
    after_import("torch.distributed.distributed_c10d", _adapt)

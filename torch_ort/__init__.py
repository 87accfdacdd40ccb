"""A PyTorch device and compiler backend that runs ONNX on fused CUDA kernels or ONNX Runtime."""

from collections.abc import Mapping
from typing import TypedDict, cast

import torch

from torch_ort._claim import claim as _claim
from torch_ort._explain import Report, explain
from torch_ort._export import export
from torch_ort._native import ops as _ops

__all__ = [
    "Report",
    "Stats",
    "device",
    "executor",
    "explain",
    "export",
    "reset_stats",
    "set_device",
    "stats",
]


class Stats(TypedDict):
    ops_recorded: int
    graphs_run: int
    graphs_lowered: int
    graphs_compiled: int
    graphs_specialized: int
    kernels_compiled: int
    kernel_launches: int
    kernel_bytes: int
    library_calls: int
    fallbacks: dict[str, int]


def device(index: int = 0) -> torch.device:
    """Returns `ort:index`, and claims the name as `import torch_ort.eager` does."""
    _claim()
    _ops.executor(index)  # rejects an index that no device has
    return torch.device("ort", index)


def set_device(index: int, executor: str, options: Mapping[str, object] | None = None) -> None:
    """Binds `ort:index`, before its first use, to "cuda", "cpu", "cuda-host" or a provider."""
    _ops.set_device(index, executor, {name: str(value) for name, value in (options or {}).items()})


def executor(index: int = 0) -> str:
    """The name of the executor that `ort:index` runs on."""
    return str(_ops.executor(index))


def stats() -> Stats:
    """What has happened since the import or the last `reset_stats()`, on every device."""
    counters, fallbacks = _ops.stats()
    return cast(Stats, {**counters, "fallbacks": fallbacks})


def reset_stats() -> None:
    _ops.reset_stats()


# Where there is a GPU, a claim would break backward() on CUDA tensors, so it has to be asked for.
if not torch.cuda.is_available():
    _claim()

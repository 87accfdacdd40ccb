"""A PyTorch device and compiler backend that runs ONNX on fused CUDA kernels or ONNX Runtime."""

from collections.abc import Mapping
from importlib.resources import files
from typing import TYPE_CHECKING, Any, TypedDict, cast

import torch

from torch_ort._claim import claim as _claim
from torch_ort._diagnostics.explain import Report, explain
from torch_ort._diagnostics.explain import not_replayed as _not_replayed
from torch_ort._diagnostics.memory_profile import profile_memory
from torch_ort._export import export
from torch_ort._integrations import hf_accelerate as _hf_accelerate
from torch_ort._jit import jit
from torch_ort._native import find_provider_plugins as _find_provider_plugins
from torch_ort._native import ops as _ops
from torch_ort._quantization import quantize
from torch_ort._torchscript import register_ort_as_torch_jit_executor

if TYPE_CHECKING:
    from torch_ort._onnx.model import Source
    from torch_ort._onnx.module import OnnxModule
    from torch_ort.training import DebugOptions, LogLevel, ORTModule

__all__ = [
    "DebugOptions",
    "LogLevel",
    "ORTModule",
    "Report",
    "Stats",
    "cmake_prefix_path",
    "device",
    "executor",
    "explain",
    "export",
    "from_native",
    "jit",
    "load_onnx",
    "profile_memory",
    "quantize",
    "register_ort_as_torch_jit_executor",
    "reset_stats",
    "set_device",
    "stats",
    "to_native",
]

cmake_prefix_path = str(files("torch_ort") / "lib" / "cmake")


def __getattr__(name: str) -> Any:
    if name not in ("DebugOptions", "LogLevel", "ORTModule"):
        raise AttributeError(f"module 'torch_ort' has no attribute '{name}'")
    from torch_ort import training  # which takes seconds

    return getattr(training, name)


class Stats(TypedDict):
    ops_recorded: int
    calls_replayed: int
    graphs_run: int
    graphs_lowered: int
    graphs_bound: int
    graphs_compiled: int
    graphs_specialized: int
    graphs_replayed: int
    launches_updated: int
    kernels_compiled: int
    kernel_launches: int
    kernel_bytes: int
    library_calls: int
    library_bytes: int
    library_flops: int
    copied_bytes: int
    fallbacks: dict[str, int]
    not_replayed: dict[str, int]


def device(index: int = 0) -> torch.device:
    """Returns `ort:index`, and claims the name as `import torch_ort.eager` does."""
    _claim()
    _ops.executor(index)  # rejects an index that no device has
    return torch.device("ort", index)


def set_device(index: int, executor: str, options: Mapping[str, object] | None = None) -> None:
    """Binds `ort:index`, before its first use, to an executor, such as "cuda" or "cpu".

    It claims the device, as `device()` does.
    """
    _claim()
    _find_provider_plugins()
    _ops.set_device(index, executor, {name: str(value) for name, value in (options or {}).items()})


def executor(index: int = 0) -> str:
    """The name of the executor that `ort:index` runs on."""
    return str(_ops.executor(index))


def to_native(tensor: torch.Tensor) -> torch.Tensor:
    """A cpu or cuda tensor on the memory of an "ort" tensor. Each sees the other's writes."""
    return cast(torch.Tensor, _ops.to_native(tensor.detach()))


def from_native(tensor: Any, index: int = 0) -> torch.Tensor:
    """A tensor on `ort:index` on the memory of a cpu or cuda tensor, or of any DLPack array."""
    _claim()
    native = tensor.detach() if isinstance(tensor, torch.Tensor) else torch.from_dlpack(tensor)
    return cast(torch.Tensor, _ops.from_native(native, index))


def load_onnx(path_or_model: "Source") -> "OnnxModule":
    """An ONNX model, given as a path, as bytes or as a `ModelProto`, as a module on the CPU.

    The module takes the model's inputs by position or name, and returns a tensor for one output and
    a tuple for more. Its parameters are the model's weights, and `save_onnx(path)` writes it back.
    """
    from torch_ort._onnx.module import OnnxModule  # which imports onnx

    return OnnxModule(path_or_model)


def stats() -> Stats:
    """What has happened since the import or the last `reset_stats()`, on every device."""
    counters, fallbacks = _ops.stats()
    return cast(Stats, {**counters, "fallbacks": fallbacks, "not_replayed": dict(_not_replayed)})


def reset_stats() -> None:
    """Sets every counter of `stats()` to zero."""
    _ops.reset_stats()
    _not_replayed.clear()


_hf_accelerate.offer_compile_backend()

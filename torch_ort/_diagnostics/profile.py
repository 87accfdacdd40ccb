"""Takes a profile: the host's time by phase, and the time of ops by source line."""

import contextlib
import enum
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from torch_ort._native import ops
from torch_ort._private import without_dispatch_modes


class Phase(enum.Enum):
    """As in backend/engine/profile.h, and in the same order."""

    STEPS = "running kernels"
    FALLBACKS = "fallbacks to PyTorch's kernels"
    TRANSFERS = "copying to and from the device"
    PLANNING = "lowering, planning and compiling graphs"
    LAUNCHING = "starting graphs: allocating memory and packing weights"
    RECORDING = "recording ops"
    PROFILING = "the profile's own work"


class Kind(enum.IntEnum):
    """As in backend/engine/profile.h."""

    COMPUTE = 0
    COPY = 1
    FALLBACK = 2
    TRANSFER = 3
    WHOLE_GRAPH = 4


@dataclass(frozen=True)
class Row:
    """All the calls of one op from one line, with the same shapes."""

    line: str  # "file:number", or empty if it is not known
    is_backward: bool
    kind: Kind
    op: str
    shapes: list[list[int]]
    calls: int  # of kernels; an op may take several
    seconds: float
    flops: int
    copied_bytes: int
    fused: list[str]  # the other ops whose time is included


@dataclass
class Profile:
    """It is filled in when the block of `profile()` ends."""

    seconds: float = 0.0  # from the backend's first work on
    seconds_before: float = 0.0
    phases: dict[Phase, float] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)


_running: list[Profile] = []


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Times the device and `torch.compile`, in all threads. It cuts no trace itself."""
    result, start = Profile(), time.perf_counter()
    ops.start_profile()
    _running.append(result)
    try:
        yield result
    finally:
        _running.clear()
        whole = time.perf_counter() - start
        with without_dispatch_modes():
            result.seconds, phases, rows = ops.stop_profile()
        result.seconds_before = max(whole - result.seconds, 0.0)
        result.phases = dict(zip(Phase, phases, strict=True))
        result.rows = [Row(line, back, Kind(kind), *rest) for line, back, kind, *rest in rows]


def start_fallback() -> float | None:
    """A compiled graph calls this before an op that PyTorch runs, and `end_fallback` after it."""
    return time.perf_counter() if _running else None


def end_fallback(start: float | None, op: str, line: str, operands: Sequence[object]) -> None:
    if start is None:
        return
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)
    seconds = time.perf_counter() - start
    with without_dispatch_modes():
        ops.add_fallback_time(op, line, [list(tensor.shape) for tensor in tensors[:3]], seconds)

import contextlib
import functools
import os
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import torch
from torch import fx

from torch_ort._native import ops
from torch_ort._private import without_dispatch_modes
from torch_ort._support.files import replace_file

_ROLES = "input", "intermediate", "output"
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_LIBRARIES = tuple(
    f"{Path(each).parent}{os.sep}" for each in (torch.__file__, Path(__file__).parent, os.__file__)
)


@functools.lru_cache(maxsize=4096)
def is_library_file(name: str) -> bool:
    is_generated = name.startswith(("<eval_with_key>", "<frozen"))
    in_standard_library = name.startswith(_LIBRARIES[2]) and "site-packages" not in name
    return is_generated or in_standard_library or name.startswith(_LIBRARIES[:2])


def is_library(frame: FrameType) -> bool:
    return is_library_file(frame.f_code.co_filename)


def line_of_node(node: fx.Node) -> str:
    """The user's innermost line in the stack that was traced, or nothing if there is none."""
    for file, number in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")):
        if not is_library_file(file):
            return f"{file}:{number}"
    return ""


def user_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return "a thread with no code of yours"
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


torch.library.impl("torch_ort::user_line", "default", user_line)


def line_that_raised(error: BaseException) -> str:
    """The user's last line on the way to the error."""
    frames = [each for each in traceback.walk_tb(error.__traceback__) if not is_library(each[0])]
    return f"{frames[-1][0].f_code.co_filename}:{frames[-1][1]}" if frames else user_line()


@dataclass(frozen=True)
class Buffer:
    """Memory that a graph uses, from one of its kernels or library calls to another."""

    role: str  # "input", "intermediate" or "output"
    op: str  # the ONNX op that computes it
    bytes: int
    first_step: int
    last_step: int


@dataclass(frozen=True)
class Graph:
    """One run of a graph."""

    source_line: str
    ops: str
    why_cut: str
    why_compiled: str
    outputs_in_place: int  # written over the old values of their storages
    model: bytes = field(repr=False)
    kernels: list[str] = field(repr=False)
    buffers: list[Buffer] = field(repr=False)

    def __str__(self) -> str:
        return (
            f"{self.ops}\n  at {self.source_line}\n"
            f"  cut because {self.why_cut}\n  {self.why_compiled}"
        )


@dataclass(frozen=True)
class Fallback:
    source_line: str
    op: str


@dataclass(frozen=True)
class Call:
    """One call of a function that `jit` may replay."""

    source_line: str
    function: str
    why_not_replayed: str  # empty if it was

    def __str__(self) -> str:
        how = (
            f"not replayed, since {self.why_not_replayed}" if self.why_not_replayed else "replayed"
        )
        return f"{self.function}, {how}\n  at {self.source_line}"


@dataclass
class Report:
    """What ran inside `explain()`. It is filled in when the block ends."""

    graphs: list[Graph] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"graphs: {len(self.graphs)}, fallbacks: {len(self.fallbacks)}"]
        lines += [f"graph {number}: {graph}" for number, graph in enumerate(self.graphs)]
        lines += [f"fallback: {each.op}\n  at {each.source_line}" for each in self.fallbacks]
        lines += [f"call: {each}" for each in self.calls]
        return "\n".join(lines)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes graph_N.onnx for each graph, and graph_N_kernel_K.cu for each of its kernels."""
        target = Path(folder)
        target.mkdir(parents=True, exist_ok=True)
        for number, graph in enumerate(self.graphs):
            replace_file(target / f"graph_{number}.onnx", graph.model)
            for index, source in enumerate(graph.kernels):
                replace_file(target / f"graph_{number}_kernel_{index}.cu", source.encode())


open_reports: dict[int, Report] = {}
not_replayed = Counter[str]()


def note_call(function: str, why_not_replayed: str) -> None:
    if why_not_replayed:
        not_replayed[why_not_replayed] += 1
    for report in list(open_reports.values()):
        report.calls.append(Call(user_line(), function, why_not_replayed))


def _fill(report: Report, started: int) -> None:
    for line, names, cut, work, model, kernels, in_place, lives in ops.stop_explaining(started):
        if not cut:
            report.fallbacks.append(Fallback(line, names))
            continue
        buffers = [Buffer(_ROLES[role], *rest) for role, *rest in lives]
        onnx = model.numpy().tobytes()
        report.graphs.append(Graph(line, names, cut, work, in_place, onnx, kernels, buffers))


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Collects each graph, fallback and jitted call, in all threads. It cuts no trace itself."""
    report = Report()
    started = ops.start_explaining()
    open_reports[id(report)] = report
    try:
        yield report
    finally:
        del open_reports[id(report)]
        with without_dispatch_modes():
            _fill(report, started)

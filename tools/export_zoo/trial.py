"""Exports a subject with one exporter, and checks the file in a stock ONNX Runtime session."""

import contextlib
import io
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor

import torch_ort
from export_zoo.subject import Subject
from torch_ort._export.signature import Call, as_real, results_of
from torch_ort._export.verification import from_ort, to_ort

# Ours is the default. That of torch.onnx.export has fused attention, and so its fastest files.
OPSETS = {"torch_ort": None, "torch.onnx": 23}


@dataclass
class Outcome:
    # "right"; "refused" by the exporter; "fails" to load or run; "wrong" in silence;
    # "no sample"; or "not tried"
    verdict: str
    detail: str = ""
    seconds: float = 0  # of processor time
    nodes: int = 0


class _Flat(torch.nn.Module):
    """torch.onnx.export takes no cache, so it is lent our flattening of arguments and results."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.call, self.module = call, call.module
        self.eval()

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [leaf.tensor for leaf in results_of(self.call(inputs))]


def _call(subject: Subject, index: int) -> Call:
    return Call(subject.model, *subject.calls[index], None)


def _ours(subject: Subject, path: Path, opset: int | None) -> None:
    args, kwargs = subject.calls[0]
    axes = subject.dynamic_axes
    torch_ort.export(subject.model, args, path, axes, kwargs=kwargs, opset_version=opset)


def _theirs(subject: Subject, path: Path, opset: int | None) -> None:
    call = _call(subject, 0)
    axes = call.axes(subject.dynamic_axes)[0]
    shapes = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes)
    with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
        torch.onnx.export(
            _Flat(call),
            tuple(x.clone(memory_format=torch.contiguous_format) for x in call.examples),
            path,
            dynamo=True,
            dynamic_shapes=(shapes,) if any(axes) else None,
            opset_version=opset,
            external_data=False,
            verbose=False,
        )


EXPORTERS = {"torch_ort": _ours, "torch.onnx": _theirs}


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def feed(session: onnxruntime.InferenceSession, subject: Subject, index: int) -> dict[str, Any]:
    slots = zip(session.get_inputs(), _call(subject, index).examples, strict=True)
    return {slot.name: to_ort(x) for slot, x in slots}


def _compare(actual: Sequence[Any], subject: Subject, index: int) -> None:
    call = _call(subject, index)
    with torch.no_grad():
        results = results_of(call([x.clone() for x in call.examples]))
    assert len(actual) == len(results), f"{len(actual)} outputs for {len(results)} results"
    for value, leaf in zip(actual, results, strict=True):
        got, expected = from_ort(value), as_real(leaf.tensor)
        if not subject.has_values:
            got, expected = torch.zeros_like(got), torch.zeros_like(expected)
        is_real = expected.is_floating_point() and expected.numel() > 0
        largest = expected.abs().nan_to_num(0, 0, 0).max().item() if is_real else 0
        rtol = 1e-3 if is_real else 0
        torch.testing.assert_close(got, expected, rtol=rtol, atol=1e-4 * largest, equal_nan=True)


def _count(graph: onnx.GraphProto) -> int:
    inner = (x.g for node in graph.node for x in node.attribute if x.HasField("g"))
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(_count, inner))


def _summary(error: BaseException) -> str:
    while error.__cause__ is not None and not isinstance(error, NotImplementedError):
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def try_subject(subject: Subject, exporter: str, path: Path, opset: int | None) -> Outcome:
    start = time.process_time()
    try:
        EXPORTERS[exporter](subject, path, opset)
    except Exception as error:
        return Outcome("refused", _summary(error))
    outcome = Outcome("right", "", time.process_time() - start, _count(onnx.load(path).graph))
    try:
        session = open_session(path)
        for index in range(len(subject.calls)):
            inputs = feed(session, subject, index)
            _compare(session.run_with_ort_values(None, inputs), subject, index)
    except Exception as error:
        outcome.verdict = "wrong" if isinstance(error, AssertionError) else "fails"
        outcome.detail = _summary(error)
    return outcome


def try_subjects(subjects: Sequence[Subject], exporter: str, path: Path) -> Outcome:
    """The first outcome that is not right, or else their sums."""
    total = Outcome("right" if subjects else "no sample")
    for subject in subjects:
        outcome = try_subject(subject, exporter, path, OPSETS[exporter])
        if outcome.verdict != "right" and exporter == "torch.onnx":
            # Its default opset is an older one, at which it may do better.
            outcome = try_subject(subject, exporter, path, None)
        if outcome.verdict != "right":
            return outcome
        total.seconds += outcome.seconds
        total.nodes += outcome.nodes
    return total


def relative_speed(subject: Subject, ours: Path, theirs: Path) -> float:
    """From the quickest of 15 alternating laps, of about 20 ms of processor time each."""
    sessions = [open_session(path) for path in (ours, theirs)]
    feeds = [feed(session, subject, 0) for session in sessions]

    def lap(side: int, runs: int) -> float:
        start = time.process_time()
        for _ in range(runs):
            sessions[side].run_with_ort_values(None, feeds[side])
        return (time.process_time() - start) / runs

    runs = max(round(0.02 / max(lap(0, 3), lap(1, 3))), 1)
    mine, other = map(min, zip(*((lap(0, runs), lap(1, runs)) for _ in range(15)), strict=True))
    return float(other / mine)

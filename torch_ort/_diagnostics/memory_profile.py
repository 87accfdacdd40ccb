import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_ort._diagnostics.explain import Graph, explain


def _chrome_trace(graph: Graph) -> dict[str, Any]:
    """Its clock counts the graph's steps, as microseconds."""
    events: list[dict[str, Any]] = []
    changes: dict[int, int] = {}
    for row, buffer in enumerate(graph.buffers):
        start, end = buffer.first_step, buffer.last_step + 1
        details = {"bytes": buffer.bytes, "op": buffer.op}
        events.append(
            {"ph": "X", "name": buffer.op, "cat": buffer.role, "ts": start, "dur": end - start}
            | {"pid": 0, "tid": row, "args": details}
        )
        changes[start] = changes.get(start, 0) + buffer.bytes
        changes[end] = changes.get(end, 0) - buffer.bytes
    live = 0
    for step, change in sorted(changes.items()):
        live += change
        events.append({"ph": "C", "name": "live", "ts": step, "pid": 0, "args": {"bytes": live}})
    return {"traceEvents": events, "otherData": {"ops": graph.ops, "source": graph.source_line}}


@contextlib.contextmanager
def profile_memory(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a new folder in `folder`, which at the end gets a Chrome trace of each graph's run."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    own = Path(tempfile.mkdtemp(prefix="memory_", dir=folder))
    try:
        with explain() as report:
            yield own
    finally:
        for number, graph in enumerate(report.graphs):
            trace = json.dumps(_chrome_trace(graph))
            (own / f"run_{number:04}.json").write_text(trace, encoding="utf-8")

"""Includes point one way: from a folder in this list to itself, or to one before it."""

import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = [
    "runtime/graph",
    "runtime/support",
    "runtime/aten",
    "runtime",
    "runtime/checkpoint",
    "runtime/ort",
    "runtime/export",
    "runtime/plan",
    "runtime/library",
    "runtime/run",
    "runtime/cpu/kernels",
    "runtime/cpu/simd",
    "runtime/cpu/tiles",
    "runtime/cpu/calls",
    "runtime/cpu",
    "runtime/cuda/device",
    "runtime/cuda/kernel",
    "runtime/cuda",
    "aten_ops",
    "aten_ops/rules",
    "aten_ops/onnx_forms",
    "backend/engine",
    "backend/lazy",
    "backend/device",
    "backend/ops",
    "backend/replay",
    "backend/compile",
    "backend/export",
    "backend",
]
# Any part of the backend may include these, and they include nothing of ours.
COMMON = {
    "backend/torch_ort.h",
    "backend/bytes.h",
    "backend/fork_safe_mutex.h",
    "backend/on_claim.h",
}
WITHOUT_PYTORCH = ("runtime/graph", "runtime/plan", "runtime/cuda/kernel", "aten_ops/rules")

SOURCES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for top in ("runtime", "aten_ops", "backend")
    for path in (ROOT / top).rglob("*")
    if path.suffix in (".h", ".cpp")
}
INCLUDES = {
    name: set(re.findall(r'#include "(.*)"', text)) & set(SOURCES) for name, text in SOURCES.items()
}


def layer_of(name):
    return LAYERS.index(str(Path(name).parent))


def test_no_file_includes_one_from_a_later_folder():
    edges = [(name, other) for name, others in INCLUDES.items() for other in others - COMMON]
    assert len(edges) > 200
    assert [(name, other) for name, other in edges if layer_of(other) > layer_of(name)] == []
    assert not any(INCLUDES[name] for name in COMMON)


def test_no_two_modules_need_each_other():
    """A module is a header with its source file. The graph's ops and their simplifier recurse."""
    needs = {}
    for name, others in INCLUDES.items():
        if name.startswith(("runtime/graph", "runtime/ort")):
            continue
        module = Path(name).with_suffix("")
        needs.setdefault(module, set()).update({Path(x).with_suffix("") for x in others} - {module})
    assert set(graphlib.TopologicalSorter(needs).static_order()) >= set(needs)  # or it raises


def test_the_graph_the_planner_and_the_rules_know_nothing_of_pytorch():
    pytorch = re.compile(r"#include <(ATen|c10|torch)/")
    plain = {name: text for name, text in SOURCES.items() if name.startswith(WITHOUT_PYTORCH)}
    assert plain and [name for name, text in plain.items() if pytorch.search(text)] == []

"""Lets AOTAutograd keep its graphs on disk, so that a later process need not trace them again.

What is stored is the ATen graph. Lowering it takes little time, and depends on the executor.
"""

import contextlib
import contextvars
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from torch_ort._private import (
    OpOverload,
    OutputCode,
    aot_config,
    inductor_config,
    op_name,
    pickle_graph,
    unpickle_graph,
)

Function = Callable[..., Any]
# A process's first key takes PyTorch as long as tracing about half this many calls does, since it
# imports Inductor and hashes Triton.
FEWEST_CALLS = 600
_TRAINING_FACTOR = 2.5


@dataclass
class Loader:
    """How one call of the backend makes functions of graphs, whether they are new or stored."""

    # Its arguments are "inference", "forward" or "backward", and what gives the graph.
    compile: Callable[[str, Callable[[], fx.GraphModule]], Function]
    can_prune: bool = False  # as backward.can_prune() said of the backward graph


_loader = contextvars.ContextVar[Loader]("loader")


class StoredGraph(OutputCode):  # type: ignore[misc]
    """Saved artifacts hold this class by its name."""

    def __init__(self, loader: Loader, kind: str, module: fx.GraphModule) -> None:
        super().__init__()
        self._boxed_call = True  # which wrappers copy only from an instance
        self._kind, self._can_prune = kind, loader.can_prune
        self._graph: Any = module
        self._function: Any = loader.compile(kind, lambda: module)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self._function(*inputs)

    def prepare_for_serialization(self) -> None:
        if not isinstance(self._graph, bytes):
            self._graph = pickle_graph(self._graph)
        self._function = None

    def post_compile(self, *_unused: Any) -> None:
        loader = _loader.get()
        loader.can_prune = self._can_prune
        self._function = loader.compile(self._kind, functools.partial(unpickle_graph, self._graph))

    def set_triton_bundle(self, _bundle: Any) -> None:
        pass


@contextlib.contextmanager
def loading_with(loader: Loader) -> Iterator[None]:
    token = _loader.set(loader)
    try:
        yield
    finally:
        _loader.reset(token)


def is_saving_an_artifact() -> bool:
    """Whether the backend was called by `aot_compile`."""
    return bool(aot_config.force_autograd_cache)


@functools.cache
def _our_version() -> list[tuple[str, int, int]]:
    package = Path(__file__).parents[1]
    patterns = "*.py", "_fx/*.py", "_integrations/flex_attention.py", "lib/*.so"
    files = [file for pattern in patterns for file in package.glob(pattern)]
    return [(x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in sorted(files)]


def _targets_in(module: fx.GraphModule) -> set[Any]:
    graphs = (x.graph for x in module.modules() if isinstance(x, fx.GraphModule))
    return {node.target for graph in graphs for node in graph.nodes if node.op == "call_function"}


def is_worth_storing(module: fx.GraphModule, trains: bool) -> bool:
    calls = sum(node.op.startswith("call") for node in module.graph.nodes)
    return calls * (_TRAINING_FACTOR if trains else 1) >= FEWEST_CALLS and _is_cacheable(module)


def _is_cacheable(module: fx.GraphModule) -> bool:
    """A custom op's sizes and derivative are code that no key covers."""
    names = (x.name() if isinstance(x, OpOverload) else op_name(x) for x in _targets_in(module))
    return all(name is None or name.startswith("aten::") for name in names)


@contextlib.contextmanager
def keyed(module: fx.GraphModule, settings: object) -> Iterator[None]:
    """Adds to AOTAutograd's key all else that a trace depends on. `settings` are the backend's."""
    kinds = ("cpu", "cuda", "ort") if hasattr(torch, "ort") else ("cpu", "cuda")
    casts = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds]
    libraries = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    modes = casts, libraries, torch.is_inference_mode_enabled(), torch.get_default_dtype()
    tag = _our_version(), settings, modes, None if _is_cacheable(module) else uuid.uuid4()
    ours = {
        f"{x.__module__}.{x.__name__}": ""
        for x in _targets_in(module)
        if (getattr(x, "__module__", None) or "").startswith("torch_ort.")
    }
    marked = inductor_config.unsafe_marked_cacheable_functions | ours
    general: Any = torch.compiler.config
    with (
        general.patch(cache_key_tag=f"{general.cache_key_tag} {tag}"),
        inductor_config.patch(unsafe_marked_cacheable_functions=marked, freezing=False),
        # An entry is written once it has a backward graph, which must happen in this block.
        aot_config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True),
    ):
        yield

"""Traces a function, and any gradients that it takes, into functional ATen ops."""

import contextlib
import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import DimDynamic

from torch_ort._fx.assumptions import Shapes
from torch_ort._fx.expansions import expansions
from torch_ort._fx.preparation import plain_cpu_ops
from torch_ort._fx.steering import Steering
from torch_ort._private import (
    ConstantSource,
    FunctionalTensorMode,
    dispatch_functionalize,
    exporting,
    trace_symbolically,
    tree_leaves,
)


@contextlib.contextmanager
def attributes_restored(module: torch.nn.Module) -> Iterator[None]:
    """A tensor that a module cached while it was traced would have no values. Its hooks go back
    too, since Transformers installs some once, and notes that in an attribute."""
    own = [vars(each) for each in module.modules()]
    kinds = dict, OrderedDict, defaultdict, set, list, deque
    inner = [x for each in own for x in each.values() if type(x) in kinds]
    saved = [(x, copy.copy(x)) for x in (*own, *inner)]
    try:
        yield
    finally:
        for container, before in saved:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(before)


class Tracer:
    """Unlike `torch.export`, it keeps the backward methods of custom autograd Functions.

    It traces for the CPU, wherever the examples are.
    """

    def __init__(self, shapes: Shapes | None = None, steering: Steering | None = None) -> None:
        self._shapes = shapes or Shapes()
        self._steering = steering or Steering()
        self._mode = self._shapes.fake_mode()
        self._sizes: dict[str, Any] = {}

    @property
    def axis_names(self) -> dict[str, str]:
        return {str(size): name for name, size in self._sizes.items()}

    def size(self, name: str, example: int) -> Any:
        """The symbolic size of this name. Python code that branches on it sees the example."""
        if name not in self._sizes:
            hint = max(example, 2)  # 0 and 1 would be taken for constants
            source = ConstantSource(f"size_{len(self._sizes)}")
            symbol = self._shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
            self._sizes[name] = self._shapes.create_symintnode(symbol, hint=hint)
        return self._sizes[name]

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        with self._mode:
            return torch.empty(shape, dtype=dtype, device="cpu")

    def like(self, example: torch.Tensor, axes: Mapping[int, str] | None = None) -> torch.Tensor:
        shape = list(example.shape)
        for axis, name in (axes or {}).items():
            shape[axis] = self.size(name, shape[axis])
        return self.tensor(shape, example.dtype)

    def trace(
        self, function: Callable[..., Sequence[torch.Tensor]], inputs: Sequence[torch.Tensor]
    ) -> tuple[list[fx.Node], list[fx.Node]]:
        """The nodes of the inputs and of the results. What the function writes is dropped."""

        def steered(*arguments: torch.Tensor) -> list[torch.Tensor]:
            with self._steering.tracing():
                return list(map(self._steering.current, function(*arguments)))

        functional = dispatch_functionalize(steered, FunctionalTensorMode())
        # Libraries ask whether they are being traced before they branch on a tensor's values.
        with exporting(), plain_cpu_ops():
            module = trace_symbolically(lambda xs: functional(*xs), expansions(), list(inputs))
        graph = module.graph
        return graph.find_nodes(op="placeholder"), tree_leaves(graph.output_node().args)

    def require_dynamic_sizes(self) -> None:
        for name, size in self._sizes.items():
            if size.node.expr.is_number:
                raise ValueError(
                    f"the axis '{name}' cannot be dynamic: the model needs {size} there"
                )


def gradients(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    output_gradients: Sequence[torch.Tensor] | None = None,
) -> Sequence[torch.Tensor]:
    """With zeros for the inputs that no output depends on."""
    if not outputs or not inputs:
        return [torch.zeros_like(x) for x in inputs]
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(outputs, inputs, output_gradients, materialize_grads=True)

"""Finds a language model's head with its cross entropy in Dynamo's graph, and does them by blocks.

The loss and its gradients come from one op, in which the logits are never whole. If the graph also
returns the logits, they are computed when someone reads them.
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torch_ort._fx.deferred import defer
from torch_ort._fx.head_loss import head_loss
from torch_ort._native import ops
from torch_ort._private import example_size, is_traceable_wrapper_subclass, is_transformed

Function = Callable[..., Sequence[Any]]

RESHAPES = ("view", "reshape", "flatten", torch.reshape, torch.flatten)
COPIES = ("float", "to", "contiguous", "clone")
SCALINGS = (operator.mul, operator.truediv)
TANHS = ("tanh", torch.tanh)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _results(graph: fx.Graph) -> list[Any]:
    results: Any = graph.output_node().args[0]
    return [*results]


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and not (is_traceable_wrapper_subclass(x) or is_transformed(x))


def _is_slicing(node: fx.Node) -> bool:
    if node.target is not operator.getitem:
        return False
    index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
    return all(item is ... or isinstance(item, slice) for item in index)


def _source(node: Any) -> fx.Node | None:
    """The operand whose rows the node picks, casts or transforms, if that is all that it does."""
    if not isinstance(node, fx.Node) or not node.args:
        return None
    x, y = _example(node.args[0]), _example(node)
    if not (_is_plain(x) and _is_plain(y) and x.device == y.device and y.grad_fn is not None):
        return None
    if str(x.shape[-1:]) != str(y.shape[-1:]) or y.dtype not in (x.dtype, torch.float32):
        return None
    if node.target in SCALINGS:
        fits = isinstance(node.args[1], int | float) and 0 < abs(node.args[1]) < torch.inf
    else:
        fits = node.target in (*RESHAPES, *COPIES, *TANHS) or _is_slicing(node)
    reads_one = not any(isinstance(_example(each), Tensor) for each in node.all_input_nodes[1:])
    return node.all_input_nodes[0] if fits and reads_one else None


def _path_to(node: Any) -> list[fx.Node]:
    """The node, after all that it comes from by such steps."""
    path = [node]
    while (earlier := _source(path[0])) is not None:
        path.insert(0, earlier)
    return path


@dataclass
class _Head:
    loss: fx.Node
    options: dict[str, Any]  # of the cross entropy
    path: list[fx.Node]  # from the linear layer to the logits
    returned: list[fx.Node] = field(default_factory=list)  # from there to a result of the graph
    scale: float = 1.0
    cap: float = 0.0

    def fold_transforms(self) -> bool:
        for node in self.path[1:]:
            if node.target in TANHS:
                if self.cap:
                    return False
                self.cap = 1.0
            elif node.target in SCALINGS:
                scaling: Any = node.target
                name = "cap" if self.cap else "scale"
                setattr(self, name, scaling(getattr(self, name), node.args[1]))
        return True

    def has_no_other_use(self) -> bool:
        """But for one result, which needs no more than the linear layer's operands."""
        ours = [
            path for path in map(_path_to, _results(self.loss.graph)) if path[0] is self.path[0]
        ]
        self.returned = ours[0] if ours else []
        inside = {*self.path, *self.returned}
        allowed = {*inside, self.loss, self.loss.graph.output_node()}
        return (
            len(ours) <= 1
            and all(len(node.all_input_nodes) == 1 for node in self.returned[1:])
            and all(allowed.issuperset(node.users) for node in inside)
        )


def _match(loss: fx.Node) -> _Head | None:
    bound = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
    bound.apply_defaults()
    options = bound.arguments
    head = _Head(loss, options, _path_to(options["input"]))
    linear, target = head.path[0], _example(options["target"])
    if linear.target is not F.linear or linear.kwargs or _example(loss).grad_fn is None:
        return None
    logits, weight = _example(options["input"]), _example(linear.args[1])
    reshapes = [i for i, node in enumerate(head.path) if node.target in RESHAPES]
    fits = (
        all(_is_plain(_example(node)) for node in (*linear.all_input_nodes, options["target"]))
        and (logits.dim(), weight.dim(), target.dim(), target.dtype) == (2, 2, 1, torch.int64)
        and all(_example(bias).shape == weight.shape[:1] for bias in linear.all_input_nodes[2:])
        and _example(linear).dtype in (torch.float32, torch.float16, torch.bfloat16)
        and all(options[name] is None for name in ("weight", "size_average", "reduce"))
        and options["reduction"] in ("mean", "sum")
        and isinstance(options["ignore_index"], int)
        and isinstance(options["label_smoothing"], int | float)
        and not (reshapes and any(map(_is_slicing, head.path[reshapes[0] :])))
    )
    if not (fits and head.fold_transforms() and head.has_no_other_use()):
        return None
    *batch, words = map(example_size, _example(linear).shape)
    return (
        head if ops.is_large_head(math.prod(batch), example_size(weight.size(1)), words) else None
    )


def _as_module(path: Sequence[fx.Node], operand_count: int) -> fx.GraphModule:
    graph = fx.Graph()
    operands = tuple(graph.placeholder(f"x{i}") for i in range(operand_count))
    last = graph.call_function(F.linear, operands)
    for node in path[1:]:
        if node.target == "to":  # which may name the device that it is on
            last = graph.call_method("to", (last, _example(node).dtype))
        else:
            last = graph.create_node(node.op, node.target, (last, *node.args[1:]), node.kwargs)
    graph.output(last)
    return fx.GraphModule({}, graph)


def _rewrite(head: _Head, executor: str) -> list[fx.Node]:
    """Returns copies of the linear layer's operands, which no later write changes."""
    linear, options, graph = head.path[0], head.options, head.loss.graph
    with graph.inserting_before(linear):
        copying = {"dtype": _example(linear).dtype, "copy": True}
        given = (x for x in linear.args if x is not None)
        operands = [graph.call_method("to", (x,), copying) for x in given]
    with graph.inserting_before(head.loss):
        hidden = operands[0]
        for node in filter(_is_slicing, head.path):
            hidden = graph.call_function(operator.getitem, (hidden, node.args[1]))
        settings = options["ignore_index"], float(options["label_smoothing"]), head.scale, head.cap
        bias = operands[2] if len(operands) > 2 else None
        arguments = hidden, operands[1], bias, options["target"], options["reduction"] == "mean"
        loss = graph.call_function(head_loss, (*arguments, *settings, executor))
        loss = graph.call_method("to", (loss, _example(head.loss).dtype))
    loss.meta = head.loss.meta
    head.loss.replace_all_uses_with(loss)
    graph.erase_node(head.loss)
    return operands


def by_blocks(module: fx.GraphModule, executor: str) -> Callable[[Function], Function]:
    """Changes the graph, and returns what makes its compiled function give the old results."""
    graph, output = module.graph, module.graph.output_node()
    count, postponed = len(_results(graph)), []
    for loss in graph.find_nodes(op="call_function", target=F.cross_entropy):
        if (head := _match(loss)) is None:
            continue
        operands = _rewrite(head, executor)
        if head.returned:
            results = _results(graph)
            position, extras = results.index(head.returned[-1]), len(results)
            results[position] = operands[0]
            results += operands[1:]
            output.args = (tuple(results),)
            compute = _as_module(head.returned, len(operands)).forward
            postponed.append((compute, [position, *range(extras, len(results))]))
        for node in sorted({*head.path, *head.returned}, reverse=True):
            graph.erase_node(node)
        module.recompile()

    def restore_results(function: Function) -> Function:
        def run(*inputs: Any) -> Sequence[Any]:
            values = [*function(*inputs)]
            for compute, positions in postponed:
                values[positions[0]] = defer(compute, [values[i] for i in positions])
            return values[:count]

        hidden_from_dynamo: Function = torch.compiler.disable(run)
        return hidden_from_dynamo if postponed else function

    return restore_results

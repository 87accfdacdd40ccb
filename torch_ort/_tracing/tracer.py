"""Traces a function, and any gradients that it takes, into functional ATen ops.

The graph is right at every size of its dynamic axes, 0 and 1 included, unless the size breaks one
of its assumptions. A trace holds Dynamo's lock, since PyTorch's tracers share global state.
"""

import contextlib
import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.fx import traceback

from torch_ort._fx.segment import example_of, tensors_of
from torch_ort._private import (
    FunctionalTensorMode,
    compile_lock,
    dispatch_functionalize,
    exporting,
    first_expression,
    plain_cpu_ops,
    trace_symbolically,
    tree_leaves,
    without_dynamo,
)
from torch_ort._support.thread_patches import replaced
from torch_ort._tracing.assumptions import assumptions_of, in_words
from torch_ort._tracing.conversions import passing_for_numbers, symbolic_conversions
from torch_ort._tracing.decisions import Case, Decisions
from torch_ort._tracing.expansions import expansions
from torch_ort._tracing.small_sizes import Branches, unless
from torch_ort._tracing.steering import Steering

Function = Callable[..., Sequence[Tensor]]
# A larger graph is not put under an If just because a slice such as `x[-1:]` may find no element.
_FEW_NODES = 100


def _restore(container: Any, before: Any) -> None:
    """Without emptying one that is as it was, since another thread may be running the module."""
    if isinstance(container, dict):
        for key in container.keys() - before.keys():
            del container[key]
        if [*container] != [*before]:
            container.clear()
        container.update(before)
    elif [*map(id, container)] != [*map(id, before)]:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


@contextlib.contextmanager
def attributes_restored(module: torch.nn.Module) -> Iterator[None]:
    """A tensor that a module cached while it was traced would have no values. Its hooks go back
    too, since Transformers installs some once, and notes that in an attribute."""
    with compile_lock:
        own = [vars(each) for each in module.modules()]
        kinds = dict, OrderedDict, defaultdict, set, list, deque
        inner = [x for each in own for x in each.values() if type(x) in kinds]
        saved = [(x, copy.copy(x)) for x in (*own, *inner)]
        try:
            yield
        finally:
            for container, before in saved:
                _restore(container, before)


def to_graph(
    function: Callable[[list[Tensor]], Any], fakes: list[Tensor], line: Callable[[], str]
) -> fx.Graph:
    """Each node notes the `line()` of the user's code that it comes from."""

    class Graph(fx.Graph):
        def create_node(self, *arguments: Any, **keywords: Any) -> fx.Node:
            node = super().create_node(*arguments, **keywords)
            node.meta["stack_trace"] = line()
            return node

    with (
        compile_lock,
        exporting(),  # Libraries ask for this before they branch on a tensor's values.
        without_dynamo(),
        plain_cpu_ops(),
        # Annotations are global, and would fail the guards of other threads' compiled functions.
        replaced(traceback, "annotate", contextlib.nullcontext),
    ):
        return trace_symbolically(function, expansions(), Graph, fakes).graph


class Size(NamedTuple):
    """A dynamic one."""

    name: str
    example: int
    key: Hashable  # which tells apart sizes of one name


class Input(NamedTuple):
    shape: Sequence[int | Size]
    dtype: torch.dtype


@dataclass
class _Attempt:
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    steering: Steering
    sizes: dict[Size, Any]

    @property
    def symbols(self) -> dict[str, sympy.Symbol]:
        return {x.name: x for x in map(first_expression, self.sizes.values())}

    def fixed_sizes(self) -> list[Size]:
        return [size for size, traced in self.sizes.items() if traced.node.expr.is_number]

    def assumptions(self) -> list[Any]:
        return assumptions_of(map(example_of, self.inputs))

    def refuses(self, cases: Collection[Case]) -> bool:
        """Whatever the other sizes are, which may be 0 too."""
        values = {x: sympy.Dummy(integer=True, nonnegative=True) for x in self.symbols.values()}
        values |= {self.symbols[name]: sympy.Integer(n) for name, n in cases}
        try:
            return any(x.xreplace(values) is sympy.false for x in self.assumptions())
        except ZeroDivisionError:
            return True

    def text(self) -> list[str]:
        """Of all that the outputs are computed with."""
        live = {*self.outputs}
        for node in reversed(self.outputs[0].graph.nodes):
            live.update(node.all_input_nodes if node in live else ())
        numbers = {node: i for i, node in enumerate(sorted(x for x in live if tensors_of(x)))}

        def describe(node: fx.Node) -> Any:
            return ("node", numbers[node]) if node in numbers else example_of(node)

        calls = (
            (x.target, fx.map_arg((x.args, x.kwargs), describe), example_of(x)) for x in numbers
        )
        return [*map(str, calls), str([*map(describe, self.outputs)]), str(self.assumptions())]


class Tracer:
    """Unlike `torch.export`, it keeps the backward methods of custom autograd Functions.

    It traces for the CPU, wherever the examples are.
    """

    steering: Steering  # of the trace that is running, and afterwards of the one that was kept

    def __init__(
        self, steer: Callable[[Decisions], Steering] = Steering, has_branches: bool = True
    ) -> None:
        """Without `has_branches`, the graph refuses the sizes that would need an If."""
        self._steer, self._has_branches = steer, has_branches
        self._sizes: dict[Hashable, Size] = {}

    @property
    def axis_names(self) -> dict[str, str]:
        return {self.symbol(size).name: size.name for size in self._kept.sizes}

    def symbol(self, size: Size) -> sympy.Symbol:
        return first_expression(self._kept.sizes[size])

    def size(self, name: str, example: int, key: Hashable = None) -> Size:
        return self._sizes.setdefault(key or name, Size(name, example, key))

    def like(self, example: Tensor, axes: Mapping[int, str] | None = None) -> Input:
        shape: list[int | Size] = list(example.shape)
        for axis, name in (axes or {}).items():
            shape[axis] = self.size(name, example.size(axis))
        return Input(shape, example.dtype)

    def trace(
        self, function: Function, inputs: Sequence[Input]
    ) -> tuple[list[fx.Node], list[fx.Node]]:
        """The nodes of the inputs and of the results. What the function writes is dropped. It may
        be called several times, and the first call is for sizes of 2 or more."""
        self._function, self._inputs = function, inputs
        with compile_lock, contextlib.ExitStack() as patches:
            kept = self._first_attempt(patches)
            apart = refused = set() if kept.fixed_sizes() else self._treated_apart(kept)
            # A branch may fix the size of another axis. Then fewer of them are tried.
            for cases in [apart, {x for x in apart if x[1] == 1}] if self._has_branches else []:
                if cases and not (branched := self._attempt(cases=cases)).fixed_sizes():
                    kept, refused = branched, apart - cases
                    break
        decisions = kept.steering.decisions
        refused = refused | {(name, 0) for name in decisions.wrong_at_zero}
        needed = [x for x in sorted(refused) if not kept.refuses([x])]
        decisions.assumed.update((unless([x], kept.symbols), None) for x in needed)
        self._kept, self.steering = kept, kept.steering
        return kept.inputs, kept.outputs

    def require_dynamic_sizes(self) -> None:
        for size in self._kept.fixed_sizes():
            place = self.steering.decisions.fixed_at.get(self.symbol(size).name)
            raise ValueError(
                f"the axis '{size.name}' cannot be dynamic: the model needs "
                f"{self._kept.sizes[size]} there" + (f", at {place}" if place else "")
            )
        for term, place in self.steering.decisions.fixed_fractions.items():
            raise ValueError(
                "the axes cannot be dynamic: the model needs a plain number for "
                f"{in_words(term, self.axis_names)}, at {place}"
            )

    def _first_attempt(self, patches: contextlib.ExitStack) -> _Attempt:
        """Traces again with symbolic `int()`, `float()` and `len()` wherever they fixed a size."""
        first = attempt = self._attempt()
        patched: set[int] = set()
        while (found := attempt.steering.decisions.converting).keys() - patched:
            if not patched:
                patches.enter_context(passing_for_numbers())
            for key in found.keys() - patched:
                patches.enter_context(symbolic_conversions(found[key]))
                patched.add(key)
            try:
                attempt = self._attempt()
            except Exception:  # The code needs a plain number after all, as NumPy does.
                patches.close()
                return first
        return attempt

    def _attempt(self, supposed: Collection[Case] = (), cases: Collection[Case] = ()) -> _Attempt:
        """With the answers for the `supposed` sizes, and a branch for each of the `cases`."""
        decisions = Decisions(supposed)
        steering = self.steering = self._steer(decisions)
        sizes = {size: decisions.size(size.example) for size in self._sizes.values()}
        with decisions.fake_mode():
            fakes = [
                torch.empty([sizes.get(n, n) for n in x.shape], dtype=x.dtype, device="cpu")  # type: ignore[arg-type]
                for x in self._inputs
            ]
        refused: list[frozenset[Case]] = []

        def once(*arguments: Tensor) -> list[Tensor]:
            steering.restart()
            return list(map(steering.current, self._function(*arguments)))

        def steered(*arguments: Tensor) -> list[Tensor]:
            with steering.tracing():
                if not cases:
                    return once(*arguments)
                branches = Branches(once, decisions, arguments)
                results = branches.trace(arguments, frozenset(cases))
                refused.extend(branches.refused)
                return results

        functional = dispatch_functionalize(steered, FunctionalTensorMode())
        graph = to_graph(lambda xs: functional(*xs), fakes, lambda: steering.line)
        inputs, outputs = graph.find_nodes(op="placeholder"), tree_leaves(graph.output_node().args)
        attempt = _Attempt(inputs, outputs, steering, sizes)
        decisions.assumed.update((unless(x, attempt.symbols), None) for x in refused)
        return attempt

    def _treated_apart(self, general: _Attempt) -> set[Case]:
        """The cases in which the function does something else, if it is told that they hold."""
        apart: set[Case] = set()
        if len(general.outputs[0].graph.nodes) <= _FEW_NODES:
            wrong = ((name, 0) for name in general.steering.decisions.wrong_at_zero)
            apart.update(x for x in wrong if not general.refuses([x]))
        tried = [(general.steering.decisions, True)]  # each with whether it gave the same graph
        pending = [frozenset({x}) for x in sorted(general.steering.decisions.asked)]
        seen, text = set(), general.text() if pending else []
        while pending:
            cases = pending.pop(0)
            if cases in seen or not apart.isdisjoint(cases) or general.refuses(cases):
                continue
            seen.add(cases)
            outcome = next((each for each in tried if each[0].would_repeat(cases)), None)
            if outcome is None:
                try:
                    is_same = self._attempt(supposed=cases).text() == text
                except Exception:
                    is_same = False
                tried.append(outcome := (self.steering.decisions, is_same))
            if outcome[1]:
                names = dict(cases)
                pending += [cases | {x} for x in sorted(outcome[0].asked) if x[0] not in names]
            else:
                apart |= cases
        return apart


def gradients(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    output_gradients: Sequence[Tensor] | None = None,
) -> Sequence[Tensor]:
    """With zeros for the inputs that no output depends on."""
    if not outputs or not inputs:
        return [torch.zeros_like(x) for x in inputs]
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(outputs, inputs, output_gradients, materialize_grads=True)

"""The backend behind `torch.compile(backend="ort")`."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_ort._fx import backward, caching, heads, intermediates, recomputing
from torch_ort._fx.attention import unify_attention
from torch_ort._fx.caching import Loader, StoredGraph
from torch_ort._fx.checking import checked
from torch_ort._fx.layouts import pin_layouts
from torch_ort._fx.masks import simplify_masks
from torch_ort._fx.partition import partition
from torch_ort._fx.preparation import decompositions, unify_casts
from torch_ort._fx.resampling import unify_resampling
from torch_ort._integrations import hf_compiling
from torch_ort._native import find_provider_plugins, ops, traits_on
from torch_ort._private import (
    SerializableAOT,
    SerializableCallable,
    SerializableCompiler,
    aot_autograd,
    aot_config,
    dynamo_config,
    is_traceable_wrapper_subclass,
    keep_saved_tensors,
)

OPTIONS = ("executor", "freeze")
# Whether each of PyTorch's modes lets a GPU replay graphs. No mode has anything to tune.
MODES = {
    "default": True,
    "reduce-overhead": True,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": False,
}

Function = Callable[..., Any]

hf_compiling.register()


def check_cuda_autograd(inputs: Sequence[Any]) -> None:
    trains_on_cuda = any(
        isinstance(x, torch.Tensor) and x.is_cuda and x.requires_grad for x in inputs
    )
    if trains_on_cuda and torch.is_grad_enabled() and hasattr(torch, "ort"):
        raise RuntimeError(
            'This process has claimed the "ort" device, so PyTorch cannot run backward() on CUDA '
            'tensors. Either move the model to "ort", or do not import torch_ort.eager. For '
            "inference, use torch.no_grad()."
        )


def check_memory(executor: str, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """The CPU runs the parts of a GPU's model that are there, but not a model that is all there."""
    values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
    is_all_on_cpu = all(x.is_cpu for x in values if isinstance(x, torch.Tensor))
    has_data = any(isinstance(x, torch.Tensor) and x.dim() > 0 for x in inputs)
    if ops.traits_of(executor)["uses_gpu_memory"] and is_all_on_cpu and has_data:
        raise ValueError(
            f"the executor '{executor}' cannot run a graph whose tensors are in cpu memory"
        )


def without_replays(function: Function) -> Function:
    def run(*inputs: Any) -> Any:
        before = ops.allow_replays(False)
        try:
            return function(*inputs)
        finally:
            ops.allow_replays(before)

    return run


@dataclass(eq=False)
class Compiler:
    executor: str = ""
    freeze: bool = False
    # May wrap what each "inference", "forward" or "backward" graph was compiled to.
    observe: Callable[[str, Function], Function] = lambda _kind, function: function
    replays: bool = True

    def compile_aten(self, kind: str, module: fx.GraphModule) -> Function:
        if kind == "backward":
            unify_casts(module)
        compiled = partition(module, self.executor, self.freeze).forward
        if ops.is_checking():
            compiled = checked(module, compiled, self.executor)
        return self.observe(kind, compiled if self.replays else without_replays(compiled))

    def loader(self) -> Loader:
        def compile_kind(kind: str, graph: Callable[[], fx.GraphModule]) -> Function:
            compile_module = functools.partial(self.compile_aten, kind)
            if kind == "backward":
                return backward.pruning(graph, compile_module)
            return compile_module(graph())

        return Loader(compile_kind)

    def aot_arguments(self, loader: Loader | None = None, stores: bool = False) -> dict[str, Any]:
        """What AOTAutograd needs to hand its graphs to this compiler."""

        def compile_graph(kind: str, module: fx.GraphModule, _inputs: Any) -> Any:
            if kind != "backward":
                unify_casts(module)
            if kind == "inference":
                simplify_masks(module)
            elif kind == "forward":
                keep_saved_tensors()
            return StoredGraph(loader or self.loader(), kind, module)

        def compiler_of(kind: str) -> Any:
            compiler = functools.partial(compile_graph, kind)
            return SerializableCompiler(StoredGraph, compiler) if stores else compiler

        return {
            "inference_compiler": compiler_of("inference"),
            "fw_compiler": compiler_of("forward"),
            "bw_compiler": compiler_of("backward"),
            "decompositions": decompositions(),
        }

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Function:
        check_cuda_autograd(inputs)
        check_memory(self.executor, module, inputs)
        pin_layouts(module, inputs)
        unify_attention(module)
        unify_resampling(module)
        devices = {x.device for x in inputs if isinstance(x, torch.Tensor)}
        traits = [traits_on(device, self.executor) for device in devices]
        recomputes = any(each["recomputes"] for each in traits)
        trains = torch.is_grad_enabled() and any(
            isinstance(x, torch.Tensor) and x.requires_grad for x in inputs
        )
        loader, is_saved = self.loader(), caching.is_saving_an_artifact()
        stores = is_saved or (caching.is_worth_storing(module, trains) and not ops.is_checking())
        settings = self.aot_arguments(loader, stores)
        if recomputes:
            settings["decompositions"] = decompositions() | recomputing.decompositions()

        watching = intermediates.watching(module) if trains else None
        by_blocks = trains and recomputes and not ops.is_checking() and not is_saved
        restore_results = heads.by_blocks(module, self.executor) if by_blocks else None
        # A graph that has no backward pass writes the inputs that it mutates by itself, in place.
        settings["keep_inference_input_mutations"] = not trains and not ops.is_checking()

        def split(joint: fx.GraphModule, *arguments: Any, **keywords: Any) -> Any:
            simplify_masks(joint)
            graphs = recomputing.split(joint, *arguments, recomputes=recomputes, **keywords)
            loader.can_prune = backward.can_prune(graphs[1])
            return graphs

        # These read the backward graph or its arguments as AOTAutograd made them.
        needs_zeros = (
            ops.is_checking()
            or dynamo_config.compiled_autograd
            or any(
                is_traceable_wrapper_subclass(node.meta.get("example_value"))
                for node in module.graph.nodes
            )
        )
        # As PyTorch advises, backward() is taken to be called outside autocast.
        with (
            aot_config.patch(backward_pass_autocast="off"),
            caching.keyed(module, sorted(map(repr, traits)))
            if stores
            else contextlib.nullcontext(),
            caching.loading_with(loader),
        ):
            compiled: Function = aot_autograd(**settings, partition_fn=split)(module, inputs)
        passing_none = backward.passing_none if loader.can_prune and not needs_zeros else None
        wrappers = [*filter(None, (passing_none, restore_results, watching))]
        return Artifact(self, compiled, wrappers) if is_saved else _wrapped(compiled, wrappers)


def _wrapped(function: Function, wrappers: Sequence[Function]) -> Function:
    return functools.reduce(lambda inner, wrap: wrap(inner), wrappers, function)


class Artifact(SerializableCallable):  # type: ignore[misc]
    """What `aot_compile` saves of the backend's work. Its files hold this class by its name."""

    def __init__(self, compiler: Compiler, traced: Function, wrappers: Sequence[Function]) -> None:
        self._options = compiler.executor, compiler.freeze, compiler.replays
        self._traced, self._wrappers = traced, wrappers
        self._function = _wrapped(traced, wrappers)

    def __call__(self, *inputs: Any) -> Any:
        return self._function(*inputs)

    @classmethod
    def serialize_compile_artifacts(cls, artifact: "Artifact") -> bytes:
        traced = SerializableAOT.serialize_compile_artifacts(SerializableAOT(artifact._traced))
        return pickle.dumps((artifact._options, traced, artifact._wrappers))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Artifact":
        (executor, freeze, replays), traced, wrappers = pickle.loads(data)
        if executor:
            find_provider_plugins()
        compiler = Compiler(executor, freeze, replays=replays)
        with caching.loading_with(compiler.loader()):
            return cls(compiler, SerializableAOT.deserialize_compile_artifacts(traced), wrappers)


def compile_graph(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Function:
    mode = mode or "default"
    if mode not in MODES:
        raise ValueError(f"the ort backend has no mode '{mode}'; its modes are {', '.join(MODES)}")
    options = options or {}
    for name in options:
        if name not in OPTIONS:
            raise ValueError(f"unknown option '{name}'; the valid ones are {', '.join(OPTIONS)}")
    executor, freeze = str(options.get("executor") or ""), options.get("freeze", False)
    if not isinstance(freeze, bool):
        raise ValueError(f"the option 'freeze' must be True or False, not {freeze!r}")
    if executor:
        find_provider_plugins()
        ops.check_executor_name(executor)
    return Compiler(executor, freeze, replays=MODES[mode])(graph_module, example_inputs)

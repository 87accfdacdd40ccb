"""The backend behind `torch.compile(backend="ort")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from torch_ort._fx.checking import checked
from torch_ort._fx.partition import partition
from torch_ort._fx.preparation import decompositions, unify_attention, unify_casts
from torch_ort._native import ops

OPTIONS = ("executor", "freeze")


def _executor_among(options: Mapping[str, Any]) -> str:
    for name in options:
        if name not in OPTIONS:
            raise ValueError(f"unknown option '{name}'; the valid ones are {', '.join(OPTIONS)}")
    if not isinstance(options.get("freeze", False), bool):
        raise ValueError(f"the option 'freeze' must be True or False, not {options['freeze']!r}")
    executor = str(options.get("executor") or "")
    if executor:
        ops.check_executor_name(executor)
    return executor


def _check_cuda_autograd(inputs: Sequence[Any]) -> None:
    trains_on_cuda = any(
        isinstance(x, torch.Tensor) and x.is_cuda and x.requires_grad for x in inputs
    )
    if trains_on_cuda and torch.is_grad_enabled() and hasattr(torch, "ort"):
        raise RuntimeError(
            'This process has claimed the "ort" device, so PyTorch cannot run backward() on CUDA '
            'tensors. Either move the model to "ort", or do not import torch_ort.eager. For '
            "inference, use torch.no_grad()."
        )


def compile_graph(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode is not None:
        raise ValueError(
            f"the ort backend has no mode '{mode}'; its options are {', '.join(OPTIONS)}"
        )
    options = options or {}
    executor, freeze = _executor_among(options), options.get("freeze", False)
    _check_cuda_autograd(example_inputs)
    unify_attention(graph_module)

    def compile_aten_graph(module: fx.GraphModule, _inputs: Sequence[Any]) -> Any:
        unify_casts(module)
        compiled = partition(module, executor, freeze).forward
        return make_boxed_func(
            checked(module, compiled, executor) if ops.is_checking() else compiled
        )

    compiler = aot_autograd(fw_compiler=compile_aten_graph, decompositions=decompositions())
    return compiler(graph_module, example_inputs)

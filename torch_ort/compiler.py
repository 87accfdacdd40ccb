"""The backend behind `torch.compile(backend="ort")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from torch_ort._fx.partition import partition
from torch_ort._native import ops

OPTIONS = ("executor",)


def compile_graph(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    options = options or {}
    for name in options:
        if name not in OPTIONS:
            raise ValueError(f"unknown option '{name}'; the valid ones are {', '.join(OPTIONS)}")
    executor = options.get("executor") or ""
    if executor:
        ops.check_executor_name(executor)

    def compile_aten_graph(module: fx.GraphModule, _inputs: Sequence[Any]) -> Any:
        return make_boxed_func(partition(module, executor).forward)

    return aot_autograd(fw_compiler=compile_aten_graph)(graph_module, example_inputs)

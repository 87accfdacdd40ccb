"""Compiles the `ort::graph` nodes that backend/compile/script_fusion.cpp makes."""

import functools
from typing import Any

import torch

from torch_ort._native import ops

CACHED_CALLS = 1024


class _Call:
    """One subgraph, at one set of sizes and constants."""

    def __init__(self) -> None:
        self._compiled: Any = None
        self._is_traceable = True

    def run(self, call: Any, tensors: list[torch.Tensor]) -> Any:
        # These take seconds to import.
        from torch_ort._private import aot_function
        from torch_ort.compiler import Compiler, check_cuda_autograd

        if self._compiled is not None:
            return self._compiled(*tensors)
        check_cuda_autograd(tensors)
        if self._is_traceable:
            compiled = aot_function(lambda *x: call.interpret(x), **Compiler().aot_arguments())
            try:
                results = compiled(*tensors)
                self._compiled = compiled
                return results
            except RuntimeError:
                pass  # It reads values, or the arguments are wrong and TorchScript will say so.
        results = call.interpret(tensors)
        self._is_traceable = False
        ops.note_fallback("ort::graph")
        return results


@functools.lru_cache(CACHED_CALLS)
def _state_of(_call_id: int) -> _Call:
    return _Call()


@functools.cache
def register_ort_as_torch_jit_executor() -> None:
    """From now on, TorchScript runs the supported parts of its graphs as `ort::graph` nodes."""
    if not hasattr(torch.jit, "script"):
        raise RuntimeError(
            f"PyTorch {torch.__version__} has no TorchScript (torch.jit.script), so there is no "
            'executor to register. Use torch.compile(model, backend="ort") instead.'
        )

    def run_script(call: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(_state_of(call.id()).run(call, tensors))

    torch.library.impl("torch_ort::run_script", "CompositeImplicitAutograd", run_script)
    ops.register_script_fusion()

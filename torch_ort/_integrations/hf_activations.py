"""Transformers spells GPT-2's GELU in eight ops, for which autograd saves four large tensors."""

from typing import Any

import torch
import torch.nn.functional as F

from torch_ort._support.patching import after_import, around, target


def _use_one_op(activations: Any) -> None:
    @around(target(activations, "NewGELUActivation"), "forward")
    def _(in_pieces: Any, module: Any, /, input: torch.Tensor) -> Any:
        if input.device.type != "ort" or not input.requires_grad:
            return in_pieces(module, input)
        result = F.gelu(input, approximate="tanh")
        # Autocast would have widened its power, and so the result.
        is_widened = torch.is_autocast_enabled("ort") and input.dtype != torch.float64
        return result.float() if is_widened else result


def register() -> None:
    after_import("transformers.activations", _use_one_op)

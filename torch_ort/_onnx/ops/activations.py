"""The activations that a recurrent op, or a fused one, names in its attributes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._onnx.table import Floats, one_of, require

Activation = Callable[[Tensor], Tensor]

# The function, and the defaults of its alpha and its beta, if it has them.
_ACTIVATIONS: dict[str, Any] = {
    "relu": (torch.relu,),
    "tanh": (torch.tanh,),
    "sigmoid": (torch.sigmoid,),
    "softsign": (F.softsign,),
    "softplus": (F.softplus,),
    "leakyrelu": (F.leaky_relu, 0.01),
    "elu": (F.elu, 1.0),
    "thresholdedrelu": (lambda x, alpha: torch.where(x > alpha, x, 0), 1.0),
    "affine": (lambda x, alpha, beta: alpha * x + beta, None, None),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).tanh(), None, None),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), 0.2, 0.5),
    "clip": (torch.clamp, None, None),
}


def named(names: Sequence[str], alphas: Floats, betas: Floats) -> list[Activation]:
    given = iter(alphas), iter(betas)

    def activation(name: str) -> Activation:
        one_of("activation", name.lower(), _ACTIVATIONS)
        function, *defaults = _ACTIVATIONS[name.lower()]
        settings = list(map(next, given, defaults))
        require(None not in settings, f"{name} without its alpha and beta")
        return lambda x: function(x, *settings)

    return list(map(activation, names))

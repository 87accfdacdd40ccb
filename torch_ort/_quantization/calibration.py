"""Finds the range of each convolution's input."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn


def observe(
    model: nn.Module, layers: Iterable[nn.Module], calibrate: Callable[[Any], object]
) -> dict[nn.Module, tuple[float, int]]:
    """The scale and the zero point that fit a layer's inputs into uint8, if it had finite ones."""
    ranges: dict[nn.Module, list[float]] = {}

    def note(layer: nn.Module, positional: Any, named: Any) -> None:
        x: Tensor = [*positional, *named.values()][0]
        if x.numel():
            ranges.setdefault(layer, [0.0]).extend(torch.stack(torch.aminmax(x.detach())).tolist())

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        for module in model.modules():
            hooks.callback(setattr, module, "training", module.training)
        calibrate(model.eval())
    return {
        layer: (scale := (max(seen) - min(seen)) / 255, round(-min(seen) / scale))
        for layer, seen in ranges.items()
        if all(map(math.isfinite, seen)) and any(seen)
    }

"""What the trainer changes for the length of a step."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from torch_ort._native import ops


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


@contextlib.contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Afterwards each part has its own mode again, such as a batch norm that is kept frozen."""
    modes = {each: each.training for each in module.modules()}
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        module.train(modes[module])
        for each, mode in modes.items():
            each.training = mode


@contextlib.contextmanager
def without_gradients(weights: Iterable[Tensor]) -> Iterator[None]:
    changed = [weight.requires_grad_(False) for weight in weights if weight.requires_grad]
    try:
        yield
    finally:
        for weight in changed:
            weight.requires_grad_()


@contextlib.contextmanager
def restored_on_error(tensors: Sequence[Tensor]) -> Iterator[None]:
    copies = [tensor.clone() for tensor in tensors]
    try:
        yield
    except Exception:
        for tensor, copy in zip(tensors, copies, strict=True):
            if not ops.is_lost([copy]):  # for lack of memory
                tensor.copy_(copy)
        raise

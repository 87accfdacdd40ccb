"""The trainer's optimizers. Their state is named as that of PyTorch's Adam is.

The numbers that change with each step, such as the rate, go to the device as one tensor. So each
update records the same ops, and is replayed.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ort._jit.replayer import Replayer
from torch_ort.training.optim.config import AdamConfig, LambConfig, SGDConfig, _OptimizerConfig

Group = dict[str, Any]


def _widened(x: Tensor) -> Tensor:
    """In a half type, a small rate would lose its digits."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _update_all(kind: Any, tensors: Sequence[Any], numbers: Tensor, settings: Group) -> None:
    each = numbers.unbind()
    for weight, *rest in zip(*tensors, strict=True):
        real = [torch.view_as_real(x) if x.is_complex() else x for x in (weight, *rest)]
        kind.update(*real, each, settings)


class _Replayed(torch.optim.Optimizer):
    MOMENTS: tuple[str, ...] = ()

    def __init__(self, params: Iterable[Any]) -> None:
        super().__init__(params, {})
        self._replayer = Replayer(_update_all, "the trainer's update", is_unasked=True)

    @staticmethod
    def numbers(group: Group, step: int) -> list[float]:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            settings = {name: x for name, x in group.items() if name not in ("params", "lr")}
            trained = [x for x in group["params"] if x.grad is not None]
            for step, weights in self._count_steps(trained).items():
                states = [self.state[x] for x in weights]
                moments = [tuple(state[name] for state in states) for name in self.MOMENTS]
                tensors = tuple(weights), tuple(x.grad for x in weights), *moments
                numbers = torch.tensor(self.numbers(group, step), dtype=torch.float64, device="cpu")
                self._replayer(type(self), tensors, numbers.to(weights[0].device), settings)

    def _count_steps(self, weights: list[Tensor]) -> dict[int, list[Tensor]]:
        """The weights by the number that this update has for them. Some may have missed others."""
        by_step: dict[int, list[Tensor]] = {}
        for weight in weights:
            state = self.state[weight]
            if not state:
                state.update({name: torch.zeros_like(weight) for name in self.MOMENTS}, step=0)
            state["step"] += bool(self.MOMENTS)
            by_step.setdefault(state["step"], []).append(weight)
        return by_step


class SGD(_Replayed):
    @staticmethod
    def numbers(group: Group, step: int) -> list[float]:
        return [-group["lr"]]

    @staticmethod
    def update(weight: Tensor, grad: Tensor, numbers: Sequence[Tensor], settings: Group) -> None:
        weight.add_(_widened(grad) * numbers[0])


class _WithMoments(_Replayed):
    MOMENTS = "exp_avg", "exp_avg_sq"

    @staticmethod
    def corrections(group: Group, step: int) -> tuple[float, float]:
        alpha, beta = group["betas"]
        return (1 - alpha**step, 1 - beta**step) if group["do_bias_correction"] else (1, 1)

    @staticmethod
    def advance(grad: Tensor, m: Tensor, v: Tensor, settings: Group) -> tuple[Tensor, Tensor]:
        if grad.is_sparse:
            raise ValueError("Adam and LAMB take no sparse gradients, but SGD does")
        alpha, beta = settings["betas"]
        m.lerp_(grad, 1 - alpha)
        v.mul_(beta).addcmul_(grad, grad, value=1 - beta)
        return _widened(m), _widened(v)


def _decays_first(group: Group) -> bool:
    return bool(group["weight_decay_mode"] == AdamConfig.DecayMode.BEFORE_WEIGHT_UPDATE)


class Adam(_WithMoments):
    @staticmethod
    def numbers(group: Group, step: int) -> list[float]:
        (a, b), rate = Adam.corrections(group, step), group["lr"]
        kept = 1 - rate * group["weight_decay"]
        if _decays_first(group):
            return [kept, -rate / a, math.sqrt(b)]
        return [kept, -rate * math.sqrt(b) / a, 1]

    @staticmethod
    def update(
        weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, numbers: Any, settings: Group
    ) -> None:
        (m, v), (kept, factor, root), old = (
            Adam.advance(grad, m, v, settings),
            numbers,
            _widened(weight),
        )
        change = m * factor / (v.sqrt() / root + settings["eps"])
        weight.copy_(old * kept + change if _decays_first(settings) else (old + change) * kept)


class Lamb(_WithMoments):
    @staticmethod
    def numbers(group: Group, step: int) -> list[float]:
        return [-group["lr"], *Lamb.corrections(group, step)]

    @staticmethod
    def update(
        weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, numbers: Any, settings: Group
    ) -> None:
        (m, v), (factor, a, b), old = Lamb.advance(grad, m, v, settings), numbers, _widened(weight)
        direction = m / a / ((v / b).sqrt() + settings["eps"]) + settings["weight_decay"] * old
        size, length = torch.linalg.vector_norm(old), torch.linalg.vector_norm(direction)
        ratio = (size / length).clamp(settings["ratio_min"], settings["ratio_max"])
        weight.add_(direction * factor * torch.where((size == 0) | (length == 0), 1.0, ratio))


def in_pytorch_terms(settings: dict[str, Any]) -> Group:
    group = dict(settings)
    if "alpha" in group:
        betas = float(group.pop("alpha")), float(group.pop("beta"))
        group.update(betas=betas, eps=group.pop("epsilon"), weight_decay=group.pop("lambda_coef"))
    return group


def class_for(config: _OptimizerConfig) -> type[torch.optim.Optimizer]:
    return (
        SGD if isinstance(config, SGDConfig) else Lamb if isinstance(config, LambConfig) else Adam
    )

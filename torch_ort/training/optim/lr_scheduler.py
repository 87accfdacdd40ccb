"""Learning-rate schedules, as functions of the number of updates so far."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch_ort.training._checks import require_number
from torch_ort.training._stateful import Stateful

if TYPE_CHECKING:
    from torch_ort.training.trainer._step_info import TrainStepInfo


class _LRScheduler(Stateful):
    """A subclass defines `get_lr()`, which the trainer calls before each update."""

    _last_lr: Sequence[float] = ()

    def get_lr(self, train_step_info: "TrainStepInfo") -> list[float]:
        """A rate for each of the config's `base_lrs`, or for the first, which the rest follow."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr()")

    def get_last_lr(self) -> list[float]:
        return list(self._last_lr)

    def step(self, train_step_info: "TrainStepInfo") -> None:
        self._last_lr = self.get_lr(train_step_info)


class _WarmupScheduler(_LRScheduler):
    _SETTINGS = "total_steps", "warmup", "cycles", "lr_end", "power"

    def __init__(self, total_steps: int, warmup: float = 0.002) -> None:
        require_number("total_steps", total_steps, 1, whole=True)
        require_number("warmup", warmup, 0, 1)
        self.total_steps, self.warmup = total_steps, warmup

    def get_lr(self, train_step_info: "TrainStepInfo") -> list[float]:
        step, bases = train_step_info.optimization_step, train_step_info.optimizer_config.base_lrs
        warmup_steps = self.warmup * self.total_steps
        if step < warmup_steps:
            return [base * step / max(1, warmup_steps) for base in bases]
        progress = (step - warmup_steps) / max(1, self.total_steps - warmup_steps)
        return [self._after_warmup(base, progress) for base in bases]

    def _after_warmup(self, base: float, progress: float) -> float:
        return base


class ConstantWarmupLRScheduler(_WarmupScheduler):
    """Raises the rate from zero over the share `warmup` of the steps, and then holds it."""


class LinearWarmupLRScheduler(_WarmupScheduler):
    """After the warm-up, lowers the rate in a straight line to zero."""

    def _after_warmup(self, base: float, progress: float) -> float:
        return base * max(0, 1 - progress)


class CosineWarmupLRScheduler(_WarmupScheduler):
    """After the warm-up, follows `cycles` periods of a cosine between the full rate and zero."""

    def __init__(self, total_steps: int, cycles: float = 0.5, warmup: float = 0.002) -> None:
        super().__init__(total_steps, warmup)
        require_number("cycles", cycles, 0)
        self.cycles = cycles

    def _after_warmup(self, base: float, progress: float) -> float:
        return base * (1 + math.cos(2 * math.pi * self.cycles * progress)) / 2


class PolyWarmupLRScheduler(_WarmupScheduler):
    """After the warm-up, lowers the rate to `lr_end` as a power of the share of steps left."""

    def __init__(
        self, total_steps: int, lr_end: float = 1e-7, power: float = 1.0, warmup: float = 0.002
    ) -> None:
        super().__init__(total_steps, warmup)
        require_number("lr_end", lr_end, 0)
        require_number("power", power, 0)
        self.lr_end, self.power = lr_end, power

    def _after_warmup(self, base: float, progress: float) -> float:
        left = math.pow(1 - progress, self.power) if progress <= 1 else 0
        return (base - self.lr_end) * left + self.lr_end

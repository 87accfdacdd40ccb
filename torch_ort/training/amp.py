"""Loss scalers, which keep small gradients from vanishing in float16."""

import sys

from torch_ort.training._checks import require_number, require_type
from torch_ort.training._stateful import Stateful
from torch_ort.training.trainer._step_info import TrainStepInfo

__all__ = ["DynamicLossScaler", "LossScaler"]


class LossScaler(Stateful):
    """A subclass defines `update()`, which the trainer calls after each attempt at an update."""

    _SETTINGS: tuple[str, ...] = ("_initial_loss_scale",)

    def __init__(self, loss_scale: float) -> None:
        require_number("loss_scale", loss_scale, sys.float_info.min, sys.float_info.max)
        self.loss_scale = self._initial_loss_scale = float(loss_scale)

    def reset(self) -> None:
        self.loss_scale = self._initial_loss_scale

    def update(self, train_step_info: TrainStepInfo) -> float:
        """Sets `loss_scale`, and returns it."""
        raise NotImplementedError(f"{type(self).__name__} must define update()")


class DynamicLossScaler(LossScaler):
    """Doubles the scale after a window of finite steps, and halves it on an overflow."""

    _SETTINGS = (
        *LossScaler._SETTINGS,
        "automatic_update",
        "up_scale_window",
        "min_loss_scale",
        "max_loss_scale",
    )

    def __init__(
        self,
        automatic_update: bool = True,
        loss_scale: float = 2.0**16,
        up_scale_window: int = 2000,
        min_loss_scale: float = 1.0,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        super().__init__(loss_scale)
        require_type("automatic_update", automatic_update, bool)
        require_number("up_scale_window", up_scale_window, 1, whole=True)
        require_number("min_loss_scale", min_loss_scale, sys.float_info.min)
        require_number("max_loss_scale", max_loss_scale, min_loss_scale)
        self.automatic_update, self.up_scale_window = automatic_update, up_scale_window
        self.min_loss_scale, self.max_loss_scale = float(min_loss_scale), float(max_loss_scale)
        self._stable_steps_count = 0

    def reset(self) -> None:
        super().reset()
        self._stable_steps_count = 0

    def update(self, train_step_info: TrainStepInfo) -> float:
        if not self.automatic_update:
            return self.loss_scale
        self._stable_steps_count += 1
        if not train_step_info.all_finite or self._stable_steps_count >= self.up_scale_window:
            scale = self.loss_scale * (2 if train_step_info.all_finite else 0.5)
            self.loss_scale = min(max(scale, self.min_loss_scale), self.max_loss_scale)
            self._stable_steps_count = 0
        return self.loss_scale

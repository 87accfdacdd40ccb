from dataclasses import dataclass, field

from torch_ort.training._checks import require_names, require_number, require_type
from torch_ort.training.optim.config import _OptimizerConfig


@dataclass(slots=True)
class TrainStepInfo:
    """What schedulers and loss scalers are told about a run."""

    optimizer_config: _OptimizerConfig
    all_finite: bool = True  # whether the last gradients were, with mixed precision
    fetches: list[str] = field(default_factory=list)  # the outputs to return; none means all
    optimization_step: int = 0  # updates so far
    step: int = 0  # calls of train_step() so far

    def __post_init__(self) -> None:
        require_type("optimizer_config", self.optimizer_config, _OptimizerConfig)
        require_type("all_finite", self.all_finite, bool)
        require_names("fetches", self.fetches)
        require_number("optimization_step", self.optimization_step, 0, whole=True)
        require_number("step", self.step, 0, whole=True)

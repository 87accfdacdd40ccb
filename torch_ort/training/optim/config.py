"""The settings of the trainer's optimizers. docs/trainer.md has their formulas."""

import dataclasses
import enum
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch_ort.training._checks import require_known, require_names, require_number, require_type

_BELOW_ONE = math.nextafter(1, 0)
_RANGES = {
    "lr": (0, math.inf),
    "alpha": (0, _BELOW_ONE),
    "beta": (0, _BELOW_ONE),
    "lambda_coef": (0, math.inf),
    "epsilon": (0, math.inf),
    "max_norm_clip": (math.ulp(0), math.inf),
    "ratio_min": (-math.inf, math.inf),
    "ratio_max": (-math.inf, math.inf),
}


def _check(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name in _RANGES:
            require_number(name, value, *_RANGES[name])
        else:
            require_type(name, value, AdamConfig.DecayMode if name == "weight_decay_mode" else bool)
    if "ratio_max" in settings:
        require_number("ratio_max", settings["ratio_max"], settings["ratio_min"])


@dataclass(slots=True)
class _OptimizerConfig:
    """Each of `params` is a group: `{"params": [names]}`, and the settings in which it differs."""

    name: ClassVar[str]
    params: list[dict[str, Any]] = field(default_factory=list)
    lr: float = 0.001

    def __post_init__(self) -> None:
        require_type("params", self.params, list)
        _check(self.defaults)
        grouped: set[str] = set()
        for group in self.params:
            require_type("a group in params", group, dict)
            require_names("a group's 'params'", group.get("params"))
            for key in group:
                require_known(f"{type(self).__name__} setting", key, ["params", *self.defaults])
            _check(self.settings_of(group))
            for name in group["params"]:
                if name in grouped:
                    raise ValueError(f"params has '{name}' twice")
                grouped.add(name)

    @property
    def defaults(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self)[1:]}

    @property
    def base_lrs(self) -> list[float]:
        """The default rate, and then that of each group that has its own."""
        return [self.lr, *(group["lr"] for group in self.params if "lr" in group)]

    def settings_of(self, group: dict[str, Any]) -> dict[str, Any]:
        return {name: group.get(name, default) for name, default in self.defaults.items()}


@dataclass(slots=True)
class SGDConfig(_OptimizerConfig):
    """Plain gradient descent, with no momentum."""

    name = "SGDOptimizer"


@dataclass(slots=True)
class AdamConfig(_OptimizerConfig):
    """Adam with decoupled weight decay. `alpha` and `beta` are the rates of its two moments."""

    class DecayMode(enum.IntEnum):
        BEFORE_WEIGHT_UPDATE = 0
        AFTER_WEIGHT_UPDATE = 1

    name = "AdamOptimizer"
    alpha: float = 0.9
    beta: float = 0.999
    lambda_coef: float = 0.0
    epsilon: float = 1e-8
    max_norm_clip: float = 1.0
    do_bias_correction: bool = True
    weight_decay_mode: DecayMode = DecayMode.BEFORE_WEIGHT_UPDATE


@dataclass(slots=True)
class LambConfig(_OptimizerConfig):
    """LAMB: Adam, with each tensor's step scaled by the ratio of its norm to the step's."""

    name = "LambOptimizer"
    alpha: float = 0.9
    beta: float = 0.999
    lambda_coef: float = 0.0
    ratio_min: float = -math.inf
    ratio_max: float = math.inf
    epsilon: float = 1e-6
    max_norm_clip: float = 1.0
    do_bias_correction: bool = False

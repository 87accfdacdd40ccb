import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch_ort.training._checks import require_known, require_names, require_number, require_type
from torch_ort.training.amp import LossScaler
from torch_ort.training.optim.lr_scheduler import _LRScheduler

_flag = partial(require_type, kind=bool)


def _option(default: Any, check: Callable[[str, Any], None], variable: str = "") -> Any:
    """`variable` is the one in which torchrun gives the default."""

    def get_default() -> Any:
        return int(os.environ.get(variable, default)) if variable else default

    return field(default_factory=get_default, metadata={"check": check})


def _integer(least: int, most: float = float("inf")) -> Callable[[str, Any], None]:
    return partial(require_number, least=least, most=most, whole=True)


def _names() -> Any:
    return field(default_factory=list, metadata={"check": require_names})


@dataclass(frozen=True)
class Batch:
    gradient_accumulation_steps: int = _option(1, _integer(1))


@dataclass(frozen=True)
class Device:
    id: str = _option("ort", partial(require_type, kind=str))


@dataclass(frozen=True)
class MixedPrecision:
    enabled: bool = _option(False, _flag)
    loss_scaler: LossScaler | None = _option(None, partial(require_type, kind=LossScaler))


@dataclass(frozen=True)
class Utils:
    frozen_weights: Sequence[str] = _names()
    grad_norm_clip: bool = _option(True, _flag)


@dataclass(frozen=True)
class Zero:
    stage: int = _option(0, _integer(0, 1))


@dataclass(frozen=True)
class Distributed:
    deepspeed_zero_optimization: Zero
    world_rank: int = _option(0, _integer(0), "RANK")
    world_size: int = _option(1, _integer(1), "WORLD_SIZE")
    local_rank: int = _option(0, _integer(0), "LOCAL_RANK")
    allreduce_post_accumulation: bool = _option(False, _flag)


@dataclass(frozen=True)
class Debug:
    deterministic_compute: bool = _option(False, _flag)


@dataclass(frozen=True)
class InternalUse:
    onnx_opset_version: int = _option(23, _integer(20, 23))


def _full_names(section: Any, prefix: str = "") -> list[str]:
    names = []
    for each in dataclasses.fields(section):
        names.append(prefix + each.name)
        if dataclasses.is_dataclass(each.type):
            names += _full_names(each.type, f"{prefix}{each.name}.")
    return names


def _read(section: Any, given: Any, prefix: str = "") -> dict[str, Any]:
    require_type(prefix.rstrip(".") or "the options", given, Mapping)
    for key in given:
        if "." in str(key):
            raise ValueError(f"the option '{prefix}{key}' must be written as nested dicts")
        require_known("option", f"{prefix}{key}", _full_names(ORTTrainerOptions))
    values = {}
    for each in dataclasses.fields(section):
        name, kind = prefix + each.name, each.type
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            values[each.name] = kind(**_read(kind, given.get(each.name, {}), f"{name}."))
        elif given.get(each.name) is None:
            values[each.name] = each.default_factory()  # type: ignore[operator]
        else:
            each.metadata["check"](name, given[each.name])
            values[each.name] = given[each.name]
    return values


@dataclass(frozen=True, init=False)
class ORTTrainerOptions:
    """Nested dicts of options, to be read as attributes. docs/trainer.md lists them."""

    batch: Batch
    device: Device
    mixed_precision: MixedPrecision
    utils: Utils
    distributed: Distributed
    debug: Debug
    _internal_use: InternalUse
    lr_scheduler: _LRScheduler | None = _option(None, partial(require_type, kind=_LRScheduler))

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        vars(self).update(_read(ORTTrainerOptions, {} if options is None else options))
        last_rank = self.distributed.world_size - 1
        require_number("distributed.world_rank", self.distributed.world_rank, 0, last_rank)
        if self.mixed_precision.loss_scaler and not self.mixed_precision.enabled:
            raise ValueError("mixed_precision.loss_scaler needs mixed_precision.enabled")

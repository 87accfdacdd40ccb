"""Turns losses into updates: accumulation, scaling, clipping, the schedule and the optimizer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ort._jit.replayer import Replayer
from torch_ort.training._checks import require_known, require_number
from torch_ort.training.optim._updates import class_for, in_pytorch_terms
from torch_ort.training.optim.config import _OptimizerConfig
from torch_ort.training.trainer._options import ORTTrainerOptions
from torch_ort.training.trainer._step_info import TrainStepInfo

SGD_MAX_NORM = 1.0


def group_weights(
    config: _OptimizerConfig, named: Mapping[str, Tensor], frozen: set[Tensor]
) -> list[tuple[dict[str, Any], list[Tensor]]]:
    """Each of the configuration's groups with the weights that it trains, and then the rest."""
    groups: dict[Tensor, int] = {}
    for position, group in enumerate(config.params):
        for name in group["params"]:
            require_known("parameter", name, named)
            if groups.setdefault(named[name], position) != position:
                raise ValueError(f"'{name}' is tied to a parameter in another group")
    trained = [x for x in dict.fromkeys(named.values()) if x.requires_grad and x not in frozen]
    if not trained:
        raise ValueError("the model has no parameter to train")
    return [
        (group, [x for x in trained if groups.get(x, len(config.params)) == position])
        for position, group in enumerate([*config.params, {}])
    ]


def _scale_and_clip(groups: Any, factor: float, limits: Any, needs_norm: bool) -> Tensor | None:
    """Returns the norm of all groups' gradients before they are clipped, if it is needed."""
    gradients = [x for group in groups for x in group]
    if gradients and factor != 1:
        torch.ops.aten._foreach_mul_.Scalar(gradients, factor)
    if not gradients or not needs_norm:
        return None
    norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
    for group, limit in zip(groups, limits, strict=False):
        if group:  # with the formula of `clip_grad_norm_`
            torch.ops.aten._foreach_mul_.Tensor(list(group), (limit / (norm + 1e-6)).clamp(max=1.0))
    return norm


class Updater:
    def __init__(
        self,
        groups: list[tuple[dict[str, Any], list[Tensor]]],
        config: _OptimizerConfig,
        options: ORTTrainerOptions,
    ) -> None:
        self._config, self._options = config, options
        self._members = [list(group["params"]) for group in config.params]
        self._positions = [position for position, (_, weights) in enumerate(groups) if weights]
        self.weights = [x for _, weights in groups for x in weights]
        self.accumulated = 0  # the batches whose gradients the weights hold
        self.scale = 1.0  # of those gradients
        self._scale_and_clip = Replayer(_scale_and_clip, "the trainer's clipping", is_unasked=True)
        settings = [
            {"params": weights, **in_pytorch_terms(config.settings_of(group))}
            for group, weights in groups
            if weights
        ]
        kind, distributed = class_for(config), options.distributed
        self._optimizer: Any
        if distributed.deepspeed_zero_optimization.stage == 1 and distributed.world_size > 1:
            from torch.distributed.optim import ZeroRedundancyOptimizer  # which takes a second

            self._optimizer = ZeroRedundancyOptimizer(settings, kind)
            self.shard: torch.optim.Optimizer = self._optimizer.optim
        else:
            self._optimizer = self.shard = kind(settings)  # type: ignore[call-arg]

    @property
    def is_due(self) -> bool:
        """Whether the next batch is the last before an update."""
        return self.accumulated + 1 >= self._options.batch.gradient_accumulation_steps

    def accumulate(self, loss: Tensor) -> None:
        """If the batch was bad, it raises, and leaves the weights and their gradients alone."""
        if self.accumulated:
            loss.item()
        else:
            scaler = self._options.mixed_precision.loss_scaler
            self.scale = scaler.loss_scale if scaler else 1.0
        try:
            (loss if self.scale == 1 else loss.float() * self.scale).backward()
            loss.item()
        except BaseException:
            self._forget()
            raise
        self.accumulated += 1

    def update(self, info: TrainStepInfo) -> None:
        scaler = self._options.mixed_precision.loss_scaler
        try:
            self._configure(info)
            norm = self._prepare_gradients()
            info.all_finite = not scaler or bool(norm is None or norm.isfinite())
            if info.all_finite:
                self._optimizer.step()
                info.optimization_step += 1
        finally:
            self._forget()
        if scaler:
            scaler.update(info)

    def _forget(self) -> None:
        self._optimizer.zero_grad()
        self.accumulated = 0

    def _rates(self, info: TrainStepInfo) -> list[float]:
        bases, scheduler = self._config.base_lrs, self._options.lr_scheduler
        if scheduler is None:
            return bases
        scheduler.step(info)
        rates = scheduler.get_last_lr()
        for rate in rates:
            require_number("a rate from get_lr()", rate, 0)
        if len(rates) == 1 and bases[0] != 0:
            rates += [base / bases[0] * rates[0] for base in bases[1:]]
        if len(rates) != len(bases):
            raise ValueError(f"get_lr() must return a rate for each of {bases}, not {rates}")
        return rates

    def _configure(self, info: TrainStepInfo) -> None:
        """The configuration is read each time, so a program may change it between steps."""
        if [list(group["params"]) for group in self._config.params] != self._members:
            raise ValueError("which parameters are in which group cannot change during a run")
        groups, (default, *rates) = [*self._config.params, {}], self._rates(info)
        own = dict(zip((i for i, group in enumerate(groups) if "lr" in group), rates, strict=True))
        for position, target in zip(self._positions, self._optimizer.param_groups, strict=True):
            target.update(in_pytorch_terms(self._config.settings_of(groups[position])))
            target["lr"] = own.get(position, default)

    def _prepare_gradients(self) -> Tensor | None:
        """Makes them the clipped mean. Returns their norm before that, if anything needs it."""
        groups, clips = self._optimizer.param_groups, self._options.utils.grad_norm_clip
        gradients = ((x.grad for x in group["params"]) for group in groups)
        norm: Tensor | None = self._scale_and_clip(
            tuple(tuple(x for x in each if x is not None) for each in gradients),
            1 / (self.scale * self.accumulated),
            tuple(group.get("max_norm_clip", SGD_MAX_NORM) for group in groups if clips),
            clips or self._options.mixed_precision.enabled,
        )
        return norm

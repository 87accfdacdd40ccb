"""Everything that a trainer needs in order to continue, as the contents of a checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ort import _device_module
from torch_ort.training._options import ORTTrainerOptions
from torch_ort.training._stateful import Stateful
from torch_ort.training._step_info import TrainStepInfo
from torch_ort.training._updater import Updater
from torch_ort.training.checkpoint import Contents, Stored

MOMENTS = {"Moment_1": "exp_avg", "Moment_2": "exp_avg_sq"}
WEIGHT_KINDS = "trainable", "frozen"
Change = Callable[[], object]


def merge(shards: Sequence[Contents], rank: int) -> Contents:
    """Where they differ, as in a batch norm's statistics, this rank's own counts, or the first."""
    for shard in shards:
        if shard.section("train_step_info") != shards[0].section("train_step_info"):
            steps = [each.properties.get("train_step_info/step") for each in shards]
            raise ValueError(f"the files are not shards of one checkpoint: their steps are {steps}")
    merged = Contents()
    own = [x for x in shards if x.properties.get("trainer_options/world_rank") == rank]
    for shard in (*reversed(shards), *own):
        merged.tensors |= shard.tensors
        merged.properties |= shard.properties
    return merged


def _require_like(name: str, stored: Stored, like: Tensor) -> None:
    if (stored.like.shape, stored.like.dtype) != (like.shape, like.dtype):
        raise ValueError(
            f"'{name}' was saved as {stored.like.dtype} of shape {list(stored.like.shape)}, "
            f"but the trainer's is {like.dtype} of shape {list(like.shape)}"
        )


def _assign(target: Tensor, stored: Stored) -> Tensor:
    with torch.no_grad():
        target.copy_(stored.read())
    _device_module.synchronize(target.device)  # so that no upload waits in memory
    return target


@dataclass
class State:
    model: torch.nn.Module
    updater: Updater
    info: TrainStepInfo
    options: ORTTrainerOptions
    device: torch.device

    def collect(self, with_optimizer: bool = True) -> Contents:
        """The tensors are the trainer's own, and no copies."""
        info, updater, distributed = self.info, self.updater, self.options.distributed
        trained = set(updater.weights)
        tensors = {
            f"{WEIGHT_KINDS[x not in trained]}/{name}": x for name, x in self._weights().items()
        }
        tensors |= {name: get() for name, (get, _) in self._generators().items()}
        contents = Contents()
        counts = {
            "step": info.step,
            "optimization_step": info.optimization_step,
            "all_finite": info.all_finite,
        }
        contents.add_section("train_step_info", counts)
        contents.add_section(
            "trainer_options",
            {"world_rank": distributed.world_rank, "world_size": distributed.world_size},
        )
        for section, stateful in self._owners().items():
            contents.add_section(section, stateful.state_dict())
        if scheduler := self.options.lr_scheduler:
            contents.add_section(
                "last_lr", {str(i): float(x) for i, x in enumerate(scheduler.get_last_lr())}
            )
        if with_optimizer:
            contents.properties["trainer_options/optimizer_name"] = info.optimizer_config.name
            for name, weight in self._shard().items():
                state = updater.shard.state.get(weight, {})
                tensors[f"Step/{name}"] = torch.tensor(int(state.get("step", 0)), device="cpu")
                tensors |= {
                    f"{kind}/{name}": state[key] for kind, key in MOMENTS.items() if key in state
                }
        if with_optimizer and updater.accumulated:
            owner = (
                str(distributed.world_rank)
                if distributed.allreduce_post_accumulation and distributed.world_size > 1
                else "all"
            )
            contents.add_section(
                "accumulation", {"batches": updater.accumulated, "scale": updater.scale, owner: 1}
            )
            tensors |= {
                f"gradient_{owner}/{name}": x.grad
                for name, x in self._weights().items()
                if x in trained and x.grad is not None
            }
        contents.tensors = {name: Stored.of(x) for name, x in tensors.items()}
        return contents

    def restore(self, contents: Contents, strict: bool) -> None:
        """Nothing changes until everything has been checked."""
        changes = [*self._weight_changes(contents, strict), *self._generator_changes(contents)]
        if self._has_optimizer(contents, strict):
            changes += self._moment_changes(contents, strict)
        counts: dict[str, Any] = contents.section("train_step_info")
        if "all_finite" in counts:
            counts["all_finite"] = bool(counts["all_finite"])
        TrainStepInfo(self.info.optimizer_config, **counts)  # which checks them
        changes += self._gradient_changes(contents)
        for change in changes:
            change()
        for name, value in counts.items():
            setattr(self.info, name, value)
        for section, owner in self._owners().items():
            if state := contents.section(section):
                owner.load_state_dict(state)
        if self.options.lr_scheduler and counts:
            rates = contents.section("last_lr")
            self.options.lr_scheduler._last_lr = [
                float(rates[key]) for key in sorted(rates, key=int)
            ]

    def _weights(self) -> dict[str, Tensor]:
        """The parameters and persistent buffers. One that is tied has its first name."""
        names: dict[Tensor, str] = {}
        own = {*self.model.parameters(), *self.model.buffers()}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if not isinstance(tensor, Tensor) or tensor not in own:
                raise NotImplementedError(
                    f"the model's state '{name}' is neither a parameter nor a buffer"
                )
            names.setdefault(tensor, name)
        return {name: tensor for tensor, name in names.items()}

    def _shard(self) -> dict[str, Tensor]:
        """The weights whose optimizer state this process holds."""
        own = {x for group in self.updater.shard.param_groups for x in group["params"]}
        return {name: x for name, x in self._weights().items() if x in own}

    def _owners(self) -> dict[str, Stateful]:
        owners = {
            "lr_scheduler": self.options.lr_scheduler,
            "loss_scaler": self.options.mixed_precision.loss_scaler,
        }
        return {name: owner for name, owner in owners.items() if owner is not None}

    def _generators(self) -> dict[str, tuple[Callable[[], Tensor], Callable[[Tensor], object]]]:
        prefix = f"random_{self.options.distributed.world_rank}"
        generators = {"cpu": torch.default_generator, "ort": _device_module._generator(self.device)}
        return {f"{prefix}/{name}": (x.get_state, x.set_state) for name, x in generators.items()}

    def _generator_changes(self, contents: Contents) -> Iterator[Change]:
        for name, (get, put) in self._generators().items():
            if stored := contents.tensors.get(name):
                _require_like(name, stored, get())
                yield partial(put, stored.read())

    def _weight_changes(self, contents: Contents, strict: bool) -> Iterator[Change]:
        parts = {key: key.partition("/") for key in contents.tensors}
        saved = {
            name: contents.tensors[key]
            for key, (kind, _, name) in parts.items()
            if kind in WEIGHT_KINDS
        }
        aliases = self.model.state_dict(keep_vars=True)
        covered = {aliases[name] for name in saved if name in aliases}
        missing = [name for name, x in self._weights().items() if x not in covered]
        unexpected = [name for name in saved if name not in aliases]
        if strict and (missing or unexpected):
            raise ValueError(
                f"the weights are not the model's. Missing: {missing}. Unexpected: {unexpected}."
            )
        for name in saved.keys() & aliases.keys():
            _require_like(name, saved[name], aliases[name])
            yield partial(_assign, aliases[name], saved[name])

    def _has_optimizer(self, contents: Contents, strict: bool) -> bool:
        saved, own = (
            contents.properties.get("trainer_options/optimizer_name"),
            self.info.optimizer_config.name,
        )
        if strict and saved not in (None, own):
            raise ValueError(
                f"the state is that of {saved}, not {own}; strict=False loads the rest"
            )
        return saved == own

    def _moment_changes(self, contents: Contents, strict: bool) -> Iterator[Change]:
        states = self.updater.shard.state

        def load(weight: Tensor, step: int, moments: dict[str, Stored]) -> None:
            states.pop(weight, None)
            if moments:
                states[weight] = {
                    key: _assign(torch.empty_like(weight), x) for key, x in moments.items()
                }
                states[weight]["step"] = torch.tensor(float(step), device="cpu")

        for name, weight in self._shard().items():
            counter = contents.tensors.get(f"Step/{name}")
            if counter is None:
                if strict and f"frozen/{name}" not in contents.tensors:
                    raise ValueError(
                        f"'{name}' has no optimizer state; with ZeRO, pass every rank's file"
                    )
                yield partial(load, weight, 0, {})
                continue
            step, moments = int(counter.read()), {}
            for kind, key in MOMENTS.items() if step else ():
                if f"{kind}/{name}" not in contents.tensors:
                    raise ValueError(f"{kind} of '{name}' is missing")
                moments[key] = contents.tensors[f"{kind}/{name}"]
                _require_like(f"{kind}/{name}", moments[key], weight)
            yield partial(load, weight, step, moments)

    def _gradient_changes(self, contents: Contents) -> Iterator[Change]:
        saved, distributed = contents.section("accumulation"), self.options.distributed
        owner = "all" if not saved or "all" in saved else str(distributed.world_rank)
        same_world = contents.properties.get("trainer_options/world_size") == distributed.world_size
        if owner != "all" and not (same_world and owner in saved):
            raise ValueError(
                "the state was saved between two updates, when each rank had gradients of its "
                "own; it takes as many ranks, each with its own file, to continue"
            )

        def load(weight: Tensor, stored: Stored | None) -> None:
            weight.grad = stored and _assign(torch.empty_like(weight), stored)

        trained = set(self.updater.weights)
        for name, weight in self._weights().items():
            if weight in trained:
                if stored := contents.tensors.get(f"gradient_{owner}/{name}"):
                    _require_like(f"the gradient of {name}", stored, weight)
                yield partial(load, weight, stored)
        yield partial(
            vars(self.updater).update,
            accumulated=saved.get("batches", 0),
            scale=saved.get("scale", 1.0),
        )

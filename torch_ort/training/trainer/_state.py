"""Everything that a trainer needs in order to continue, as the contents of a checkpoint."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ort._device import module as device_module
from torch_ort.training._stateful import Stateful
from torch_ort.training.checkpoint import Contents, Stored
from torch_ort.training.trainer._options import ORTTrainerOptions
from torch_ort.training.trainer._step_info import TrainStepInfo
from torch_ort.training.trainer._updater import Updater

MOMENTS = {"Moment_1": "exp_avg", "Moment_2": "exp_avg_sq"}
WEIGHT_KINDS = "trainable", "frozen"


@dataclass
class State:
    model: torch.nn.Module
    updater: Updater
    info: TrainStepInfo
    options: ORTTrainerOptions
    device: torch.device

    def collect(self, with_optimizer: bool = True) -> Contents:
        """The tensors are the trainer's own, and no copies."""
        contents, trained = Contents(), set(self.updater.weights)
        for name, weight in self.weights().items():
            contents.tensors[f"{WEIGHT_KINDS[weight not in trained]}/{name}"] = Stored.of(weight)
        for name, generator in self.generators().items():
            contents.tensors[name] = Stored.of(generator.get_state())
        counts = "step", "optimization_step", "all_finite"
        contents.add_section("train_step_info", {x: getattr(self.info, x) for x in counts})
        world = {x: getattr(self.options.distributed, x) for x in ("world_rank", "world_size")}
        contents.add_section("trainer_options", world)
        for section, stateful in self.owners().items():
            contents.add_section(section, stateful.state_dict())
        if scheduler := self.options.lr_scheduler:
            rates = {str(i): float(x) for i, x in enumerate(scheduler.get_last_lr())}
            contents.add_section("last_lr", rates)
        if with_optimizer:
            self._add_moments(contents)
        if with_optimizer and self.updater.accumulated:
            self._add_gradients(contents)
        return contents

    def weights(self) -> dict[str, Tensor]:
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

    def shard(self) -> dict[str, Tensor]:
        """The weights whose optimizer state this process holds."""
        own = {x for group in self.updater.shard.param_groups for x in group["params"]}
        return {name: x for name, x in self.weights().items() if x in own}

    def owners(self) -> dict[str, Stateful]:
        owners = {
            "lr_scheduler": self.options.lr_scheduler,
            "loss_scaler": self.options.mixed_precision.loss_scaler,
        }
        return {name: owner for name, owner in owners.items() if owner is not None}

    def generators(self) -> dict[str, torch.Generator]:
        prefix = f"random_{self.options.distributed.world_rank}"
        generators = {"cpu": torch.default_generator, "ort": device_module._generator(self.device)}
        return {f"{prefix}/{name}": x for name, x in generators.items()}

    def _add_moments(self, contents: Contents) -> None:
        contents.properties["trainer_options/optimizer_name"] = self.info.optimizer_config.name
        for name, weight in self.shard().items():
            state = self.updater.shard.state.get(weight, {})
            step = torch.tensor(int(state.get("step", 0)), device="cpu")
            contents.tensors[f"Step/{name}"] = Stored.of(step)
            for kind, key in MOMENTS.items():
                if key in state:
                    contents.tensors[f"{kind}/{name}"] = Stored.of(state[key])

    def _add_gradients(self, contents: Contents) -> None:
        updater, distributed = self.updater, self.options.distributed
        is_local = distributed.allreduce_post_accumulation and distributed.world_size > 1
        owner = str(distributed.world_rank) if is_local else "all"
        progress = {"batches": updater.accumulated, "scale": updater.scale, owner: 1}
        contents.add_section("accumulation", progress)
        trained = set(updater.weights)
        for name, weight in self.weights().items():
            if weight in trained and weight.grad is not None:
                contents.tensors[f"gradient_{owner}/{name}"] = Stored.of(weight.grad)
